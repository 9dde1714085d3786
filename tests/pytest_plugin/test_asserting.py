"""The plugin's start, matchers and `tensor_check`."""

import re


def test_registers_itself_and_imports_next_to_nothing(pytester, session):
    pytester.makepyfile("""
        import sys

        def test_idle(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("tensormatch")
            assert "numpy" not in sys.modules
            ours = [name.split(".") for name in sys.modules if name.startswith("tensormatch.")]
            assert {parts[1] for parts in ours} <= {"pytest_plugin", "core"} and len(ours) <= 6
    """)
    result = session()
    result.assert_outcomes(passed=1, warnings=0)
    result.stdout.no_fnmatch_line("*= tensormatch =*")


def test_a_matcher_shows_the_whole_report(pytester, session):
    pytester.makepyfile("""
        import unittest
        import numpy as np
        import tensormatch as tm

        expected = {f"layer{i}": np.full((4, 8), i + 1.0) for i in range(20)}
        actual = {key: value + 1 for key, value in expected.items()} | {"last": 1}
        expected["last"] = 1

        def test_right():
            assert actual == tm.close_to(expected), "my own words"

        def test_left():
            assert tm.equal_to(expected) == actual

        class TensorComparison(unittest.TestCase):
            def test_method(self):
                assert actual == tm.close_to(expected)

        def test_unequal():
            assert np.ones(3) != tm.close_to(np.ones(3))

        def test_passing():
            assert np.ones(3) == tm.close_to(np.ones(3))
    """)
    result = session("-rN")
    result.assert_outcomes(failed=4, passed=1)
    text = result.stdout.str()
    assert "truncated" not in text
    assert text.count("20 of 21 tensors differ") == text.count("the others match: 1 identical") == 3
    result.stdout.fnmatch_lines(["E*my own words", "E*assert dict == close_to(dict)"])
    result.stdout.fnmatch_lines(["E*ndarray?3? != close_to(ndarray?3?)", "E*the tensors match"])


def test_an_asserted_report_is_shown_whole_and_once(pytester, session):
    pytester.makepyfile("""
        import numpy as np
        import tensormatch as tm

        e = np.linspace(1, 2, 60).reshape(6, 10)

        def test_bare():
            earlier = tm.compare(e + 1, e, msg="unrelated")
            assert tm.compare(e * 2, e)

        def test_ok():
            report = tm.compare(e * 2, e)
            assert report.ok

        def test_with_its_text():
            report = tm.compare(e * 2, e)
            assert report, str(report)
    """)
    result = session("-rN", "--tensormatch-report=all.html")
    result.assert_outcomes(failed=3)
    assert len([line for line in result.outlines if re.match("E +why +scaled", line)]) == 3
    result.stdout.no_fnmatch_line("E*unrelated*")
    assert (pytester.path / "all.html").read_text().count('<section class="failure"') == 3


def test_tensor_check_fails_the_test_at_its_end(pytester, session):
    pytester.makepyfile("""
        import pytest, unittest

        def test_goes_on(tensor_check):
            tensor_check.close([1.0], [2.0])
            tensor_check.equal([1], [1])
            tensor_check.equal([1], [3])

        def test_asked_for_late(request):
            request.getfixturevalue("tensor_check").close(1.0, 2.0)

        def test_skip_hides_nothing(tensor_check):
            tensor_check.close(1.0, 2.0)
            pytest.skip()

        def test_crash(tensor_check):
            tensor_check.close(1.0, 2.0)
            raise KeyError("crash")

        @pytest.mark.xfail(strict=True)
        def test_expected(tensor_check):
            tensor_check.close(1.0, 2.0)

        @pytest.fixture
        def checks_last(tensor_check):
            yield
            tensor_check.close(1.0, 2.0)

        def test_teardown(checks_last):
            pass

        def test_passing(tensor_check):
            tensor_check.close(1.0, 1.0)

        class TensorComparison(unittest.TestCase):
            @pytest.fixture(autouse=True)
            def keep(self, tensor_check):
                self.check = tensor_check

            def test_its_own_skip_hides_nothing(self):
                self.check.close(1.0, 2.0)
                self.skipTest("later")
    """)
    result = session()
    result.assert_outcomes(failed=5, xfailed=1, passed=2, errors=1)
    result.stdout.fnmatch_lines(
        ["E*2 of 3 checks failed", "*check 1 at *.py:4*", "*check 3 at *.py:6*"]
    )
    result.stdout.fnmatch_lines(["E*KeyError: 'crash'", "E*MismatchError: 1 of 1 check failed"])
