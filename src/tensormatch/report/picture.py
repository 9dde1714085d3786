"""A small map of the mismatches, for a terminal."""

import numpy as np

from tensormatch.report.findings import Picture, PictureAxis

UNSEEN = 1e-9
"""The share of a cell that may hold a mismatch, though the sample has none there."""

_MARKS = {False: ".?+#", True: "·░▒█"}
_MEANINGS = "none", "maybe", "some", "most"
_LINES, _WIDTH = 4, 64
_FEW = 12
"""A picture of up to this many cells is not drawn, since the words say as much."""
_TITLE = 16


def draw(picture: Picture, blocks: bool) -> list[str]:
    """The lines of a map, at most 6 of 64 characters. A uniform map gives none."""
    rows, columns, shares = picture.rows, picture.columns, np.array(picture.shares)
    if shares.size <= _FEW:
        return []
    touched = shares > 0
    if (touched == touched[:, :1]).all() and not touched.all():
        # Only the row matters, and a line has more cells than the map has lines.
        rows, columns, shares, touched = columns, rows, shares.T, touched.T
    strip = len(shares) == 1 or ((touched == touched[0]).all() and not touched.all())
    starts, shares = _pooled(shares, rows, 1 if strip else _LINES)
    labels = [""] if strip else _row_labels(_title(rows, blocks), starts)
    room = _WIDTH - len(labels[0])
    shares = _pooled(shares.T, columns, room)[1].T
    levels = np.digitize(shares, [0, 1.01 * UNSEEN * picture.sampled, 0.5], right=True)
    present = set(levels.flat)
    if len(present) == 1 or present == {1, 2}:
        return []

    marks = _MARKS[blocks]
    stretch = -(-min(room // 2, 24) // levels.shape[1])
    lines = ["".join(marks[level] * stretch for level in row) for row in levels]
    last = str(columns.size - 1)
    ruler = "0" + f" {_title(columns, blocks)} ".center(len(lines[0]) - 1 - len(last)) + last
    key = "differing: " + "  ".join(f"{marks[i]} {_MEANINGS[i]}" for i in sorted(present)[::-1])
    margins = labels + [" " * len(labels[0])] * 2
    return [margin + line for margin, line in zip(margins, [*lines, ruler, key], strict=True)]


def title_of(axis: PictureAxis) -> str:
    return axis.name or ("" if axis.axis is None else f"axis {axis.axis}")


def _pooled(shares: np.ndarray, axis: PictureAxis, most: int) -> tuple[list[int], np.ndarray]:
    """Merge neighboring rows until at most ``most`` are left. Returns their starts and shares."""
    firsts = np.arange(0, len(shares), -(-len(shares) // most))
    sizes = np.diff(axis.edges)[:, None].astype(float)
    pooled = np.add.reduceat(shares * sizes, firsts) / np.add.reduceat(sizes, firsts)
    return [axis.edges[first] for first in firsts], pooled


def _row_labels(title: str, starts: list[int]) -> list[str]:
    digits = len(str(starts[-1]))
    return [f"{'' if start else title:<{len(title)}} {start:>{digits}} " for start in starts]


def _title(axis: PictureAxis, blocks: bool) -> str:
    title = title_of(axis)
    if not blocks:
        title = title.encode("ascii", "backslashreplace").decode()
    return title if len(title) <= _TITLE else title[: _TITLE - 2] + ".."
