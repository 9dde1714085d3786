"""Turns the evaluation of one pair into a report's `Entry`: its numbers and its sentences."""

import json
import math
import reprlib
import textwrap
from typing import Any, Literal, TypeGuard

from tensormatch.backends.containers import Leaf, Other
from tensormatch.backends.numbers import Numbers
from tensormatch.check import attributes
from tensormatch.check.comparison import Result
from tensormatch.check.criteria import tolerances
from tensormatch.check.evaluation import ObjectComparison, TensorComparison
from tensormatch.core.view import View
from tensormatch.core.words import counted
from tensormatch.engine import scan
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.statistics import ErrorLocation, Statistics
from tensormatch.explain import Failure
from tensormatch.pairing.conventions.setting import Setting
from tensormatch.report.details import margin_in_words
from tensormatch.report.entry import SETTING, Entry, Side, Value
from tensormatch.report.words import described, labeled, number

_SHOWN = 12
"""A failing tensor of up to this many values shows them all."""
_BEFORE_A_SETTING = ("config.", "tokenizer.", "@", ".json.", ".yaml.", ".yml.")


def side_of(leaf: Leaf) -> Side:
    """The type, shape and names of a leaf, as a report keeps them."""
    if isinstance(leaf, View):
        return Side(leaf.type_name, leaf.shape, leaf.names)
    if _is_setting(leaf):
        return Side(SETTING, None)
    return Side(type(leaf.value).__name__ if isinstance(leaf, Other) else "tensor", None)


def _is_setting(leaf: Leaf) -> TypeGuard[Other]:
    return isinstance(leaf, Other) and isinstance(leaf.value, Setting)


def entry_of(result: Result) -> tuple[Entry, Failure | None]:
    """The entry for a result with statistics, and the failure to explain if there is one."""
    comparison = result.comparison
    entry = Entry(
        result.path, actual=side_of(comparison.actual), expected=side_of(comparison.expected)
    )
    if isinstance(comparison, ObjectComparison):
        _add_objects(entry, comparison, result.outcome.passed)
        return entry, None

    for problem, difference in comparison.differences.items():
        entry.fail(problem, difference)
    if comparison.differences and _matches_once_aligned(comparison):
        entry.notes.append("the tensors match once their axes are paired by name: align=True")
    if comparison.pair is not None:
        failure = _add_values(entry, comparison, result)
        assert entry.ok == result.outcome.passed, "an entry must give the evaluation's verdict"
        return entry, failure
    if "shape" not in comparison.differences:
        return entry, None
    criterion = _criterion_without_a_scan(comparison)
    return entry, Failure(entry, comparison.actual, comparison.expected, criterion, None, None)


def _add_objects(entry: Entry, comparison: ObjectComparison, equal: bool) -> None:
    actual, expected = comparison
    entry.count = 1
    if equal:
        entry.agreement = "identical"
        return
    entry.mismatched = 1
    if _is_setting(actual) and _is_setting(expected):
        sides = (_stated(leaf.value, entry.path) for leaf in (actual, expected))
        entry.fail("values", ", expected ".join(sides))
        return
    entry.fail("values", f"{_brief(actual)}, expected {_brief(expected)}")
    if isinstance(actual, Other) and entry.actual == entry.expected:
        kind: Any = type(actual.value)
        if kind.__eq__ is object.__eq__:
            is_model = hasattr(kind, "state_dict")
            remedy = "pass its state_dict(), or use compare_models" if is_model else "exclude it"
            entry.notes.append(f"a {kind.__name__} equals only itself; {remedy}")


def _stated(setting: Setting, path: str) -> str:
    """A setting's value, with the file's own key for it if the path has another."""
    value = textwrap.shorten(json.dumps(setting.value), 200, placeholder=" ...")
    is_in_path = path.removesuffix(setting.spelling).endswith(_BEFORE_A_SETTING)
    return value if is_in_path else f"{value} (from {setting.spelling})"


def _brief(leaf: Leaf) -> str:
    if isinstance(leaf, Numbers):
        return reprlib.repr(leaf.listed)
    if isinstance(leaf, Other) and isinstance(leaf.value, int):  # Too long for `repr`.
        return f"an int of {leaf.value.bit_length():,} bits"
    return reprlib.repr(leaf.value) if isinstance(leaf, Other) else described(side_of(leaf))


def _matches_once_aligned(comparison: TensorComparison) -> bool:
    """Whether ``align=True``, which the user did not give, would make the pair pass."""
    actual, expected, options = comparison.actual, comparison.expected, comparison.options
    if options.align or actual.sharded or options.mask is not None or options.baseline is not None:
        return False
    if attributes.aligned(actual, expected.names) is actual:
        return False
    aligned = TensorComparison(actual, expected, options._replace(align=True))
    return aligned.evaluate(statistics=False).passed


def _criterion_without_a_scan(comparison: TensorComparison) -> Criterion:
    """The criterion under which to try reshapes and transposes of a tensor of the wrong shape.

    No scan has measured a baseline or found the RMS that caps ``atol``, so this makes up for it.
    """
    tolerance, expected = comparison.tolerance, comparison.expected
    if comparison.options.baseline is not None:
        options = comparison.options._replace(baseline=None)
        return tolerances.resolve(*comparison.types, options).criterion
    if tolerance.floor is None or comparison.actual.size != expected.size:
        return tolerance.criterion
    rms = scan.measure(Pair(expected, expected), Criterion()).rms
    return tolerance.capped(rms) or tolerance.criterion


def _add_values(entry: Entry, comparison: TensorComparison, result: Result) -> Failure | None:
    """Write down what the scan found. Returns the failure to explain, if the values differ."""
    outcome = result.outcome
    pair, entry.margin = outcome.pair or comparison.pair, outcome.margin
    criterion, statistics = outcome.criterion, outcome.statistics
    assert pair is not None and criterion is not None and statistics is not None
    entry.rtol, entry.quantized = criterion.rtol, comparison.quantized
    entry.atol = None if criterion.atol == tolerances.ANY_FINITE else criterion.atol
    accepted = entry.margin.passed if entry.margin else criterion.accepts(statistics)
    if outcome.difference:
        accepted = False
        entry.fail("values", outcome.difference)
    if statistics.mismatched or not accepted:
        entry.criterion = _criterion_in_words(comparison, criterion)

    failure = None
    if not accepted:
        _add_reasons(entry, comparison, criterion, statistics)
        per_value = criterion.per_value()
        if criterion.exceeds_rel_l2(statistics) and not statistics.worst:
            # To say where, count the values whose error is over the mean that the limit allows.
            per_value = _mean_error_allowed(criterion, statistics)
            statistics = scan.measure(pair, per_value, result.scanner or scan.measure_here)
            allowed = number(per_value.atol)
            entry.criterion = f"off by more than the {allowed} that it allows on average"
        _add_examples(entry, pair, statistics)
        failure = Failure(entry, pair.actual, pair.expected, per_value, pair, statistics, criterion)

    _add_statistics(entry, comparison, statistics)
    for name, found in outcome.failed_extra_checks:
        first = min(location.at for location in (found.worst, found.nonfinite) if location)
        places = counted(found.mismatched, "place")
        entry.fail("values", f"the {name} differ at {places}, such as {labeled(first, ())}")
    if "values" not in entry.problems:
        entry.agreement, entry.weak = _agreement(comparison, statistics), outcome.weak
    return failure


def _mean_error_allowed(criterion: Criterion, statistics: Statistics) -> Criterion:
    assert criterion.max_rel_l2 is not None
    atol = criterion.max_rel_l2 * statistics.expected_norm / math.sqrt(statistics.count)
    return Criterion(atol=atol, equal_nan=criterion.equal_nan)


def _add_reasons(
    entry: Entry, comparison: TensorComparison, criterion: Criterion, statistics: Statistics
) -> None:
    """Say which limits the values missed."""
    entry.fail("values")
    if entry.margin is not None:
        entry.differences["values"] = margin_in_words(entry)
        noise, yardsticks = entry.margin.noise, comparison.yardsticks
        if noise and statistics.max_abs and yardsticks and yardsticks.rounding.trusted:
            times = number(statistics.rel_l2 / noise)
            entry.notes.append(f"over the whole tensor, the L2 error is {times}x the baseline's")
    if "values" in entry.differences:
        return
    if criterion.exceeds_rel_l2(statistics) and not (comparison.wants_copy and statistics.worst):
        error, limit = number(statistics.rel_l2), number(criterion.max_rel_l2)
        entry.differences["values"] = f"relative L2 error {error}, over the limit of {limit}"
    if scale := criterion.wrong_scale(statistics):
        entry.differences["values"] = f"wrong scale: {scale}"
    if criterion.atol < comparison.tolerance.criterion.atol:
        entry.notes.append("the expected values are tiny, so atol was capped at 1% of their RMS")


def _add_examples(entry: Entry, pair: Pair, statistics: Statistics) -> None:
    entry.worst, entry.first_nonfinite = _value(statistics.worst), _value(statistics.nonfinite)
    if 1 < pair.actual.size <= _SHOWN and not (pair.actual.sharded or pair.expected.sharded):
        entry.values = pair.actual.values().tolist(), pair.expected.values().tolist()


def _value(location: ErrorLocation | None) -> Value | None:
    return None if location is None else Value(location.at, location.actual, location.expected)


def _add_statistics(entry: Entry, comparison: TensorComparison, found: Statistics) -> None:
    entry.count, entry.mismatched = found.count, found.mismatched
    entry.nan_matched, entry.nonfinite_mismatched = found.nan_matched, found.nonfinite_mismatched
    if found.largest is None or not comparison.numeric:
        return
    if found.nonfinite_mismatched + found.nan_matched == found.count and not found.max_abs:
        return  # No value is finite.
    entry.max_abs, entry.max_rel, entry.cosine = found.max_abs, found.max_rel, found.cosine
    if found.max_abs:
        entry.max_abs_index = found.largest.at
    if (rel_l2 := found.rel_l2) < math.inf:
        entry.rel_l2 = rel_l2
    if 0 < rel_l2 < math.inf:
        entry.snr_db = 0.0 - 20 * math.log10(rel_l2)  # Never -0.0.
        if grids := [dtype.grid for dtype in comparison.types if dtype.grid]:
            entry.roundings = rel_l2 / min(grids).rounding


def _agreement(
    comparison: TensorComparison, found: Statistics
) -> Literal["identical", "cast", "close"]:
    actual, expected = comparison.types
    untyped = isinstance(comparison.actual, Numbers) or isinstance(comparison.expected, Numbers)
    if not found.mismatched and not found.max_abs:
        return "identical" if untyped or actual == expected else "cast"
    rounded = actual.grid and expected.grid and actual.grid != expected.grid and not untyped
    is_cast = comparison.wants_copy or not (found.mismatched or found.uncast)
    return "cast" if rounded and is_cast else "close"


def _criterion_in_words(comparison: TensorComparison, criterion: Criterion) -> str:
    """What a mismatch is, in words that can follow "3 of 8 values"."""
    if criterion.bitwise:
        return "with other bits"
    if comparison.wants_copy:
        actual, expected = comparison.types
        return "not a correct cast" if actual != expected and actual.grid else "changed"
    limits = []
    if comparison.quantized:
        limits.append("what quantizing explains")
    elif comparison.yardsticks is not None:
        limits.append("rounding noise")
    elif criterion.atol != tolerances.ANY_FINITE:
        limits.append(f"rtol={criterion.rtol:g}, atol={criterion.atol:g}")
    if criterion.max_ulp is not None:
        limits.append(f"max_ulp={criterion.max_ulp}")
    words = f"beyond {', '.join(limits)}" if limits else "where NaN or infinity differ"
    if criterion.outliers:
        share, bound = criterion.outliers, criterion.outlier_atol
        words += f", where {share:.3g} of them may miss by up to {bound:g}"
    return words
