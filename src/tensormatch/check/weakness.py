"""Tells when a pass means little: when the check could hardly have failed."""

import sys
import warnings
from typing import TYPE_CHECKING

import numpy as np

from tensormatch.check.tolerances import Tolerance
from tensormatch.core.errors import WeakCheckWarning
from tensormatch.core.view import ArrayView, View
from tensormatch.engine import scan
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair

if TYPE_CHECKING:
    from tensormatch.report.model import Report

Weak = list[tuple[str, str]]
"""The path and the reason of each weak check."""


def weak_in(report: "Report") -> Weak:
    return [(entry.path, entry.weak) for entry in report.entries if entry.weak]


def warn_of(weak: Weak) -> None:
    """One warning for them all, at the line that called this package."""
    from tensormatch.report import text

    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("tensormatch."):
        level, frame = level + 1, frame.f_back
    warnings.warn(text.weakness(weak), WeakCheckWarning, stacklevel=level)


def weakness(pair: Pair, tolerance: Tolerance, peak: float) -> str | None:
    """The reason, for a pair that passed. Only a suspicious ``peak`` costs another scan."""
    criterion = tolerance.criterion
    if not peak:
        return "every value is NaN" if _all_nan(pair, criterion) else None
    if not tolerance.may_be_weak(peak):
        return None
    zeros = pair._replace(actual=_zeros_like(pair.expected))
    if not scan.passes(zeros, tolerance.capped(peak) or criterion):
        return None
    return f"zeros would have passed too: the largest expected value is only {peak:.3g}"


def _zeros_like(view: View) -> View:
    if view.sparse:
        return view.replace(stored=np.zeros_like(vars(view)["stored"]))
    zero = np.zeros((1,) * len(view.shape), view.dtype.carrier)
    return ArrayView(zero, view.dtype).broadcast(view.shape)


def _all_nan(pair: Pair, criterion: Criterion) -> bool:
    expected = pair.expected
    if not expected.size or not expected.dtype.grid:
        return False
    if pair.mask is None and not expected.sharded:
        first = expected.item((0,) * len(pair.shape))
        if first == first:
            return False
    tally = scan.measure(pair, criterion)
    return tally.nan_matched == tally.count
