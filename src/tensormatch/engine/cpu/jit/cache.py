"""Keeps the machine code of compiled kernels on disk, by key.

The code is run, so an entry counts only if it belongs to this user, nobody else can write to it,
and its checksum fits both its code and its key. A cache that cannot be used is only slower.
"""

import hashlib
import os
import stat
import tempfile
import time
from contextlib import suppress
from pathlib import Path

MAX_ENTRIES = 256
MAX_IDLE_SECONDS = 30 * 24 * 3600
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def read(key: str) -> bytes | None:
    """The code that was written under ``key``, or ``None`` if there is none to trust."""
    try:
        path = _folder() / key
        if not _is_private(path.parent.stat()):
            return None
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum, code = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    if checksum != _checksum(key, code):
        return None
    with suppress(OSError):  # The cache may be read-only.
        os.utime(path)  # Pruning goes by the time of last use.
    return code


def write(key: str, code: bytes) -> None:
    """Store ``code`` atomically, so that no process sees part of it, and prune old entries."""
    with suppress(OSError):
        folder = _folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(folder.stat()):
            return
        descriptor, partial = tempfile.mkstemp(dir=folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, code) + code)
            os.replace(partial, folder / key)
        finally:
            Path(partial).unlink(missing_ok=True)
        _prune(folder)


def _prune(folder: Path) -> None:
    """Delete the entries that were used least recently. Other versions share the folder."""
    used = {}
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # Another process is writing or pruning too.
            used[path] = path.stat().st_mtime
    for rank, path in enumerate(sorted(used, key=used.__getitem__, reverse=True)):
        if rank >= MAX_ENTRIES or time.time() - used[path] > MAX_IDLE_SECONDS:
            path.unlink(missing_ok=True)


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + b"\0" + code).digest()


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user can change a file. On Windows, that is left to access lists."""
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _folder() -> Path:
    given = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    try:
        return Path(given or "~/.cache", "tensormatch", "kernels").expanduser()
    except RuntimeError as error:
        raise FileNotFoundError("this user has no home folder") from error
