"""The import hook, on a module written for each test."""

import sys
from importlib import import_module
from importlib.machinery import SourceFileLoader

import pytest

from tensormatch.core.import_hook import after_import, cancel


@pytest.fixture
def name(tmp_path, monkeypatch):
    (tmp_path / "some_framework.py").write_text("loaded = True")
    monkeypatch.syspath_prepend(tmp_path)
    yield "some_framework"
    del sys.modules["some_framework"]


def test_callbacks_run_after_the_import_unless_canceled(name):
    seen = []

    def canceled():
        seen.append("canceled")

    after_import(name, lambda: seen.append(sys.modules[name].loaded))
    after_import(name, canceled)
    cancel(name, canceled)
    assert not seen
    assert type(import_module(name).__loader__) is SourceFileLoader
    after_import(name, lambda: seen.append("at once"))
    assert seen == [True, "at once"]


def test_a_failing_callback_does_not_break_the_import(name):
    after_import(name, lambda: 1 / 0)
    with pytest.warns(UserWarning, match="may not work with this some_framework"):
        assert import_module(name).loaded
