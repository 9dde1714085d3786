"""What an index leaves when it overflows: mismatches from a power-of-two offset on."""

from collections.abc import Iterator

import numpy as np

from tensormatch.core.view import View
from tensormatch.engine.cpu.reductions import all_true
from tensormatch.engine.pair import Pair
from tensormatch.explain.claims import Claim, guess
from tensormatch.explain.evidence import Evidence
from tensormatch.explain.sample import abs_error, values_at_offsets
from tensormatch.explain.where.offsets import index_type, spelled
from tensormatch.report.findings import Cause

_PROBES = np.arange(8)


def wrapped(evidence: Evidence) -> Iterator[Claim]:
    """Offsets wrap around to zero, so that loads or stores go to the start of the tensor."""
    if evidence.quantized or not evidence.has_large_errors:
        return
    if evidence.pattern and evidence.pattern.offset:
        yield _loads_wrap(evidence, evidence.pattern.offset)
        return
    # Stores that wrap spoil the start, and never reach the end.
    outermost = evidence.region.outermost
    if outermost.start or outermost.stop < outermost.size:
        return
    itemsize = evidence.actual.dtype.carrier.itemsize
    for period in sorted({1 << 8, (1 << 16) // itemsize, 1 << 16, (1 << 32) // itemsize, 1 << 32}):
        if period + len(_PROBES) <= evidence.size and _last_lap_is_at_the_start(evidence, period):
            yield _stores_wrap(evidence, period)


def from_an_offset(evidence: Evidence) -> Iterator[Cause]:
    """A hint for mismatches that start where an index would overflow, whatever they hold."""
    if evidence.pattern and (offset := evidence.pattern.offset):
        question = f"does {index_type(offset, evidence.actual.dtype)} overflow?"
        text = f"the mismatches start at offset {spelled(offset)}: {question}"
        yield guess("index_overflow", text, offset=offset)


def _flat(evidence: Evidence) -> Pair:
    return evidence.pair.rearranged(lambda view: view.reshape((evidence.size,)))


def _span(view: View, start: int, stop: int) -> View:
    return view.crop((slice(start, stop),))


def _between(flat: Pair, start: int, stop: int) -> Pair:
    return flat.rearranged(lambda view: _span(view, start, stop))


def _cause(evidence: Evidence, period: int, what: str) -> Cause:
    index = index_type(period, evidence.actual.dtype)
    text = f"from offset {spelled(period)} on, {what}, as when {index} wraps around"
    return guess("index_overflow", text, offset=period, wrapped=True)


def _loads_wrap(evidence: Evidence, period: int) -> Claim:
    """Actual repeats the first ``period`` expected values."""
    flat, laps = _flat(evidence), evidence.size // period
    first_lap = _span(flat.expected, 0, period)
    whole_laps = flat.rearranged(lambda view: _span(view, 0, laps * period).reshape((laps, period)))
    repeated = first_lap.reshape((1, period)).broadcast((laps, period))
    checks = [whole_laps._replace(expected=repeated)]
    if rest := evidence.size % period:
        last_lap = _between(flat, laps * period, evidence.size)
        checks.append(last_lap._replace(expected=_span(first_lap, 0, rest)))
    return Claim(
        evidence,
        _cause(evidence, period, "actual repeats the values at the start"),
        checks,
        expected=values_at_offsets(evidence.expected, evidence.sample.offsets % period),
        conclusion="",
    )


def _last_lap_is_at_the_start(evidence: Evidence, period: int) -> bool:
    """Whether actual's first few values are the last ones that would be stored there."""
    sources = _PROBES + (evidence.size - 1 - _PROBES) // period * period
    found = values_at_offsets(evidence.actual, _PROBES)
    wanted = values_at_offsets(evidence.expected, sources)
    return bool(wanted.any()) and all_true(abs_error(found, wanted) <= abs(wanted).max() / 16)


def _stores_wrap(evidence: Evidence, period: int) -> Claim:
    """The last ``period`` expected values overwrote the start of actual."""
    flat, size, offsets = _flat(evidence), evidence.size, evidence.sample.offsets
    last_lap, checks = size - size % period, []
    for start, stop in ((size - period, last_lap), (last_lap, size)):
        if start < stop:
            part, landed = _between(flat, start, stop), start % period
            checks.append(part._replace(actual=_span(flat.actual, landed, landed + stop - start)))
    return Claim(
        evidence,
        _cause(evidence, period, "values were stored over those at the start"),
        checks,
        actual=values_at_offsets(evidence.actual, offsets % period),
        covers=offsets >= size - period,
        conclusion="",
    )
