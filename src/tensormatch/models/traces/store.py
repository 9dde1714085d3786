"""Where copies of a running model's values are kept: in memory, or in a scratch file."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np

from tensormatch.core.boxes import Box
from tensormatch.core.errors import Error
from tensormatch.core.view import ArrayView, View


class Store:
    """Takes copies at once, since a later layer may overwrite a value in place."""

    def __init__(self, scratch: IO[bytes] | None = None) -> None:
        self._scratch = scratch

    def keep(self, view: View) -> View:
        values = view.read()
        if self._scratch is None or not values.size or values.dtype.hasobject:
            return ArrayView(values.copy("C"), view.dtype)
        kept = _Spilled(view, self._scratch)
        try:
            self._scratch.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
            self._scratch.flush()
        except OSError as error:
            raise Error(f"cannot write a model's values to disk: {error.strerror}") from error
        return kept


@contextmanager
def store_in(folder: str | os.PathLike[str] | None) -> Iterator[Store]:
    """A store whose scratch file is in ``folder`` and vanishes afterward, or else in memory."""
    if folder is None:
        yield Store()
        return
    try:
        os.makedirs(folder, exist_ok=True)
        scratch = tempfile.TemporaryFile(prefix=".tensormatch-", dir=folder)  # noqa: SIM115
    except OSError as error:
        raise Error(f"cannot write to {os.fspath(folder)}: {error.strerror}") from error
    with scratch:
        yield Store(scratch)


class _Spilled(View):
    """Values at the current end of a scratch file. They are mapped only while they are in use."""

    def __init__(self, like: View, scratch: IO[bytes]) -> None:
        super().__init__(like.dtype, like.shape)
        self._scratch, self._offset = scratch, scratch.seek(0, os.SEEK_END)

    def block(self, box: Box) -> np.ndarray:
        mapped = np.memmap(self._scratch, self.dtype.carrier, "r", self._offset, self.size)
        return np.asarray(mapped).reshape(self.shape)[box or ...]
