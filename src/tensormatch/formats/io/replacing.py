"""Atomic writes: new content is written beside its destination, then renamed into place."""

import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

_AT_FDCWD, _EXCHANGE = -100, 2
"""Linux's ``RENAME_EXCHANGE`` and macOS's ``RENAME_SWAP`` have the same value."""


@contextmanager
def replacing(target: Path) -> Iterator[IO[bytes]]:
    """Open a file that replaces ``target`` if the block succeeds.

    A link is replaced, not followed, because it may lead into a cache that others share.
    """
    with _scratch(target) as scratch:
        with open(scratch / "new", "xb") as out:
            yield out
            out.flush()
            os.fsync(out.fileno())
        if target.exists():
            shutil.copymode(target, scratch / "new")
        os.replace(scratch / "new", target)


@contextmanager
def replacing_folder(target: Path) -> Iterator[Path]:
    """Make an empty folder that replaces ``target`` if the block succeeds."""
    with _scratch(target) as scratch:
        new, old = scratch / "new", scratch / "old"
        new.mkdir()
        yield new
        try:
            if target.exists():
                shutil.copymode(target, new)
                if _exchange(new, target):
                    return
                target.rename(old)
            new.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)


def _exchange(one: Path, other: Path) -> bool:
    """Swap two folders in one step, if the system and its file system can. `os` has no call."""
    libc = ctypes.CDLL(None) if sys.platform in ("linux", "darwin") else None
    if rename := getattr(libc, "renameat2", None):
        return not rename(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _EXCHANGE)
    if rename := getattr(libc, "renamex_np", None):
        return not rename(bytes(one), bytes(other), _EXCHANGE)
    return False


@contextmanager
def _scratch(target: Path) -> Iterator[Path]:
    """A hidden folder on the same file system as ``target``."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(
        prefix=".tensormatch-", dir=target.parent, ignore_cleanup_errors=True
    ) as folder:
        yield Path(folder)
