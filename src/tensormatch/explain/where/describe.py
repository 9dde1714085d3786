"""Where the mismatches lie: for each axis the ranges or the period that hold them."""

import math
from typing import NamedTuple

import numpy as np

from tensormatch.engine.statistics import Statistics, bin_bits
from tensormatch.explain.where.axes import Axis, Range, ordinal, ranges_of, spelled
from tensormatch.explain.where.region import Extent, Region
from tensormatch.report.findings import Where
from tensormatch.report.words import labeled

_LISTED = 8
_KEPT = 32
"""The most ranges in a `Where`."""
_CHANCE = 1e-4
"""A pattern is reported if scattered mismatches would form it with less than this probability."""


class Pattern(NamedTuple):
    """A shape of the mismatches that no single axis shows, such as a diagonal."""

    words: str
    leading: int = 0
    """How many leading axes the words do not cover."""
    diagonals: np.ndarray | None = None
    """Whether each diagonal, numbered ``column - row + rows - 1``, may hold a mismatch."""
    triangular: bool = False


def tile_of(index: int) -> int:
    """The largest power of two that divides ``index``, if that could be a tile's size; else 0."""
    tile = index & -index
    return tile if tile >= 8 else 0


def locate(
    axes: list[Axis], region: Region, statistics: Statistics, pattern: Pattern | None = None
) -> tuple[list[Where], str]:
    """The axes that confine the mismatches, and the words for them."""
    location = statistics.worst or statistics.nonfinite
    if statistics.mismatched == 1 and location and len(axes) > 1:
        place = labeled(location.at, tuple([axis.name for axis in axes]))
        at = [(axis, i) for axis, i in zip(axes, location.at, strict=True) if axis.size > 1]
        found = [Where(axis.number, axis.name, [(i, i + 1)]) for axis, i in at]
        return found, f"only at {place}; all other values match"
    filled = 2 * statistics.mismatched >= region.size
    found, phrases, free = [], [], []
    for axis, extent in zip(axes, region.extents, strict=True):
        told = (
            _along(axis, extent, statistics.mismatched, filled)
            if extent.count < axis.size
            else None
        )
        if told is not None:
            coarse = bin_bits(axis.size) and statistics.mismatched < region.size
            ranges, exact, period, phrase = told
            found.append(Where(axis.number, axis.name, ranges, exact and not coarse, *period))
            phrases.append(phrase)
        elif axis.size > 1:
            free.append(axis)
    if pattern:
        before = phrases[: sum(where.axis < pattern.leading for where in found)]
        return found, ", ".join([*before, pattern.words])
    if not found:
        if statistics.mismatched == statistics.count:
            return [], "everywhere"
        return (
            [],
            "almost everywhere" if statistics.mismatched >= 0.9 * statistics.count else "scattered",
        )
    phrases[1:] = [phrase.removeprefix("only ") for phrase in phrases[1:]]
    covered = math.prod(_covered(where, region) for where in found)
    if 4 * statistics.mismatched < covered * math.prod(axis.size for axis in free):
        phrases[0] = f"scattered within {phrases[0].removeprefix('only ')}"
    elif free and all(region.shape[axis.number] == axis.size for axis in free):
        named = len(axes) <= 2 or all(axis.name for axis in free)
        every = f"every {' and '.join(axis.one for axis in free)}"
        phrases.append(every if named else "all along the other axes")
    lists = any(len(where.ranges) > 1 and not where.period for where in found)
    return found, f"{('; ' if lists else ', ').join(phrases)}; all other values match"


def _covered(where: Where, region: Region) -> int:
    if where.exact or where.period or len(where.ranges) > _LISTED:
        return region.shape[where.axis]
    return sum(stop - start for start, stop in where.ranges)


_Period = tuple[int, list[Range]] | tuple[None, None]


def _along(
    axis: Axis, extent: Extent, mismatched: int, filled: bool
) -> tuple[list[Range], bool, _Period, str] | None:
    """The ranges, whether they are exact, the period and the words, if the axis matters."""
    count = len(extent.starts)
    if count >= 3 and not bin_bits(axis.size) and (period := _period(extent)):
        ranges = _merged(extent, _KEPT)
        return ranges, count <= _KEPT, period, _periodic(axis, extent, *period)
    if count <= _LISTED and (filled or mismatched <= 4):
        return extent.ranges, True, (None, None), _listed(axis, extent.ranges)
    # Few mismatches leave gaps by chance. Only the wider ones say anything.
    widest = axis.size * (1 - (_CHANCE / (count + 1)) ** (1 / mismatched))
    gaps = extent.starts[1:] - extent.stops[:-1]
    wide = int(np.count_nonzero(gaps > widest))
    start = extent.start if extent.start > widest else 0
    stop = extent.stop if axis.size - extent.stop > widest else axis.size
    if not wide and stop - start == axis.size:
        return None
    ranges = _merged(extent, min(wide + 1, _KEPT))
    ranges[0] = start, ranges[0][1]
    ranges[-1] = ranges[-1][0], stop
    exact = sum(b - a for a, b in ranges) == extent.count
    if wide < _LISTED:
        return ranges, exact, (None, None), _listed(axis, ranges)
    first = list(zip(extent.starts[:5].tolist(), extent.stops[:5].tolist(), strict=True))
    about = "at most " if bin_bits(axis.size) else ""
    phrase = f"{about}{extent.count:,} of the {axis.size:,} {axis.many} ({spelled(first, 4)})"
    return ranges, exact, (None, None), phrase


def _merged(extent: Extent, most: int) -> list[Range]:
    """The extent as at most ``most`` ranges, made by closing the narrowest gaps."""
    if len(extent.starts) <= most:
        return extent.ranges
    gaps = extent.starts[1:] - extent.stops[:-1]
    kept = np.sort(np.argsort(-gaps, kind="stable")[: most - 1])
    starts, stops = extent.starts[kept + 1].tolist(), extent.stops[kept].tolist()
    return list(zip([extent.start, *starts], [*stops, extent.stop], strict=True))


def _listed(axis: Axis, ranges: list[Range]) -> str:
    if len(ranges) == 2 and ranges[0][0] == 0 and ranges[1][1] == axis.size > 4:
        clean = ranges[0][1], ranges[1][0]
        if 4 * (clean[1] - clean[0]) <= axis.size:
            return f"all but {axis.at([clean])}"
    if len(ranges) > 1:
        return axis.at(ranges)
    ((start, stop),) = ranges
    if stop - start == 1:
        return f"only {axis.at(ranges)}" + (" (the last)" if stop == axis.size > 2 else "")
    if start == 1 and stop == axis.size - 1 > 3:
        return f"all but the first and last {axis.one}"
    if stop - start == axis.size - 1:
        return f"all but the {'first' if start else 'last'} {axis.one}"
    tile = tile_of(start)
    if not tile:
        return axis.at(ranges)
    boundary = (
        "a power of two" if tile == start else f"{start // tile} x {tile}, a power-of-two boundary"
    )
    return f"{axis.at(ranges)} ({start} is {boundary})"


def _period(extent: Extent) -> tuple[int, list[Range]] | None:
    """A period after which the same few phases hold the mismatches again."""
    starts, span = extent.starts[:6].tolist(), extent.stop - extent.start
    indices = extent.indices()
    common = int(np.gcd.reduce(indices[:64] - indices[0]))
    for period in sorted({common, *(start - starts[1] for start in starts[2:])}):
        if period < 2 or span <= 2 * period - (len(starts) > 3):
            continue
        counts = np.bincount(indices % period, minlength=period)
        phases = counts.nonzero()[0]
        ranges = ranges_of(phases, 4)
        if len(phases) == period or len(ranges) > 3:
            continue
        expected = int(
            ((extent.stop - 1 - phases) // period - (extent.start - 1 - phases) // period).sum()
        )
        # Some values match by chance, so a phase may have holes if it has enough indices.
        chance = (len(phases) / period) ** (extent.count - len(phases))
        regular = expected == extent.count and (span + period > extent.size or len(starts) > 3)
        if (regular and counts[phases].min() >= 2) or (
            chance < _CHANCE**2 and counts[phases].min() >= 4
        ):
            return period, ranges
    return None


def _periodic(axis: Axis, extent: Extent, period: int, phases: list[Range]) -> str:
    whole = extent.start < period and extent.stop + period > axis.size
    if len(phases) == 1 and phases[0][1] - phases[0][0] == 1:
        bounds = f"from {extent.start}" if whole else f"from {extent.start} to {extent.stop - 1}"
        return f"every {ordinal(period)} {axis.one} {bounds}"
    bounds = "" if whole else f" within {extent.start}:{extent.stop}"
    return f"{axis.at(phases)} of every {period}{bounds}"
