"""Where the mismatches lie: for each axis the ranges or the period that hold them."""

import math
from functools import partial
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
    """Whether the mismatches spread over one side of the diagonal."""
    offset: int | None = None
    """The power of two at which the mismatches start, in row-major order."""
    exhaustive: bool = False
    """Whether to add that all other values match."""


class Place(NamedTuple):
    """Where the mismatches lie."""

    axes: list[Where]
    """The axes that confine them."""
    part: str
    """The words for the part of the tensor that holds them."""
    confined: bool = True
    """False if they are scattered all over."""
    exhaustive: bool = True

    @property
    def words(self) -> str:
        return self.part + ("; all other values match" if self.exhaustive else "")


class _Along(NamedTuple):
    """What one axis says about the mismatches."""

    where: Where
    phrase: str


def tile_of(index: int) -> int:
    """The largest power of two that divides ``index``, if that could be a tile's size; else 0."""
    tile = index & -index
    return tile if tile >= 8 else 0


def locate(
    axes: list[Axis], region: Region, statistics: Statistics, pattern: Pattern | None = None
) -> Place:
    """The axes that confine the mismatches, and the words for them."""
    location, mismatched = statistics.worst or statistics.nonfinite, statistics.mismatched
    if mismatched == 1 and location and len(axes) > 1:
        return _single(axes, location.at)
    told = [_along(axis, region, mismatched) for axis in axes]
    found = [along.where for along in told if along]
    phrases = [along.phrase for along in told if along]
    if pattern:
        before = phrases[: sum(where.axis < pattern.leading for where in found)]
        return Place(found, ", ".join([*before, pattern.words]), exhaustive=pattern.exhaustive)
    if not found:
        return Place([], _all_over(statistics), confined=False, exhaustive=False)

    free = [axis for axis, along in zip(axes, told, strict=True) if not along and axis.size > 1]
    phrases[1:] = [phrase.removeprefix("only ") for phrase in phrases[1:]]
    covered = math.prod(_covered(where, region) for where in found)
    if 4 * mismatched < covered * math.prod(axis.size for axis in free):
        phrases[0] = f"scattered within {phrases[0].removeprefix('only ')}"
    elif free and all(region.shape[axis.number] == axis.size for axis in free):
        named = len(axes) <= 2 or all(axis.name for axis in free)
        every = f"every {' and '.join(axis.one for axis in free)}"
        phrases.append(every if named else "all along the other axes")
    has_lists = any(len(where.ranges) > 1 and not where.period for where in found)
    return Place(found, ("; " if has_lists else ", ").join(phrases))


def _single(axes: list[Axis], index: tuple[int, ...]) -> Place:
    at = [(axis, i) for axis, i in zip(axes, index, strict=True) if axis.size > 1]
    found = [Where(axis.number, axis.name, [(i, i + 1)]) for axis, i in at]
    return Place(found, f"only at {labeled(index, tuple([axis.name for axis in axes]))}")


def _all_over(statistics: Statistics) -> str:
    if statistics.mismatched == statistics.count:
        return "everywhere"
    return "almost everywhere" if statistics.mismatched >= 0.9 * statistics.count else "scattered"


def _covered(where: Where, region: Region) -> int:
    if where.exact or where.period or len(where.ranges) > _LISTED:
        return region.shape[where.axis]
    return sum(stop - start for start, stop in where.ranges)


def _along(axis: Axis, region: Region, mismatched: int) -> _Along | None:
    """What an axis says about the mismatches, or ``None`` if it does not confine them."""
    extent = region.extents[axis.number]
    if extent.count == axis.size:
        return None
    count, binned = len(extent.starts), bool(bin_bits(axis.size))
    sharp = not binned or mismatched >= region.size
    where = partial(Where, axis.number, axis.name)
    if count >= 3 and not binned and (period := _period(extent)):
        found = where(_merged(extent, _KEPT), count <= _KEPT, *period)
        return _Along(found, _periodic(axis, extent, *period))
    if count <= _LISTED and (2 * mismatched >= region.size or mismatched <= 4):
        return _Along(where(extent.ranges, sharp), _listed(axis, extent.ranges))

    # Few mismatches leave gaps by chance. Only the wider ones say anything.
    by_chance = axis.size * (1 - (_CHANCE / (count + 1)) ** (1 / mismatched))
    wide = int(np.count_nonzero(extent.starts[1:] - extent.stops[:-1] > by_chance))
    start = extent.start if extent.start > by_chance else 0
    stop = extent.stop if axis.size - extent.stop > by_chance else axis.size
    if not wide and stop - start == axis.size:
        return None
    ranges = _merged(extent, min(wide + 1, _KEPT))
    ranges[0] = start, ranges[0][1]
    ranges[-1] = ranges[-1][0], stop
    found = where(ranges, sharp and sum(b - a for a, b in ranges) == extent.count)
    if wide < _LISTED:
        return _Along(found, _listed(axis, ranges))
    first = list(zip(extent.starts[:5].tolist(), extent.stops[:5].tolist(), strict=True))
    many = f"{'at most ' if binned else ''}{extent.count:,} of the {axis.size:,} {axis.many}"
    return _Along(found, f"{many} ({spelled(first, 4)})")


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
    if tile == start:
        return f"{axis.at(ranges)} ({start} is a power of two)"
    return f"{axis.at(ranges)} ({start} is {start // tile} x {tile}, a power-of-two boundary)"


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
        laps = (extent.stop - 1 - phases) // period - (extent.start - 1 - phases) // period
        unbroken = laps.sum() == extent.count and (span + period > extent.size or len(starts) > 3)
        # Some values match by chance, so a phase may have holes if it has enough indices.
        chance = (len(phases) / period) ** (extent.count - len(phases))
        repeats = counts[phases].min()
        if (unbroken and repeats >= 2) or (chance < _CHANCE**2 and repeats >= 4):
            return period, ranges
    return None


def _periodic(axis: Axis, extent: Extent, period: int, phases: list[Range]) -> str:
    whole = extent.start < period and extent.stop + period > axis.size
    if len(phases) == 1 and phases[0][1] - phases[0][0] == 1:
        bounds = f"from {extent.start}" if whole else f"from {extent.start} to {extent.stop - 1}"
        return f"every {ordinal(period)} {axis.one} {bounds}"
    bounds = "" if whole else f" within {extent.start}:{extent.stop}"
    return f"{axis.at(phases)} of every {period}{bounds}"
