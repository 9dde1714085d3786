"""Carries out ``tensormatch show``: a file's tensors as a table or as JSON."""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tensormatch.backends.sparse import SparseView
from tensormatch.check.comparison import located
from tensormatch.cli import terminal
from tensormatch.core.boxes import Box, storage_order, tiles
from tensormatch.core.errors import Error
from tensormatch.core.progress import progress_bar
from tensormatch.core.view import ArrayView, View
from tensormatch.core.words import counted
from tensormatch.engine.cpu import threads
from tensormatch.report.data import FORMAT, plain
from tensormatch.report.words import labeled, number, printable
from tensormatch.tensor.tensor_map import TensorMap

_BLOCK = 1 << 18
_WIDEST = 72
"""The widest column, so that one long key does not push the other columns off the screen."""


class Stats(NamedTuple):
    """The range of a tensor's finite values, or of their moduli, and counts of the others."""

    min: Any = None
    max: Any = None
    nan: int = 0
    inf: int = 0


def print_listing(
    tensors: TensorMap, selects: Callable[[str], bool], *, stats: bool, as_json: bool
) -> None:
    views = {path: view for path, view in tensors.views().items() if selects(path)}
    skipped = {path: kind for path, kind in tensors.skipped.items() if selects(path)}
    if len(tensors) and not views:
        raise Error("--include and --exclude leave nothing to show")
    measured = _measured(views) if stats else {}
    if as_json:
        rows = [_record(path, view, measured.get(path)) for path, view in views.items()]
        found = {"tensors": rows, "metadata": tensors.metadata, "other_objects": skipped}
        terminal.write(json.dumps({"format": FORMAT, **plain(found)}, allow_nan=False))
        return
    count = sum(view.size for view in views.values())
    title = (
        f"{tensors.metadata['path']}: {tensors.metadata['format']}, "
        f"{counted(len(views), 'tensor')}, {terminal.in_values(count)}"
    )
    table = [_cells(path, view, measured.get(path)) for path, view in views.items()]
    others = [f"not a tensor: {kind} at {path}" for path, kind in skipped.items()]
    lines = [printable(title), *_aligned(table), *map(printable, others)]
    terminal.write("\n".join(lines), terminal.LISTING)


def _record(path: str, view: View, stats: Stats | None) -> dict[str, Any]:
    record = {"path": path, "dtype": view.type_name, "shape": view.shape, "names": view.names}
    return record | {"layout": view.layout} | (stats._asdict() if stats else {})


def _cells(path: str, view: View, stats: Stats | None) -> list[str]:
    shape = labeled(view.shape, view.names) + (f" in {view.layout}" if view.layout else "")
    cells = [printable(text) for text in (path or '""', view.type_name, shape)]
    if stats is None:
        return cells
    span = "" if stats.min is None else f"{number(stats.min, 4)} to {number(stats.max, 4)}"
    counts = [f"{n:,} {what}" for what, n in (("NaN", stats.nan), ("inf", stats.inf)) if n]
    return [*cells, span, ", ".join(counts)]


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    widths = [min(max(map(len, column)), _WIDEST) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()


def _measured(views: dict[str, View]) -> dict[str, Stats]:
    found, done, total = {}, 0, sum(view.size for view in views.values())
    with progress_bar("reading") as progress:
        for path, view in views.items():
            try:
                found[path] = _stats(view)
            except Error as error:
                raise located(error, path) from error.__cause__
            done += view.size
            if progress is not None:
                progress(done, total)
    return found


def _stats(view: View) -> Stats:
    if view.dtype.kind == "other":
        return Stats()
    if isinstance(view, SparseView):  # One zero stands for all that are not stored.
        zero = np.zeros(int(len(view.stored) < view.size), view.stored.dtype)
        view = ArrayView(np.concatenate([view.stored, zero]), view.dtype)

    def work(boxes: Iterator[Box]) -> Stats:
        return _merged([_of_block(view.values(box)) for box in boxes])

    order = storage_order(view.strides) if view.strides else range(len(view.shape))
    workers = 1 if view.sequential else min(threads.cores(), view.size // _BLOCK)
    return _merged(threads.share(work, tiles(view.shape, _BLOCK, order), workers))


@np.errstate(all="ignore")
def _of_block(values: np.ndarray) -> Stats:
    if values.dtype.kind == "c":
        values = np.where(np.isnan(values), np.nan, np.hypot(values.real, values.imag))
    elif values.dtype == np.float16:  # NumPy has no vector loops for it.
        values = values.astype(np.float32)
    low, high = values.min(), values.max()
    if np.isfinite(low) and np.isfinite(high):
        return Stats(low.item(), high.item())
    finite, nan = values[np.isfinite(values)], int(np.count_nonzero(np.isnan(values)))
    rest = _of_block(finite) if finite.size else Stats()
    return rest._replace(nan=nan, inf=values.size - finite.size - nan)


def _merged(parts: list[Stats]) -> Stats:
    return Stats(
        min((part.min for part in parts if part.min is not None), default=None),
        max((part.max for part in parts if part.max is not None), default=None),
        sum(part.nan for part in parts),
        sum(part.inf for part in parts),
    )
