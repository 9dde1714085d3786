"""Shapes of mismatches that no single axis shows: diagonals, and periods on very long axes."""

import numpy as np

from tensormatch.core.dtypes import DTYPES
from tensormatch.core.view import ArrayView
from tensormatch.engine.tally import bin_bits
from tensormatch.explain.axes import ordinal, runs
from tensormatch.explain.region import Extent, Region
from tensormatch.explain.sample import WHOLE, largest
from tensormatch.explain.trial import Trial
from tensormatch.report.words import labelled

_FEW = 4
_SEEN = 1 << 22
"""On a device, a larger tensor's diagonal is judged by the sample alone."""


def recognised(trial: Trial) -> tuple[str | None, np.ndarray | None]:
    """Words for a pattern and, if they are known, the diagonals that can hold mismatches."""
    return _diagonal(trial) or (_few(trial) or _long_period(trial), None)


def sharpened(trial: Trial) -> Region:
    """The region, with exact indices on very long axes too, if the sample has every mismatch."""
    if trial.region.size > WHOLE or not any(map(bin_bits, trial.shape)):
        return trial.region
    sample = trial.sample
    hit = [np.unique(indices[sample.bad]) for indices in sample.points]
    return Region([Extent(*runs(at), size) for at, size in zip(hit, trial.shape, strict=True)])


def _few(trial: Trial) -> str | None:
    """The very places of a few mismatches that share no row or column."""
    mismatched, size = trial.tally.mismatched, trial.region.size
    if not 1 < mismatched <= _FEW or not mismatched < size <= WHOLE or len(trial.shape) < 2:
        return None
    sample = trial.sample
    places = sorted(set(zip(*(at[sample.bad].tolist() for at in sample.points), strict=True)))
    return f"at {', '.join(labelled(at, trial.names) for at in places)}; all other values match"


def _diagonal(trial: Trial) -> tuple[str, np.ndarray | None] | None:
    """Words for mismatches on one side of the diagonal of the last two axes.

    With them, if that is proved, whether ``column - row + rows - 1`` may hold a mismatch.
    """
    shape, counts = trial.shape, trial.region.shape
    if len(shape) < 2 or min(shape[-2:]) < 3 or trial.tally.mismatched < 3:
        return None
    rows, columns = shape[-2:]
    if 2 * min(counts[-2:]) < min(rows, columns) or rows + columns > 1 << 22:
        return None
    if 3 * trial.tally.mismatched > 2 * trial.tally.count and rows == columns:
        return None
    sample = trial.sample
    distance = sample.points[-1] - sample.points[-2]
    wrong = distance[sample.bad]
    if not len(wrong):
        return None
    low, high = int(-largest(-wrong)), int(largest(wrong))
    if low < 0 < high and np.count_nonzero(wrong) < len(wrong):
        return None
    everywhere = np.arange(1 - rows, columns)
    for words, allowed in (
        ("on the diagonal", everywhere == 0),
        ("above the diagonal", everywhere > 0),
        ("below the diagonal", everywhere < 0),
        ("on and above the diagonal", everywhere >= 0),
        ("on and below the diagonal", everywhere <= 0),
    ):
        if not (allowed[low + rows - 1] and allowed[high + rows - 1]):
            continue
        share = np.count_nonzero(allowed[distance[: sample.even] + rows - 1]) / sample.even
        if share ** min(len(wrong), 1000) > (0.05 if share * sample.even == len(wrong) else 1e-4):
            return None
        proved = _none_outside(trial, allowed)
        if proved is False:
            continue
        if len(shape) > 2 or any(trial.names):
            words += f" of {trial.axes[-2].title} and {trial.axes[-1].title}"
        return (words, allowed) if proved else (f"{words}, in a sample", None)
    return None


def _none_outside(trial: Trial, allowed: np.ndarray) -> bool | None:
    if trial.actual.device != "cpu" and trial.size > _SEEN:
        return None
    # Each row of this mask is the one above, moved by a place: it takes no memory.
    outside = np.lib.stride_tricks.sliding_window_view(~allowed, trial.shape[-1])[::-1]
    return trial.none_among(ArrayView(np.broadcast_to(outside, trial.shape), DTYPES["bool"]))


def _long_period(trial: Trial) -> str | None:
    """The tally lumps together the neighbours on a very long axis, which hides a short period."""
    for axis in trial.axes:
        if bin_bits(axis.size) and trial.tally.mismatched < trial.region.size:
            indices = np.unique(trial.sample.points[axis.number][trial.sample.bad])
            period = int(np.gcd.reduce(indices - indices[0])) if len(indices) >= 24 else 1
            if 1 < period <= 1 << bin_bits(axis.size):
                phase = f"at {int(indices[0]) % period} of every {period}"
                return f"every {ordinal(period)} {axis.one} ({phase}), in a sample"
    return None
