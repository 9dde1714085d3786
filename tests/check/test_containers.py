from collections import namedtuple
from dataclasses import make_dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray

import tensormatch as tm

X = np.arange(1.0, 7).reshape(2, 3)


def statuses(actual, expected, **options):
    report = tm.compare(actual, expected, **options)
    assert tm.all_close(actual, expected, **options) is report.ok
    return {entry.path: entry.status for entry in report.entries}


def test_any_containers_with_the_same_paths_match():
    fields = ["logits", "tag"]
    flat = {"out.0.logits": X, "out.0.tag": "a"}
    for kind in (namedtuple("Out", fields), make_dataclass("Out", fields)):
        tm.assert_equal({"out": (kind(X, "a"),)}, flat)
    tm.assert_equal([1, 2.5, None], (1, 2.5, None))
    tm.assert_equal([1.0, 2.0], [torch.tensor(1.0), torch.tensor(2.0)])
    tm.assert_equal([[1], [2, 3]], [np.array([1]), np.array([2, 3])])
    tm.assert_equal([np.float32(1), np.float32(2)], np.array([1, 2], np.float32))
    tm.assert_equal({"half": Fraction(1, 2)}, {"half": 0.5})


def test_nothing_is_skipped():
    assert statuses({"x": X, "new": X}, {"x": X, "old": X}) == {
        "old": "missing",
        "new": "unexpected",
        "x": "match",
    }
    assert statuses([X], [X, X]) == {"1": "missing", "0": "match"}
    assert statuses([1, 2], [1, 2, 3]) == {"": "differs"}
    assert statuses({"x": X, "state": {}}, {"x": X})["state"] == "unexpected"
    assert statuses({}, {"x": X}) == {"x": "missing"}
    assert statuses({"x": None}, {"x": X}) == {"x": "differs"}
    assert statuses({}, {}) == statuses([], ()) == {"": "match"}


def test_ignored_paths_are_still_counted():
    report = tm.compare({"x": X}, {"x": X, "y": X}, ignore_missing=True)
    assert report.ok and "ignored: 1 missing" in str(report)
    assert not tm.all_close({"x": X, "z": X}, {"x": X}, ignore_missing=True)
    with pytest.raises(tm.Error, match="nothing to compare"):
        tm.compare({"x": X}, {"y": X}, ignore_missing=True, ignore_unexpected=True)


def test_filters_take_globs_and_whole_branches():
    model = {"h": [{"w": X, "b": X}], "head": X}
    assert list(statuses(model, model, include="h")) == ["h.0.w", "h.0.b"]
    assert list(statuses(model, model, exclude=["*.b", "head"])) == ["h.0.w"]


def test_renames_work_from_either_side_and_can_swap():
    strip = {"rename_keys": {r"^module\.": ""}}
    tm.assert_equal({"module.w": X}, {"w": X}, **strip)
    tm.assert_equal({"w": X}, {"module.w": X}, **strip)
    swap = [("q", "tmp"), ("k", "q"), ("tmp", "k")]
    tm.assert_equal({"q": X, "k": -X}, {"q": -X, "k": X}, rename_keys=swap)
    with pytest.raises(tm.Error, match="one path"):
        tm.compare({"module.w": X, "w": -X}, {"w": X}, **strip)


def test_an_override_replaces_the_criterion_for_its_paths():
    actual, expected = {"a": X + 0.1, "b": X + 0.1}, {"a": X, "b": X}
    assert statuses(actual, expected, overrides={"b": {"atol": 0.2}})["b"] == "match"
    strict = statuses(actual, expected, atol=0.2, overrides={"a": {"rtol": 1e-3}})
    assert strict == {"a": "differs", "b": "match"}


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"a.b": X, "a": {"b": X}}, "two values have the path 'a.b'"),
        ({1: X, "1": X}, "two values have the path '1'"),
        (iter([X]), "iterator"),
        (Path("model.safetensors"), "load"),
    ],
)
def test_what_cannot_be_walked_is_an_error(value, cause):
    with pytest.raises(tm.Error, match=cause):
        tm.compare(value, value)


def test_a_container_that_holds_itself_is_an_error():
    loop = []
    loop.append(loop)
    with pytest.raises(tm.Error, match="hold themselves"):
        tm.compare(loop, loop)


def test_names_must_agree_unless_axes_are_aligned():
    expected = xarray.DataArray(np.arange(4.0).reshape(2, 2), dims=("row", "column"))
    report = tm.compare(expected.T, expected)
    assert "names" in report.entries[0].problems and "align=True" in str(report)
    tm.assert_equal(expected.T, expected, align=True)
    tm.assert_equal(expected.data, expected)
    tm.assert_equal(expected.T, expected.data, names="row column", align=True)
    assert not tm.all_equal(xarray.DataArray(expected.data, dims=("column", "row")), expected)
    ones = np.ones((2, 2))
    assert not tm.all_equal(tm.Tensor(ones, ["N", None]), tm.Tensor(ones, [None, "N"]))


def test_an_include_pattern_must_match_something():
    model = {"a[0]": X, "b": X, "empty": {}}
    assert list(statuses(model, model, include="a[0]")) == ["a[0]"]
    with pytest.raises(tm.Error, match="'B' of include"):
        tm.compare(model, model, include=["a*", "B"])
    with pytest.raises(tm.Error, match="nothing to compare"):
        tm.compare(model, model, include="empty")
