"""``--tensormatch-patch`` in real sessions."""

import re
from xml.etree import ElementTree

NUMPY_SUITE = """
    import inspect, pickle, sys, unittest, weakref
    import numpy as np
    import pytest
    from conftest import assert_allclose

    expected = np.random.default_rng(0).normal(size=(64, 48))
    actual = expected.copy()
    actual[56:] = 0

    def test_passes():
        assert_allclose(expected * (1 + 1e-9), expected)
        assert_allclose([1, 2], (1, 2))
        assert "torch" not in sys.modules

    def test_looks_the_same():
        assert list(inspect.signature(assert_allclose).parameters)[:3] == [
            "actual", "desired", "rtol"
        ]
        assert pickle.loads(pickle.dumps(assert_allclose)) is assert_allclose
        assert np.testing.__loader__ is np.testing.__spec__.loader
        assert type(np.testing.__loader__) is type(np.__loader__)

    def test_errors_are_untouched():
        with pytest.raises(AssertionError, match=r"DESIRED: array\\(2\\.\\)$"):
            assert_allclose(1.0, 2.0)
        with pytest.raises(TypeError, match=r"^assert_allclose.. got an unexpected"):
            assert_allclose(actual, actual, tol=1)

    def test_a_caught_failure_keeps_nothing_alive():
        array = np.ones(3)
        alive = weakref.ref(array)
        try:
            assert_allclose(array, 2.0)
        except AssertionError:
            del array
        assert alive() is None

    def test_fails():
        assert_allclose(actual, expected, err_msg="my own words")

    def test_fails_on_what_we_refuse():
        assert_allclose(actual, expected, atol=-1)

    class TensorComparison(unittest.TestCase):
        def test_fails(self):
            np.testing.assert_allclose(actual, 0.0)
"""


def outcomes(path):
    cases = ElementTree.parse(path).iter("testcase")
    return {(c.get("classname"), c.get("name")): [child.tag for child in c] for c in cases}


def test_numpy_failures_keep_their_message_and_gain_ours(pytester, session):
    pytester.makeconftest("from numpy.testing import assert_allclose")
    pytester.makepyfile(NUMPY_SUITE)
    plain, patched = session("-rN"), session("-rN", "--tensormatch-patch")
    for result in (plain, patched):
        result.assert_outcomes(passed=4, failed=3)
    before, after = ([x for x in r.outlines if x.startswith("E ")] for r in (plain, patched))
    remaining = iter(after)
    assert all(line in remaining for line in before)
    assert "tensormatch:" not in "".join(before)
    patched.stdout.fnmatch_lines(
        [
            "E*my own words",
            "E*tensormatch: 1 of 1 tensors differs",
            "E*384 of 3,072 values*rtol=1e-07, atol=0",
            "E* where *56:64*",
            "E* why *unwritten*",
            "E*2,688 of 3,072 values*",
            "1 of 8 patched calls passed quickly",
        ]
    )
    patched.stdout.no_fnmatch_line("*patching.py*")


def test_torch_through_the_ini_option(pytester, session):
    pytester.makeini("[pytest]\ntensormatch_patch = true")
    pytester.makepyfile("""
        import pytest, torch
        from torch.testing import assert_close

        x = torch.randn(32, 32)

        def test_passes():
            assert_close({"a": [x]}, {"a": [x + 1e-6]})

        def test_defaults_stay_torchs():
            assert_close(torch.zeros(3), torch.full((3,), 1e-6))
            with pytest.raises(ValueError, match="Both 'rtol' and 'atol'"):
                assert_close(x, x, atol=1)
            with pytest.raises(AssertionError, match="^mine$"):
                assert_close(x * torch.nan, x * torch.nan, msg="mine")

        def test_fails():
            assert_close(x.T, x)
    """)
    result = session()
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(
        [
            "E*AssertionError: Tensor-likes are not close!",
            "E* why *transposed*",
            "2 of 5 patched calls passed quickly",
        ]
    )


def test_numpys_own_tests_keep_their_outcomes(pytester, session):
    suites = "numpy.testing.tests.test_utils", "numpy.fft.tests.test_pocketfft"
    arguments = "--pyargs", *suites, "-k", "Allclose or identity or test_fft_with_order"
    arguments += "--noconftest", "-p", "no:cacheprovider", "--assert=plain"
    session(*arguments, "--junitxml=plain.xml")
    patched = session(*arguments, "--junitxml=patched.xml", "--tensormatch-patch")
    before = outcomes(pytester.path / "plain.xml")
    assert len(before) > 30
    assert outcomes(pytester.path / "patched.xml") == before
    assert int(re.search(r"(\d+) of [\d,]+ patched calls", patched.stdout.str())[1]) > 30
