"""Looks a value of the reference up among the port's, from samples. Nothing here is a verdict."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from tensormatch.core.boxes import Shape
from tensormatch.core.sampling import sample_points
from tensormatch.core.view import View
from tensormatch.models.matching.layouts import Layout, Picked, folds, places, rearrangements
from tensormatch.models.traces.trace import Value

RELATED = 1.15
"""The largest score of a value that may be the right one gone wrong: a correlation of 0.6."""
_RESCALED = 0.25
"""The score of a value that is right but for a factor and an offset."""
_UNLIKELY = 0.2
"""What is added to the score of a value that is not near, in any layout but the likeliest."""
_POINTS, _LINES = 256, 16
"""How many values are sampled from a whole tensor, and from each of its channels."""
_FEW_LINES = 8
"""With fewer values in each channel, some other channel would be near by chance."""
_SAME_CHANNEL, _PROBES = 0.1, 4
"""How far a channel may be from its copy, and how many are tried before all of them are."""
_OFFSETS = 64
_HUGE = 1e30
_LARGE = 8
"""No value counts for more than this many ordinary ones. Layers share their large channels."""


class Match(NamedTuple):
    """A value of the port, with the layout under which it faces the reference's."""

    value: Value
    layout: Layout | None
    """``None`` for an output whose shape is wrong."""
    score: float
    """Near zero, the relative L2 distance of the samples. Unrelated values score about 1.4."""

    @property
    def part(self) -> tuple[Value, int]:
        """Tells apart the parts of one fused tensor."""
        return self.value, min(self.layout.picked) if self.layout and self.layout.picked else 0

    def facing(self, shape: Shape) -> View:
        """The value in the reference's shape, if its layout gives it that."""
        return self.layout.apply(self.value.view, shape) if self.layout else self.value.view


class Wanted:
    """The tensor to look for. Only the values that ``mask`` keeps count."""

    def __init__(self, view: View, mask: View | None) -> None:
        self.view, self.shape, self.mask = view, view.shape, mask
        self.kind = kind_of(view)

    @cached_property
    def _flat(self) -> np.ndarray:
        return self.view.read().reshape(-1)

    def at(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The values at row-major ``points``, and whether each counts."""
        values = _numbers(self.view, self._flat[points])
        if self.mask is None or not self.shape:
            return values, None
        return values, self.mask.take(np.unravel_index(points, self.shape))


class Pool:
    """The values of a port, sampled on first use."""

    def __init__(self, values: Sequence[Value]) -> None:
        self.values = values
        self._groups: dict[tuple[str, int], dict[Shape, list[Value]]] = defaultdict(dict)
        for value in values:
            view = value.view
            self._groups[kind_of(view), view.size].setdefault(view.shape, []).append(value)
        self._samples: dict[Value, np.ndarray] = {}
        self._tables: dict[tuple[str, Shape], np.ndarray] = {}
        self._channels: dict[tuple[int, int], list[tuple[int, ...]]] = defaultdict(list)
        """The orders of channels that were found so far, which other layers tend to share."""

    def of_size(self, kind: str, size: int) -> Iterator[Value]:
        for values in self._groups.get((kind, size), {}).values():
            yield from values

    def nearest(self, wanted: Wanted) -> Match | None:
        """Of all the values with its size, under any rearrangement."""
        found = []
        for shape, values in self._groups.get((wanted.kind, wanted.view.size), {}).items():
            if (wanted.kind, shape) not in self._tables:
                self._tables[wanted.kind, shape] = np.stack([self._sample(v) for v in values])
            for rank, layout in enumerate(rearrangements(shape, wanted.shape)):
                scores = _scores(self._tables[wanted.kind, shape], *self._facing(wanted, layout))
                best = int(scores.round(9).argmin())  # Equal values differ in the last digits.
                # A wrong value resembles the right one in some unlikely layout by chance.
                doubt = _UNLIKELY if rank and scores[best] >= _RESCALED else 0.0
                if not (doubt and shape == wanted.shape):
                    found.append(Match(values[best], layout, float(scores[best]) + doubt))
        return best_of(found)

    def rearranged(self, wanted: Wanted, value: Value) -> list[Match]:
        """One value with the wanted size, under each rearrangement."""
        layouts = rearrangements(value.view.shape, wanted.shape)
        return [self.scored(wanted, value, layout) for layout in layouts]

    def scored(self, wanted: Wanted, value: Value, layout: Layout) -> Match:
        scores = _scores(self._sample(value)[None], *self._facing(wanted, layout))
        return Match(value, layout, float(scores[0]))

    def within(self, wanted: Wanted, value: Value) -> Iterator[Match]:
        """The parts of ``value`` along one axis, and its channels in another order."""
        view = value.view
        if kind_of(view) != wanted.kind or not 0 < wanted.view.size <= view.size:
            return
        for via, folded in folds(view.shape, wanted.shape):
            if via == folded and via[1] < _FEW_LINES:
                continue
            own = _numbers(view, view.read().reshape(-1)[_lines(via)])
            lines, kept = wanted.at(_lines(folded))
            if kept is not None:
                own, lines = own[kept.all(1)], lines[kept.all(1)]
            if lines.any() and (match := self._best_pick(value, via, own, lines)):
                yield match

    def _best_pick(
        self, value: Value, via: Shape, own: np.ndarray, lines: np.ndarray
    ) -> Match | None:
        """``own`` and ``lines`` have a few values of each channel, of the port's and the wanted."""
        known = self._channels[own.shape[1], lines.shape[1]]
        picks: list[Picked] = [*_ranges(own.shape[1], lines.shape[1]), *known]
        best = _best_picked(value, via, own, lines, picks) if picks else None
        if best and best.score <= _SAME_CHANNEL:
            return best
        order = _order_of_channels(own, lines)
        if order is None or order in known:
            return best
        known.append(order)
        return _best_picked(value, via, own, lines, [order])

    def _sample(self, value: Value) -> np.ndarray:
        if value not in self._samples:
            view = value.view
            self._samples[value] = _numbers(view, view.read().reshape(-1)[_points(view.size)])
        return self._samples[value]

    def _facing(self, wanted: Wanted, layout: Layout) -> tuple[np.ndarray, np.ndarray | None]:
        return wanted.at(_facing_points(layout, wanted.view.size))


def best_of(matches: Iterable[Match | None]) -> Match | None:
    """The nearest. Of several that are equally near, it is the first."""
    return min(filter(None, matches), key=lambda match: round(match.score, 9), default=None)


def kind_of(view: View) -> str:
    """Only tensors of one kind can stand for each other."""
    return {"uint": "int"}.get(view.dtype.kind, view.dtype.kind)


def _numbers(view: View, carriers: np.ndarray) -> np.ndarray:
    if view.dtype.kind == "other":
        return np.zeros(carriers.shape)
    values = view.dtype.decode(carriers).real.astype(np.float64)
    return np.where(abs(values) < _HUGE, values, 0.0)


@lru_cache(maxsize=1024)
def _points(size: int) -> np.ndarray:
    return sample_points((size,), _POINTS)[0]


@lru_cache(maxsize=4096)
def _facing_points(layout: Layout, size: int) -> np.ndarray:
    return places(layout, _points(size))


@lru_cache(maxsize=64)
def _lines(shape: Shape) -> np.ndarray:
    """Row-major indices into (outer, channels, inner): one row of all channels for each sample."""
    outer, channels, inner = shape
    rows, columns = sample_points((outer, inner), _LINES)
    return ((rows * channels * inner + columns)[:, None]) + np.arange(channels) * inner


def _scores(table: np.ndarray, wanted: np.ndarray, kept: np.ndarray | None) -> np.ndarray:
    """The score of each row of ``table``. A wrong scale or offset leaves a value recognizable."""
    if kept is not None:
        table, wanted = table[:, kept], wanted[kept]
    if not len(wanted):
        return np.full(len(table), RELATED)
    if len(sizes := np.sort(abs(wanted[wanted != 0]))):
        weights = 1 / np.maximum(abs(wanted) / (_LARGE * sizes[len(sizes) * 3 // 4]), 1)
        table, wanted = table * weights, wanted * weights
    errors = table - wanted
    distances = np.sqrt(np.einsum("ij,ij->i", errors, errors) / (wanted @ wanted or 1e-300))
    if distances.min() < _RESCALED:
        return distances
    table, wanted = table - table.mean(1, keepdims=True), wanted - wanted.mean()
    norms = np.sqrt(np.einsum("ij,ij->i", table, table) * (wanted @ wanted))
    correlations = table @ wanted / np.maximum(norms, 1e-300)
    # Zeros are at a distance of 1 from anything, so a large distance says nothing.
    distances[distances > 0.7] = math.inf
    return np.minimum(distances, _RESCALED + np.sqrt(np.maximum(2 - 2 * correlations, 0)))


def _ranges(total: int, count: int) -> list[range]:
    """Where a part of a fused axis may lie."""
    if total == count:
        return []
    starts = range(0, total - count + 1, math.gcd(total, count))
    likely = starts if len(starts) <= _OFFSETS else (0, total - count)
    return [range(start, start + count) for start in likely]


def _best_picked(
    value: Value, via: Shape, own: np.ndarray, lines: np.ndarray, picks: list[Picked]
) -> Match:
    columns = sample_points((lines.shape[1],), _POINTS // len(lines))[0]
    listed = columns.tolist()
    taken = [p.start + columns if isinstance(p, range) else [p[at] for at in listed] for p in picks]
    table = own[:, np.array(taken)].swapaxes(0, 1).reshape(len(picks), -1)
    scores = _scores(table, lines[:, columns].reshape(-1), None)
    best = len(picks) - 1 - int(scores[::-1].argmin())  # Of equal tokens, the newest is meant.
    return Match(value, Layout(via, picked=picks[best]), float(scores[best]))


def _order_of_channels(own: np.ndarray, lines: np.ndarray) -> tuple[int, ...] | None:
    """For each of the wanted channels, the port's that has the same values, if all have one."""
    count = lines.shape[1]
    if len(lines) < _FEW_LINES or count < 2:
        return None
    squares = np.einsum("ij,ij->j", own, own)

    def nearest(channels: np.ndarray) -> np.ndarray | None:
        found = (squares - 2 * channels.T @ own).argmin(1)
        errors = np.linalg.norm(own[:, found] - channels, axis=0)
        return found if (errors <= _SAME_CHANNEL * np.linalg.norm(channels, axis=0)).all() else None

    if nearest(lines[:, sample_points((count,), _PROBES)[0]]) is None:
        return None
    order: list[int] = []
    for start in range(0, count, 1024):
        if (found := nearest(lines[:, start : start + 1024])) is None:
            return None
        order += found.tolist()
    is_a_range = order == list(range(order[0], order[0] + count))
    if len(set(order)) < count or (is_a_range and count == own.shape[1]):
        return None
    return tuple(order)
