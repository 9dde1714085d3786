"""The kernel cache: what it trusts, what it keeps, and what its keys cover."""

import os
import time

import pytest

from tensormatch.core.dtypes import DTYPES
from tensormatch.engine import rules
from tensormatch.engine.cpu.jit import cache, kernels, recipe
from tensormatch.engine.plan import Traits

posix = pytest.mark.skipif(not hasattr(os, "geteuid"), reason="needs POSIX permissions")
FLOATS = Traits(DTYPES["float32"], DTYPES["float32"], bitwise=False, ulps=False)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    cache.write("key", b"code")
    assert cache.read("key") == b"code"
    return tmp_path / "tensormatch/kernels"


def test_an_entry_under_another_name_is_ignored(folder):
    (folder / "key").rename(folder / "other")
    assert cache.read("other") is None


@posix
@pytest.mark.parametrize("name", ["key", "."])
@pytest.mark.parametrize("mode", [0o720, 0o702])
def test_what_others_may_write_is_ignored(folder, name, mode):
    (folder / name).chmod(mode)
    assert cache.read("key") is None


@posix
def test_another_users_cache_is_neither_read_nor_written(folder, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    cache.write("other", b"code")
    assert cache.read("key") is None
    assert os.listdir(folder) == ["key"]


@posix
def test_a_generous_umask_leaves_the_cache_usable(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    before = os.umask(0)
    try:
        cache.write("key", b"code")
    finally:
        os.umask(before)
    assert cache.read("key") == b"code"


def test_a_failed_write_keeps_the_old_entry_and_leaves_nothing(folder, monkeypatch):
    def fail(*paths):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "replace", fail)
    cache.write("key", b"new code")
    assert cache.read("key") == b"code"
    assert os.listdir(folder) == ["key"]


def test_pruning_goes_by_last_use(folder, monkeypatch):
    for name, days in [("key", 40), ("idle", 40), ("older", 3), ("newer", 2)]:
        cache.write(name, b"code")
        os.utime(folder / name, (time.time() - days * 86_400,) * 2)
        cache.read("key")
    assert sorted(os.listdir(folder)) == ["key", "newer", "older"]
    monkeypatch.setattr(cache, "MAX_ENTRIES", 3)
    cache.write("newest", b"code")
    assert sorted(os.listdir(folder)) == ["key", "newer", "newest"]


@pytest.mark.parametrize(
    ("change", "matters"),
    [
        (lambda patch: patch.setattr(rules, "finite", lambda size: size), True),
        (lambda patch: patch.setattr(rules, "EPSILON", 0.5), True),
        (lambda patch: patch.setattr(kernels, "CHUNK", 64), True),
        (lambda patch: patch.setattr(recipe, "processor", lambda: ("other", "")), True),
        (lambda patch: patch.setenv("NUMBA_OPT", "1"), True),
        (lambda patch: patch.setenv("NUMBA_NUM_THREADS", "7"), False),
        (lambda patch: patch.setattr("tensormatch.__version__", "99"), False),
    ],
)
def test_a_key_covers_only_what_shapes_the_kernel(monkeypatch, change, matters):
    before = recipe.key_of(FLOATS, "screen")
    change(monkeypatch)
    assert (recipe.key_of(FLOATS, "screen") != before) == matters


def test_each_kernel_has_its_own_key():
    other_type = FLOATS._replace(expected=DTYPES["float8_e5m2"])
    variants = [FLOATS, other_type, FLOATS._replace(bitwise=True), FLOATS._replace(ulps=True)]
    assert (
        len({recipe.key_of(v, method) for v in variants for method in ("screen", "measure")}) == 8
    )
