import copy
import gc
import pickle
import unittest
import weakref
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import xarray

import tensormatch as tm

X = np.arange(1, 25, dtype=np.float32).reshape(2, 3, 4)


def test_a_failure_gives_count_worst_value_and_tolerance():
    actual = X.copy()
    actual[1, 2, 0], actual[0, 1, 1] = 30, np.nan
    with pytest.raises(tm.MismatchError) as caught:
        tm.assert_close(actual, X, names="head seq dim", msg="layer 3")
    text = str(caught.value)
    assert text.startswith("layer 3\n1 of 1 tensors differs\n  float32[head=2, seq=3, dim=4]: ")
    assert "2 of 24 values (8.3%) beyond rtol=1.3e-06, atol=1e-05" in text
    assert "[head=1, seq=2, dim=0]  actual 30  expected 21" in text
    assert "1 of the mismatches, first at [head=0, seq=1, dim=1]  actual nan  expected 6" in text
    assert "relative L2 0.129" in text
    assert (
        pickle.loads(pickle.dumps(caught.value)).report.to_dict() == caught.value.report.to_dict()
    )


def test_shares_and_values_are_never_rounded_into_agreement():
    expected = np.ones(300_000)
    actual = np.r_[np.nextafter(1, 2), expected[1:]]
    text = str(tm.compare(actual, expected, atol=0))
    assert "(0.0003%)" in text and "actual 1.00000000000000022  expected 1" in text
    assert "(99.9997%)" in str(tm.compare(np.r_[1, expected[1:] * 2], expected))


def test_small_tensors_show_their_values():
    text = str(tm.compare([[1, 20], [3, 4]], [[1, 2], [3, 4]]))
    assert "actual   [[1, 20], [3, 4]]\n    expected [[1,  2], [3, 4]]" in text


def test_the_cap_explains_itself():
    assert "atol was capped at 1% of their RMS" in str(tm.compare(X * 0, X * np.float32(1e-9)))


def test_every_bad_tensor_is_listed_worst_first():
    report = tm.compare({"a": X * 1.01, "b": X * 9, "c": X}, {"a": X, "b": X, "c": X, "d": X})
    assert [entry.path for entry in report.entries] == ["b", "a", "d", "c"]
    listed = [line.split()[:2] for line in str(report).splitlines()[1:4]]
    assert listed == [["DIFFERS", "b"], ["DIFFERS", "a"], ["MISSING", "d"]]


def test_hundreds_of_failures_fit_one_screen():
    expected = {f"h.{i}.{name}": X for i in range(100) for name in ("weight", "bias")}
    text = str(tm.compare(dict.fromkeys(expected, X * 2), expected))
    assert "h.*.weight (" in text and len(text.splitlines()) <= 40


def test_keys_cannot_control_the_terminal():
    assert "\x1b" not in str(tm.compare({"\x1b[2J\n": X}, {"\x1b[2J\n": -X}))


def test_a_report_keeps_no_tensor_alive():
    actual = X + 1
    alive = weakref.ref(actual)
    report = tm.compare(actual, X)
    del actual
    gc.collect()
    assert alive() is None and not report


@pytest.mark.parametrize("make", [np.asarray, torch.tensor, jnp.asarray, tm.Tensor])
def test_matchers_give_one_bool_from_either_side(make):
    assert (make(X) == tm.close_to(X)) is True and (tm.equal_to(X) == make(X)) is True
    assert (make(X) != tm.close_to(X)) is False and (make(X + 1) == tm.equal_to(X)) is False


def test_a_matcher_alone_is_not_a_pass():
    with pytest.raises(TypeError):
        assert tm.close_to(X)


def test_collect_raises_every_failure_at_the_end():
    with pytest.raises(tm.MismatchError, match="2 of 3 checks failed") as caught:  # noqa: SIM117
        with tm.collect() as check:
            results = check.close(X + 1, X, msg="first"), check.equal(X, X), check.equal(-X, X)
    assert results == (False, True, False)
    assert [entry.path[:7] for entry in caught.value.report.entries] == ["first", "check 3"]
    with pytest.raises(tm.Error, match="with collect"):
        check.close(X, X)


def test_a_skip_does_not_swallow_collected_failures():
    with pytest.raises(tm.MismatchError), tm.collect() as check:
        check.close(1.0, 2.0)
        raise unittest.SkipTest("no GPU")


def test_a_skip_in_a_group_does_not_swallow_collected_failures():
    with pytest.raises(tm.MismatchError), tm.collect() as check:
        check.close(1.0, 2.0)
        raise ExceptionGroup("tasks", [ExceptionGroup("task", [unittest.SkipTest("no GPU")])])


def test_collect_keeps_failures_beside_another_exception():
    with pytest.raises(tm.MismatchError) as caught, suppress(MemoryError), tm.collect() as check:
        check.close(1.0, 2.0)
        raise MemoryError
    assert isinstance(caught.value.__context__, MemoryError)
    with pytest.raises(MemoryError), tm.collect() as check:
        check.close(1.0, 1.0)
        raise MemoryError


@pytest.mark.parametrize("stop", [KeyboardInterrupt, pytest.exit.Exception])
def test_collect_lets_a_run_be_stopped(stop):
    with pytest.raises(stop) as caught, tm.collect() as check:
        check.close(1.0, 2.0)
        raise stop
    assert "1 of 1 check failed" in caught.value.__notes__[0]


def test_collect_loses_no_failure_in_another_process():
    with tm.collect() as check, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert pool.submit(check.close, X, X).result()
        with pytest.raises(tm.MismatchError):
            pool.submit(check.close, X + 1, X).result()


def test_pytest_hides_our_frames(pytester):
    pytester.makepyfile("import tensormatch as tm\ndef test(): tm.assert_close(1.0, 2.0)")
    result = pytester.runpytest_subprocess()
    result.stdout.fnmatch_lines(["E *MismatchError: 1 of 1 tensors differs"])
    result.stdout.no_fnmatch_line("*assertions.py*")


@pytest.mark.parametrize(
    "make", [np.ma.array, xarray.DataArray, lambda x: xarray.Dataset({"v": (("a", "b", "c"), x)})]
)
def test_types_that_unwrap_themselves_need_the_matcher_on_the_left(make):
    with pytest.raises(tm.Error, match="on the left"):
        assert make(X) == tm.close_to(make(-X))
    assert tm.close_to(make(X)) == make(X) and tm.close_to(make(-X)) != make(X)


def test_a_cast_checkpoint_takes_one_line_and_names_the_flag():
    original = {f"{letter}.weight": np.arange(1.0, 5.0) for letter in "abcdefghijklmnopqrstuvwxyz"}
    port = {path: value.astype("f4") for path, value in original.items()}
    _, line, *ending = str(tm.compare(port, original)).splitlines()
    assert "and 25 more  dtype float32, expected float64; the values are an exact cast" in line
    assert ending == [
        "",
        "to judge the values alone: --ignore-dtype  (in Python, check_dtype=False)",
    ]


def test_a_prefix_does_not_bury_a_path_that_is_really_missing():
    port = {letter: np.arange(3.0) + ord(letter) for letter in "abcdefghijklmnopqrstuvwxyz"}
    original = {f"model.{path}": value for path, value in port.items()} | {"model.zz": np.ones(2)}
    listed = [line.split()[:2] for line in str(tm.compare(port, original)).splitlines()[1:4]]
    assert listed == [["MISSING", "model.a"], ["MISSING", "model.zz"], ["UNEXPECTED", "a"]]


def test_operands_given_by_mistake_get_their_remedy():
    assert "tensormatch.load(path)" in str(tm.compare({"w": np.ones(2)}, "model.safetensors"))
    assert "tensormatch.load(path)" not in str(tm.compare({"name": "a"}, {"name": "b"}))
    assert "state_dict()" in str(tm.compare(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)))


def test_spellings_from_elsewhere_are_refused_with_ours():
    with pytest.raises(tm.Error, match="did you mean check_dtype=False"):
        tm.compare(1, 1, ignore_dtype=True)
    with pytest.raises(tm.Error, match="not a function"):
        tm.compare(1, 1, msg=lambda text: text)


def test_a_failed_baseline_is_not_told_to_use_a_baseline():
    rng = np.random.default_rng(0)
    exact = rng.standard_normal(4096)
    noisy = (exact + 2e-3 * rng.standard_normal(4096)).astype("f2")
    assert "baseline=" in str(tm.compare(noisy, exact, check_dtype=False))
    text = str(tm.compare(noisy, exact, baseline=exact.astype("f2")))
    assert "narrow accumulator" in text and "baseline=" not in text


def test_a_mismatch_error_can_be_edited_copied_and_pickled():
    text = str(tm.compare(1.0, 2.0))
    with pytest.raises(tm.MismatchError) as caught:
        tm.assert_close(1.0, 2.0)
    error = caught.value
    assert error.args == (text,) and repr(error) == f"MismatchError({text!r})"
    error.args = (f"in step 3: {text}",)
    error.add_note("noted")
    for twin in (error, copy.copy(error), pickle.loads(pickle.dumps(error))):
        assert (str(twin), twin.__notes__) == (f"in step 3: {text}", ["noted"])
        assert twin.report.entries[0].max_abs == 1
