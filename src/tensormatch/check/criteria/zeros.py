"""Notices a cast or a quantization that is correct value by value, but leaves hardly anything."""

import numpy as np

from tensormatch.check.criteria.tolerances import negligible
from tensormatch.check.outcome import Outcome, scanned
from tensormatch.core.boxes import Box, Shape
from tensormatch.core.sampling import spread
from tensormatch.core.view import ArrayView, View
from tensormatch.core.words import share
from tensormatch.engine import scan
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair

_LOST_IN_A_CAST, _LOST_IN_CODES = 0.85, 0.95
"""The share of the values that may become zero, of those that are not negligible. Ternary codes
rightly take about nine in ten normal values to zero."""
_PROBES, _PROBE = 4, 256
"""A few short runs of values tell, but for rare chance, that a tensor is not nearly all zeros."""


def zeros_like(view: View) -> View:
    if view.sparse:
        return view.replace(stored=np.zeros_like(vars(view)["stored"]))
    zero = np.zeros((1,) * len(view.shape), view.dtype.carrier)
    return ArrayView(zero, view.dtype).broadcast(view.shape)


def failure(pair: Pair, outcome: Outcome, scanner: scan.Scanner | None) -> Outcome | None:
    """The outcome for a pair that passed as a cast, if one side has lost nearly all its values."""
    assert outcome.criterion is not None
    for coarse, fine in ((pair.actual, pair.expected), (pair.expected, pair.actual)):
        if not _may_lose_values(coarse, fine, outcome.rms, pair.mask):
            continue
        rms = scanned(Pair(zeros_like(fine), fine, pair.mask), Criterion(), True, scanner).rms
        least = negligible(rms)
        held = _count_above(fine, least, pair.mask, scanner)
        lost = held - _count_above(coarse, 0.0, pair.mask, scanner)
        if lost > held * (_LOST_IN_CODES if coarse.quantization else _LOST_IN_A_CAST):
            # Under these limits, the values that became zero are the mismatches.
            pair = pair._replace(extra_atol=None)
            limits = Criterion(0.75, least, outcome.criterion.equal_nan)
            words = f"{share(lost, held)} of the values are too small for {coarse.type_name}"
            failed = scanned(pair, limits, True, scanner)
            return failed._replace(passed=False, pair=pair, difference=f"{words} and became zero")
    return None


@np.errstate(over="ignore")
def lost_in_rounding(numbers: View, rounded: View) -> bool:
    """Whether Python's numbers lose as much in the other side's type as no cast may."""
    if numbers.dtype.grid is None or not (is_zero := rounded.values() == 0).any():
        return False
    sizes = abs(numbers.values())
    finite = np.isfinite(sizes)
    rms = np.sqrt(np.mean(sizes[finite] ** 2))
    held = finite & (sizes > negligible(rms))
    return bool((held & is_zero).sum() > held.sum() * _LOST_IN_A_CAST)


def _may_lose_values(coarse: View, fine: View, rms: float, mask: View | None) -> bool:
    if not coarse.size or coarse.dtype.name == "float8_e8m0fnu":
        return False
    if not coarse.quantization:
        grid, other = coarse.dtype.grid, fine.dtype.grid
        if not (grid and other) or grid.step <= max(other.step, 2 * negligible(rms)):
            return False
    if mask or coarse.sharded or coarse.sequential:
        return True
    runs = (coarse.values(_run_at(coarse.shape, number)) for number in range(_PROBES))
    return any(np.count_nonzero(run) <= run.size / 2 for run in runs)


def _run_at(shape: Shape, number: int) -> Box:
    """One of a few evenly spread boxes of about `_PROBE` neighboring values."""
    box, room = [], _PROBE
    for size, points in zip(shape[::-1], spread(shape, _PROBES)[::-1], strict=True):
        length = min(size, max(room, 1))
        start = int(points[number]) // length * length
        box.append(slice(start, min(start + length, size)))
        room //= length
    return tuple(box[::-1])


def _count_above(view: View, size: float, mask: View | None, scanner: scan.Scanner | None) -> int:
    pair = Pair(view, zeros_like(view), mask)
    found = scan.measure(pair, Criterion(atol=size), scanner or scan.measure_here)
    return found.mismatched - found.nonfinite_mismatched
