"""Everything that derives from the one declaration of the options."""

import inspect
import pydoc
import re
from pathlib import Path

import pytest

import tensormatch as tm
from tensormatch.check.options import DEFAULTS, INEXACT, OPTIONS, Keywords, parse


def test_type_checkers_and_the_reference_know_every_option():
    assert list(Keywords.__annotations__) == list(OPTIONS)
    reference = (Path(__file__).parents[2] / "docs" / "reference.md").read_text("utf-8")
    assert OPTIONS.keys() <= set(re.findall(r"`(\w+)`", reference))


@pytest.mark.parametrize("function", [tm.assert_close, tm.compare, tm.close_to, tm.collect().close])
def test_help_and_completion_show_every_option_with_its_default(function):
    parameters = inspect.signature(function).parameters
    assert parse({name: parameters[name].default for name in OPTIONS}) == DEFAULTS
    text = pydoc.render_doc(function, renderer=pydoc.plaintext)
    assert all(f" {name}: " in text and f" {name}=" in text for name in OPTIONS)


@pytest.mark.parametrize("name", INEXACT)
def test_a_test_for_equality_neither_lists_nor_takes_a_tolerance(name):
    assert name not in inspect.signature(tm.assert_equal).parameters
    with pytest.raises(tm.Error, match=f"takes no {name}"):
        tm.assert_equal(1.0, 1.0, **{name: 1})


@pytest.mark.parametrize(
    ("name", "meant"),
    [("ignore_dtype", "check_dtype=False"), ("exact", "rtol=0, atol=0"), ("override", "overrides")],
)
def test_a_flag_used_as_an_option_is_translated(name, meant):
    with pytest.raises(tm.Error, match=f"did you mean {meant}"):
        tm.assert_close(1.0, 1.0, **{name: True})


def test_shared_text_does_not_stand_in_for_ignored_tensors():
    actual, expected = {"arch": "vit", "module.w": [1, 1]}, {"arch": "vit", "w": [0, 0]}
    assert not tm.all_close(actual, expected)
    assert tm.all_close({"arch": "vit"}, expected, ignore_missing=True)
    with pytest.raises(tm.Error, match="no tensor is on both sides"):
        tm.all_close(actual, expected, ignore_missing=True, ignore_unexpected=True)


def test_a_mask_may_belong_to_a_lost_or_excluded_tensor():
    actual, expected, mask = {"b": 1}, {"w": [1, 2], "b": 1}, {"w": [True, False]}
    assert not tm.all_close(actual, expected, mask=mask)
    assert tm.all_close(actual, expected, mask=mask, exclude="w")
