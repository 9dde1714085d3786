"""Shapes of mismatches that no single axis shows: diagonals, and periods on very long axes."""

import numpy as np

from tensormatch.core.derived import Combined
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.view import ArrayView, View
from tensormatch.engine.tally import bin_bits
from tensormatch.explain.axes import ordinal
from tensormatch.explain.sample import largest
from tensormatch.explain.trial import Trial

_SEEN = 1 << 22
"""On a device, a larger tensor's diagonal is judged by the sample alone."""


def diagonal(trial: Trial) -> tuple[str, np.ndarray | None] | None:
    """Words for mismatches on one side of the diagonal of the last two axes.

    With them, if that is proved, whether ``column - row + rows - 1`` may hold a mismatch.
    """
    shape, counts = trial.shape, trial.region.shape
    if len(shape) < 2 or min(shape[-2:]) < 3 or trial.tally.mismatched < 3:
        return None
    rows, columns = shape[-2:]
    if 2 * min(counts[-2:]) < min(rows, columns) or rows + columns > 1 << 22:
        return None
    if trial.tally.mismatched == trial.region.size:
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
        proved = sample.complete or _none_outside(trial, allowed)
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
    mask: View = ArrayView(np.broadcast_to(outside, trial.shape), DTYPES["bool"])
    if trial.pair.mask is not None:
        mask = Combined(mask, trial.pair.mask, np.logical_and)
    return trial.passes([(trial.pair._replace(mask=mask), trial.each)])


def long_period(trial: Trial) -> str | None:
    """The tally lumps together the neighbours on a very long axis, which hides a short period."""
    for axis in trial.axes:
        if bin_bits(axis.size) and trial.tally.mismatched < trial.region.size:
            indices = np.unique(trial.sample.points[axis.number][trial.sample.bad])
            period = int(np.gcd.reduce(indices - indices[0])) if len(indices) >= 24 else 1
            if 1 < period <= 1 << bin_bits(axis.size):
                start = int(indices[0]) % period
                return f"every {ordinal(period)} {axis.one} (at {start} of every {period}), in a sample"
    return None
