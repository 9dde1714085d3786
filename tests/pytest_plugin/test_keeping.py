"""``--tensormatch-report`` and ``--tensormatch-save``."""

import re
import shlex
from importlib import import_module

import pytest

import tensormatch as tm
from tensormatch.cli import main

# Import the command now: Pytester unloads what a test imports, and only part of it would reload.
import_module("tensormatch.cli.commands")

SUITE = """
    import numpy as np
    import pytest
    import tensormatch as tm

    e = np.linspace(1, 2, 60, dtype=np.float32).reshape(6, 10)
    a = e * np.linspace(1, 1.01, 60, dtype=np.float32).reshape(6, 10)

    @pytest.mark.parametrize("options", [
        {},
        {"rtol": 0.005, "names": ["row", None]},
        {"max_ulp": 50_000, "outliers": 0.01, "outlier_atol": 1},
        {"bitwise": True, "mask": e > 1.5},
        {"baseline": e * 1.001},
    ], ids=["<b>it's</b>", "rtol", "ulp", "mask", "baseline"])
    def test_options(options):
        tm.assert_close(a, e, **options)

    def test_paths():
        tm.assert_close(
            {"old.x": a, "y": a, "z": a, "more": a}, {"x": e, "y": e, "z": e},
            rename_keys={"^old.": ""}, exclude="z", ignore_unexpected=True,
            overrides={"x": {"atol": 0.01}, "y": {"atol": 1}, "z": {"atol": 1}},
        )

    def test_list():
        tm.assert_equal(np.float32([0.1, 0.2]), [0.1, 0.3])

    def test_ints():
        tm.assert_close(np.float32([1, 2.0000002]), [1, 2])

    def test_matcher():
        assert {str(i): a for i in range(12)} == tm.close_to({str(i): e for i in range(12)})

    def test_patched():
        np.testing.assert_allclose(a, e.astype(float), 0.002)

    def test_reused_buffer(tensor_check):
        out = e.copy()
        for row in range(2):
            out[row] = 0
            tensor_check.close(out, e)
        out[:] = e

    def test_caught():
        with pytest.raises(AssertionError):
            tm.assert_close(a, e)
        assert False

    @pytest.mark.xfail
    def test_expected():
        tm.assert_close(a, e)
"""
COUNTS = r"[\d,]+ of [\d,]+ values \(.*"


@pytest.mark.parametrize("workers", [0, 2])
def test_each_command_repeats_its_failure(pytester, session, capsys, workers):
    pytester.makepyfile(test_kernel=SUITE)
    options = "--tensormatch-save=my dir", "--tensormatch-report=out/all.html"
    result = session(*options, "--tensormatch-patch", "-rN", workers=workers)
    result.assert_outcomes(failed=12, xfailed=1)
    commands = [line for line in result.outlines if line.startswith("  tensormatch diff ")]
    assert len(commands) == 12
    assert any("--close" in command for command in commands)
    capsys.readouterr()
    for command in commands:
        assert main(shlex.split(command)[1:]) == 1, command
    repeated = re.findall(COUNTS, capsys.readouterr().out)
    assert sorted(repeated) == sorted(re.findall(COUNTS, result.stdout.str()))
    assert [path.name for path in (pytester.path / "my dir").iterdir()] == ["test_kernel"]
    saved = tm.load(pytester.path / "my dir/test_kernel/test_reused_buffer.actual.safetensors")
    assert (saved[""].array == 0).sum() == 10

    page = (pytester.path / "out/all.html").read_text()
    assert "11 tests failed on tensors" in page
    assert "test_options[&lt;b&gt;it&#x27;s&lt;/b&gt;]" in page
    assert page.count('<section class="failure"') == 23
    assert "test_caught" not in page and "test_expected" not in page


def test_collected_failures_are_kept_beside_others(pytester, session):
    pytester.makepyfile("""
        import pytest
        import tensormatch as tm

        @pytest.fixture
        def checks_first(tensor_check):
            tensor_check.close(1.0, 2.0)

        def test_both(checks_first):
            tm.assert_close(1.0, 3.0)
    """)
    result = session("--tensormatch-save=saved", "--tensormatch-report=all.html")
    assert result.stdout.str().count("  tensormatch diff ") == 2
    assert (pytester.path / "all.html").read_text().count('<section class="failure"') == 2


def test_what_cannot_be_saved_is_said(pytester, session):
    pytester.makepyfile("""
        import numpy as np
        import tensormatch as tm

        def test_masked():
            tm.assert_close(np.ma.array([1, 2], mask=[0, 1]), np.ma.array([2, 2], mask=[0, 1]))

        def test_strides():
            tm.assert_close(np.eye(2).T, np.eye(2), check_stride=True)
    """)
    result = session("--tensormatch-save=saved")
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(
        ["  not saved: cannot save actual: *mask*", "  (this leaves out: stride)"]
    )


def test_a_page_replaces_only_a_page(pytester, session):
    test = pytester.makepyfile("def test_nothing(): pass")
    result = session("--tensormatch-report", test.name)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert test.read_text() == "def test_nothing(): pass"
    (pytester.path / "page.html").write_text("stale failures")
    session("--tensormatch-report=page.html").assert_outcomes(passed=1)
    assert "0 tests failed" in (pytester.path / "page.html").read_text()
