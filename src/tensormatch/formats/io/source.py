"""Sources of bytes that any thread or process can read by range. A changed file is an error."""

import io
import mmap
import os
import re
import stat
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensormatch.core.errors import Error

_MAP_FROM = 1 << 21
"""From the page cache, shorter ranges are faster to copy, and longer ones faster to map."""
_WINDOW = 1 << 22
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+]+:/")  # `pathlib` drops the second slash.
_CHANGED = "the file has changed since it was loaded; load it again"
_GLANCE = 1 << 12
"""Recognizing a file reads no further than this."""
_BYTE = np.dtype(np.uint8)
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)
"""Without O_NONBLOCK, opening a named pipe would wait for a writer. Windows has neither."""


class Labeled:
    """Something whose errors start with its ``label``, such as a file's path."""

    label: str

    def error(self, cause: str) -> Error:
        return Error(f"{self.label}: {cause}")

    @contextmanager
    def parsing(self, what: str) -> Iterator[None]:
        """Turn whatever a parser raises on damaged input into an `Error` that names ``what``."""
        try:
            yield
        except Error:
            raise
        except Exception as error:
            detail = ascii(str(error) or type(error).__name__)[1:-1][:200]
            raise self.error(f"{what} is damaged or cut short ({detail})") from error


def label_of(path: str) -> str:
    return path if path and path.isprintable() else repr(path)


class Source(Labeled):
    """``size`` bytes with random access. A ``sequential`` source is much faster in order."""

    size: int
    sequential = False

    def read(self, start: int, stop: int) -> np.ndarray:
        """The bytes of a range that lies inside the source."""
        raise NotImplementedError

    def require(self, stop: int, what: str) -> None:
        if stop > self.size:
            raise self.error(f"cut short: {what} needs {stop:,} bytes, but there are {self.size:,}")

    def fetch(self, start: int, stop: int, what: str) -> bytes:
        """Read a range that comes from the file's own header, and so must be checked."""
        self.require(stop, what)
        return self.read(start, stop).tobytes()

    def head(self, count: int) -> bytes:
        return self.read(0, min(count, self.size)).tobytes()

    def gather(self, starts: np.ndarray, width: int) -> np.ndarray:
        """One row of ``width`` bytes from each of ``starts``."""
        rows = np.empty((len(starts), width), np.uint8)
        order = np.argsort(starts)
        for group in np.split(order, np.flatnonzero(np.diff(starts[order] // _WINDOW)) + 1):
            if len(group):
                rows[group] = self._gather_near(starts[group], width)
        return rows

    def _gather_near(self, starts: np.ndarray, width: int) -> np.ndarray:
        span = self.read(int(starts[0]), int(starts[-1]) + width)
        return span[(starts - starts[0])[:, None] + np.arange(width)]

    def stream(self, start: int = 0) -> io.BufferedReader:
        """A file object with a position of its own, for libraries that want one."""
        stream: io.BufferedReader = io.BufferedReader(_Stream(self))
        stream.seek(start)
        return stream


class Recent:
    """Limits how many objects hold a scarce resource, by calling ``release`` on the oldest."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.holders: deque[weakref.ref] = deque()

    def admit(self, holder: Any) -> None:
        self.holders.append(weakref.ref(holder))
        if len(self.holders) > self.limit and (oldest := self.holders.popleft()()):
            oldest.release()


class _Descriptor(int):
    """A file descriptor that closes with its last reference, and so never during a read."""

    def __del__(self, close: Any = os.close) -> None:
        close(self)


_open_files = Recent(64)
_watchers: list[set["File"]] = []


@contextmanager
def watching_files() -> Iterator[None]:
    """At the end of the block, raise if a file that it has read has been rewritten.

    A read checks its file only beforehand, so a change during the last one would go unnoticed.
    A file that was only glanced at, such as a growing log beside the weights, may change.
    """
    files: set[File] = set()
    _watchers.append(files)
    try:
        yield
    finally:
        _watchers.pop()
    for file in files:
        file.check_unchanged()


class File(Source):
    """A file as it was when first opened. Reading gives that content, or raises."""

    _descriptor: _Descriptor | None = None

    def __init__(self, path: str) -> None:
        self.given = path
        self.label = label_of(path)
        self.path = os.path.join(os.getcwd(), path) if not os.path.isabs(path) else path
        status = os.fstat(self._open())
        if not stat.S_ISREG(status.st_mode):
            raise self.error("not a regular file")
        self.size = status.st_size
        self.stamp: tuple[int, ...] = (status.st_size, status.st_mtime_ns, status.st_ino)

    def __getstate__(self) -> dict[str, Any]:
        # Another machine's mount of the same storage may number its inodes differently.
        return {**vars(self), "_descriptor": None, "stamp": self.stamp[:2]}

    def release(self) -> None:
        self._descriptor = None

    def _open(self) -> _Descriptor:
        try:
            descriptor = _Descriptor(os.open(self.path, _OPEN_FLAGS))
        except (OSError, ValueError) as error:
            raise self._unreadable(error) from error
        self._descriptor = descriptor
        _open_files.admit(self)
        return descriptor

    def _unreadable(self, error: Exception) -> Error:
        if _URL.match(self.given):
            return self.error("this is a URL, which cannot be read; download the file first")
        return self.error(getattr(error, "strerror", None) or str(error))

    def check_unchanged(self) -> _Descriptor:
        """Raise if the file has changed, or else return its descriptor."""
        descriptor = self._descriptor or self._open()
        status = os.fstat(descriptor)
        if (status.st_size, status.st_mtime_ns, status.st_ino)[: len(self.stamp)] != self.stamp:
            raise self.error(_CHANGED)
        return descriptor

    def read(self, start: int, stop: int) -> np.ndarray:
        if start == stop:
            return np.empty(0, np.uint8)
        for files in _watchers if stop > _GLANCE else ():
            files.add(self)
        try:
            descriptor = self.check_unchanged()
            if stop - start < _MAP_FROM and hasattr(os, "pread"):  # Windows can only map.
                return np.frombuffer(self._copy(descriptor, stop - start, start), _BYTE)
            # Only this range is mapped, so its pages stop being resident when the array is dropped.
            skip = start % mmap.ALLOCATIONGRANULARITY
            length, offset = stop - start + skip, start - skip
            mapping = mmap.mmap(descriptor, length, access=mmap.ACCESS_READ, offset=offset)
        except OSError as error:
            raise self._unreadable(error) from error
        except ValueError as error:  # The range now ends beyond the file.
            raise self.error(_CHANGED) from error
        return np.frombuffer(mapping, np.uint8, offset=skip)

    def _copy(self, descriptor: int, count: int, start: int) -> bytes:
        content = os.pread(descriptor, count, start)
        if len(content) < count:
            raise self.error(_CHANGED)
        return content

    def _gather_near(self, starts: np.ndarray, width: int) -> np.ndarray:
        if len(starts) > 64 or not hasattr(os, "pread"):
            return super()._gather_near(starts, width)
        descriptor = self.check_unchanged()
        rows = b"".join([self._copy(descriptor, width, start) for start in starts.tolist()])
        return np.frombuffer(rows, np.uint8).reshape(len(starts), width)


class Part(Source):
    """A range of another source."""

    def __init__(self, source: Source, start: int, size: int, label: str) -> None:
        self.source, self.start, self.size, self.label = source, start, size, label
        self.sequential = source.sequential

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.source.read(self.start + start, self.start + stop)

    def gather(self, starts: np.ndarray, width: int) -> np.ndarray:
        return self.source.gather(starts + self.start, width)


class Window(Part, File):
    """A whole file inside another, such as a member of a tar. Any reader can take it."""

    def __init__(self, file: File, start: int, size: int, name: str) -> None:
        self.given, self.path = f"{file.given}/{name}", f"{file.path}/{name}"
        super().__init__(file, start, size, label_of(self.given))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)


class Held(Source):
    """Bytes that a parser has already brought into memory."""

    def __init__(self, content: bytes, label: str) -> None:
        self.content, self.size, self.label = content, len(content), label

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.frombuffer(self.content, np.uint8)[start:stop]


class _Stream(io.RawIOBase):
    def __init__(self, source: Source) -> None:
        self.source = source
        self.position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self.position, self.source.size)[whence]
        if position < 0:
            raise OSError("an offset lies before the start of the file")
        self.position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = max(min(len(buffer), self.source.size - self.position, _WINDOW), 0)
        if count:
            buffer[:count] = self.source.read(self.position, self.position + count).data
        self.position += count
        return count
