"""Explains all the failures of a comparison, within a bound on the work."""

from collections.abc import Collection, Sequence

import numpy as np

from tensormatch.explain import Failure
from tensormatch.explain.evidence import Finder
from tensormatch.explain.tensor import explain, explain_shapes

_IN_FULL = 24
"""This many failures get every cause tried, and a picture."""
_WORK = 1 << 32
"""The values of all further tensors on which the causes found so far are tried."""
_SETUP = 1 << 21
"""What starting on a tensor costs, counted in values."""


@np.errstate(all="ignore")
def explain_all(failures: Sequence[Failure]) -> None:
    """Fill in the findings of the failures' entries. They come worst first."""
    known: set[Finder] = set()
    work = _WORK
    for place, failure in enumerate(failures):
        cost = failure.expected.size + _SETUP
        if place < _IN_FULL:
            finder = _fill(failure, None)
            known |= {finder} if finder else set()
        elif cost <= work:
            work -= cost
            _fill(failure, known)
        else:
            _fill(failure, ())


def _fill(failure: Failure, known: Collection[Finder] | None) -> Finder | None:
    entry, actual, expected, criterion, pair, tally, verdict = failure
    if pair is None or tally is None:
        found = explain_shapes(actual, expected, criterion, known)
    else:
        found = explain(pair, criterion, tally, entry.names, verdict, known)
    entry.where, entry.where_text = found.where or [], found.where_text
    entry.causes, entry.explained = found.causes or [], found.causes is not None
    entry.picture = found.picture
    if found.note:
        entry.notes.append(found.note)
    return found.finder
