"""One entry in words: a headline, and labeled lines of detail."""

import math
import re
from collections.abc import Iterator

from tensormatch.core.words import counted, share
from tensormatch.report.entry import Entry, Value
from tensormatch.report.words import described, distinct, labeled, number, times


def subject(entry: Entry) -> str:
    """The tensor's type and shape, or both sides' if they differ."""
    side = entry.expected or entry.actual
    if side is None:
        return ""
    actual = entry.actual
    if actual and (actual.dtype, actual.shape) != (side.dtype, side.shape):
        return f"{described(actual)} against {described(side)}"
    return described(side, entry.names or None)


def headline(entry: Entry) -> str:
    """What is wrong, in one line."""
    if entry.status in ("missing", "unexpected"):
        return f"only in {'expected' if entry.status == 'missing' else 'actual'}"
    parts = list(entry.differences.values())
    if entry.mismatched and entry.criterion:
        values = f"{entry.mismatched:,} of {counted(entry.count, 'value')}"
        parts.append(f"{values} ({share(entry.mismatched, entry.count)}) {entry.criterion}")
    elif entry.agreement and entry.count:
        parts.append(f"the values are {closeness(entry)}")
    return "; ".join(parts)


def closeness(entry: Entry) -> str:
    """How an entry's values agree, in words that can follow "they are"."""
    if entry.agreement == "close" and entry.quantized:
        return "within quantization error"
    return "an exact cast" if entry.agreement == "cast" else entry.agreement or ""


def margin_in_words(entry: Entry) -> str:
    """How the error compares with the limit that a baseline sets, and where."""
    margin = entry.margin
    assert margin is not None
    if margin.test == "nonfinite":
        return "NaN or infinities differ"
    subjects = {"value": "the largest error", "bias": "the bias (the mean signed error)"}
    measured = subjects.get(margin.test, "the L2 error")
    if margin.axis is not None:
        name = entry.names[margin.axis] if entry.names else None
        span = f"{margin.start}:{margin.stop}"
        measured += f" of {name} {span}" if name else f" at {span} of axis {margin.axis}"
    if margin.ratio == math.inf:
        return f"{measured} is beyond what rounding explains"
    return f"{measured} is {times(margin.ratio)} what rounding explains"


def gist(entry: Entry) -> str:
    """The most useful fact about a failure, in one line: its cause, if one was verified."""
    cause = entry.verified_cause
    if cause is not None:
        # The text of an unwritten region says "there", so the place has to come first.
        local = cause.kind == "unwritten"
        place = [re.split(r"; | \(", entry.where_text)[0]] if local and entry.where_text else []
        # The limit that a quantized tensor missed, such as on its scale, only repeats its cause.
        repeated = "values" if entry.quantized else None
        facts = [text for problem, text in entry.differences.items() if problem != repeated]
        return "; ".join([*facts, *place, f"{cause.kind}: {cause.text}"])
    if entry.status != "differs":
        return "; ".join([subject(entry), *entry.notes])
    parts = [headline(entry)]
    if entry.mismatched and entry.max_abs:
        parts.append(f"worst error {number(entry.max_abs)}")
    if "max_rel_l2" in (entry.passes_with or {}) and "relative L2" not in parts[0]:
        parts.append(f"relative L2 {number(entry.rel_l2)}")
    if entry.nonfinite_mismatched:
        parts.append(f"{entry.nonfinite_mismatched:,} NaN or inf")
    return "; ".join(parts)


def details(entry: Entry) -> Iterator[tuple[str, str]]:
    """The lines of detail for an entry, each with its label."""
    if entry.values is not None:
        yield from zip(("actual", "expected"), _shown(entry), strict=True)
    if entry.worst is not None:
        yield "worst", _at(entry, entry.worst)
    if entry.first_nonfinite is not None:
        count = f"{entry.nonfinite_mismatched:,} of the mismatches"
        yield "NaN/inf", f"{count}, first at {_at(entry, entry.first_nonfinite)}"
    if entry.mismatched and entry.max_abs:
        yield "error", ", ".join(_errors(entry))
    if entry.where_text:
        yield "where", entry.where_text
    for cause in entry.causes:
        yield "why" if cause.verified else "hint", f"{cause.kind}: {cause.text}"
    if entry.explained and not entry.causes:
        yield "why", "no known cause fits"
    if entry.passes_with:
        options = ", ".join(f"{name}={value:g}" for name, value in entry.passes_with.items())
        yield "passes", f"with {options}"
    if entry.mismatched and entry.nan_matched:
        yield "note", f"NaN matches NaN at {counted(entry.nan_matched, 'place')}"
    for note in entry.notes:
        yield "note", note


def _at(entry: Entry, value: Value) -> str:
    actual, expected = distinct(value.actual, value.expected)
    place = f"{labeled(value.at, entry.names)}  " if value.at else ""
    return f"{place}actual {actual}  expected {expected}"


def _errors(entry: Entry) -> Iterator[str]:
    yield f"largest {number(entry.max_abs)}"
    if entry.rel_l2 is not None:
        # A quantized tensor is not held to its type's rounding, so that is no yardstick for it.
        roundings = None if entry.quantized else entry.roundings
        rounding = f" ({times(roundings)} rounding)" if roundings else ""
        yield f"relative L2 {number(entry.rel_l2)}{rounding}"
    if entry.cosine is not None and entry.count > 1:
        yield f"cosine {entry.cosine:.6f}"
    if entry.snr_db is not None:
        yield f"SNR {entry.snr_db:.1f} dB"


def _shown(entry: Entry) -> tuple[str, str]:
    """A small tensor's values, one side above the other."""

    def spell(actual: object, expected: object) -> tuple[str, str]:
        if isinstance(actual, list) and isinstance(expected, list):
            columns = [spell(a, e) for a, e in zip(actual, expected, strict=True)]
            upper, lower = (", ".join(column[side] for column in columns) for side in (0, 1))
            return f"[{upper}]", f"[{lower}]"
        upper, lower = distinct(actual, expected)
        return upper.rjust(len(lower)), lower.rjust(len(upper))

    assert entry.values is not None
    return spell(*entry.values)
