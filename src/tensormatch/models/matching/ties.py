"""Tells a flipped choice of expert from a fault, where the reference cannot follow the port."""

import math
from collections.abc import Iterable, Mapping
from itertools import accumulate
from operator import mul

import numpy as np

from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.view import ArrayView, View
from tensormatch.models.matching.judging import Judge
from tensormatch.models.matching.lookup import kind_of
from tensormatch.models.matching.precision import rounding_at, typical_size
from tensormatch.models.matching.sites import Site
from tensormatch.models.traces.samples import Sample

_SLACK = 6.0
"""The gap of a near tie, in allowed errors. Each of two scores may be off by three."""


def tie_behind(
    views: Mapping[Site, View], units: Mapping[Site, float], judge: Judge
) -> Site | None:
    """The choice behind the first wrong value, if only tokens with a near tie are wrong there.

    ``units`` has the relative error that was allowed at each site with a counterpart.
    A tie that only reorders a choice leaves later values right, and is not blamed for their faults.
    """
    sites = list(views)
    if not (judge.is_automatic and any(site.failed for site in sites)):
        return None
    gaps: dict[Site, np.ndarray] = {}  # Those of the choices that no right value has followed yet.
    reordered: dict[Site, Site] = {}
    for place, (site, expected) in enumerate(views.items()):
        if (found := _gaps(expected, map(views.__getitem__, reversed(sites[:place])))) is not None:
            gaps[site] = found
        if site not in units or isinstance(expected, Sample):
            continue
        slack = _SLACK * units[site]
        ties = {choice: rows <= slack for choice, rows in gaps.items() if rows.min() <= slack}
        spread = {s: t for s, rows in ties.items() if (t := _spread(rows, site.shape)) is not None}
        if site.passed:
            gaps = {s: rows for s, rows in gaps.items() if _spread(rows, site.shape) is None}
        elif spread and _is_right_beside(np.any([*spread.values()], 0), site, judge, units[site]):
            if expected.dtype.grid:
                return next(iter(spread))
            reordered[site] = next(iter(spread))
        elif site.failed and ties and not spread:  # Each expert takes its tokens together.
            reordered[site] = next(iter(ties))
        elif site.failed:
            for each in (each for each, choice in reordered.items() if choice not in gaps):
                if each.firm:
                    return reordered[each]
                each.match = each.verdict = None
            return None
    return next(iter(reordered.values()), None)


def _is_right_beside(tied: np.ndarray, site: Site, judge: Judge, unit: float) -> bool:
    """Whether a value that failed, or was passed over, is right wherever it is not ``tied``."""
    if not ((match := site.match or site.candidate) and site.view):
        return False
    mask, rounding = judge.mask(site.place.key, site.shape), rounding_at(site.view, unit)
    kept = ~tied & (mask.read() if mask else True)
    pair, rest = (match.facing(site.shape), site.view), ArrayView(kept, DTYPES["bool"])
    return not kept.any() or judge.verdict(site.place, *pair, rest, rounding).passed


def _gaps(choice: View, earlier: Iterable[View]) -> np.ndarray | None:
    """If ``choice`` indexes the best of some earlier scores: how near each row is to a tie."""
    if kind_of(choice) != "int" or len(choice.shape) < 2 or not choice.size:
        return None
    count, indices = choice.shape[-1], choice.read().reshape(-1, choice.shape[-1])
    for view in earlier:
        is_fitting = view.shape[:-1] == choice.shape[:-1] and view.shape[-1] > count
        if not (is_fitting and view.dtype.grid) or isinstance(view, Sample):
            continue
        scores = view.values().reshape(len(indices), -1).astype(np.float64)
        best = np.sort(scores)[:, -count - 1 :]
        chosen = np.take_along_axis(scores, indices.astype(int) % view.shape[-1], 1)
        if np.array_equal(np.sort(chosen), best[:, 1:]):
            return np.diff(best).min(1) / (typical_size(view) or 1)
    return None


def _spread(rows: np.ndarray, shape: Shape) -> np.ndarray | None:
    """One flag for each token, laid over a value that starts with the tokens' axes."""
    if rows.size not in accumulate(shape, mul):
        return None
    return rows.repeat(math.prod(shape) // rows.size).reshape(shape)
