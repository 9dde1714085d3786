"""Tells why a pass means little, if it does. Only a suspicious pass costs another scan."""

import numpy as np

from tensormatch.backends.numbers import Listed
from tensormatch.backends.sparse import SparseView
from tensormatch.check.criteria.tolerances import Tolerance
from tensormatch.check.criteria.zeros import zeros_like
from tensormatch.check.outcome import Outcome
from tensormatch.core.view import View
from tensormatch.core.words import share
from tensormatch.engine import scan
from tensormatch.engine.pair import Pair
from tensormatch.engine.sparse import count_true

OWN_MEMORY = "the tensor was compared with its own memory; clone the reference first"
NO_VALUES = "the tensors are empty, so no values were compared"


def reason(pair: Pair, tolerance: Tolerance, outcome: Outcome, baseline: View | None) -> str | None:
    """A sentence for a pair that passed but could hardly have failed, or ``None``."""
    actual, expected, criterion = pair.actual, pair.expected, outcome.criterion
    assert criterion is not None
    if 0 in expected.shape:
        return None if isinstance(actual, Listed) and isinstance(expected, Listed) else NO_VALUES
    if outcome.nans and (pair.mask or 2 * outcome.nans > expected.size):
        found = outcome.statistics or scan.measure(pair, criterion)
        if found.nan_matched == found.count:
            return "every value is NaN"
        if 2 * found.nan_matched > found.count:
            return f"{share(found.nan_matched, found.count)} of the values are NaN"
    if baseline and outcome.overflows:
        count = count_true(pair.mask) if pair.mask else expected.size
        if 2 * outcome.overflows > count:
            lost = f"{share(outcome.overflows, count)} of the values overflow {actual.type_name}"
            return f"{lost} and were not judged; use smaller inputs"
    if _same_memory(actual, expected):
        return OWN_MEMORY
    if baseline and _same_memory(actual, baseline):
        return "the baseline is the tensor's own memory, so it has the same errors; clone it first"
    if not outcome.peak or not tolerance.may_pass_zeros(outcome.peak):
        return None
    if not scan.passes(pair._replace(actual=zeros_like(expected)), criterion):
        return None
    return f"zeros would have passed too: the largest expected value is only {outcome.peak:.3g}"


def _same_memory(actual: View, expected: View) -> bool:
    """Whether each value of one side lies at the very address of its partner."""
    if actual.sharded and expected.sharded:
        actual, expected = vars(actual)["local"], vars(expected)["local"]
    if isinstance(actual, SparseView) and isinstance(expected, SparseView):
        actual, expected = actual.origin or actual, expected.origin or expected
    one, other = actual.data, expected.data
    if one is None or other is None or type(one) is not type(other):
        return False
    if actual.dtype is not expected.dtype:
        return False
    if not isinstance(one, np.ndarray):
        return bool(one.is_set_to(other))
    if not np.may_share_memory(one, other) or isinstance(actual, Listed):
        return False
    steps = zip(one.shape, one.strides, other.strides, strict=True)
    return one.ctypes.data == other.ctypes.data and all(n == 1 or a == e for n, a, e in steps)
