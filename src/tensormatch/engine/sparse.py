"""Scans two sparse tensors only where either stores a value: elsewhere both are zero."""

import math
from functools import reduce

import numpy as np

from tensormatch.backends.sparse import SparseView
from tensormatch.core.boxes import tiles
from tensormatch.core.view import ArrayView, Selected, View
from tensormatch.engine.cpu import blocks, host
from tensormatch.engine.cpu.numpy_loop import numpy_loop
from tensormatch.engine.pair import Pair
from tensormatch.engine.plan import Plan
from tensormatch.engine.slices.sums import Lines, no_sums, slice_bits
from tensormatch.engine.statistics import ErrorLocation, Screening, Statistics, bin_bits, bin_count


def screen(pair: Pair, plan: Plan) -> Screening:
    gathered, _ = _gathered(pair)
    return host.screen(gathered, plan)


def measure(pair: Pair, plan: Plan) -> Statistics:
    if not pair.shape or not pair.actual.size:
        return host.measure(pair, plan)
    gathered, positions = _gathered(pair)
    flags = np.zeros(len(positions), bool)
    found = host.measure(gathered, plan, flags)

    def placed(location: ErrorLocation | None) -> ErrorLocation | None:
        if location is None:
            return None
        return location._replace(
            at=tuple(map(int, np.unravel_index(positions[location.at], pair.shape)))
        )

    found.shape = pair.shape
    found.count = pair.actual.size if pair.mask is None else count_true(pair.mask)
    found.largest, found.worst = placed(found.largest), placed(found.worst)
    found.nonfinite = placed(found.nonfinite)
    if found.mismatched:
        points = np.unravel_index(positions[flags], pair.shape)
        found.mismatch_indices = [
            np.bincount(indices >> bin_bits(size), minlength=bin_count(size)) > 0
            for indices, size in zip(points, pair.shape, strict=True)
        ]
    return found


def slice_sums(pair: Pair, plan: Plan) -> Statistics:
    if not pair.shape or not pair.actual.size:
        return host.slice_sums(pair, plan)
    gathered, positions = _gathered(pair)
    loop, slicing = numpy_loop(plan.traits), plan.slicing
    assert slicing is not None
    found = Statistics(pair.shape, unit=plan.limits.unit, slices=(sums := no_sums(pair.shape)))
    for box in tiles(positions.shape, loop.block):
        points = np.unravel_index(positions[box], pair.shape)
        bins = [at >> slice_bits(size) for at, size in zip(points, pair.shape, strict=True)]
        weights = map(np.take, slicing.weights or (), bins)
        # In a matrix of one row, each value is a column, and so keeps its own sums.
        lines = Lines.weighted(np.ones(1), reduce(np.multiply, weights, np.ones(len(bins[0]))))
        actual, expected, _ = blocks.read_block(gathered, box)
        found.add_extremes(loop.slice_sums(actual, expected, plan.limits, slicing.cutoffs, lines))
        for axis, at in zip(sums, bins, strict=True):
            axis += [np.bincount(at, terms, axis.shape[1]) for terms in lines.columns]
    return found


def zeroed(pair: Pair, kept: View) -> Pair:
    """The pair with zeros where ``kept`` is false. Unlike a mask, it is read only where stored."""

    def without(view: View) -> View:
        assert isinstance(view, SparseView)
        flags = kept.reshape(pair.shape or (1,))
        keep = flags.take(np.unravel_index(view.positions, flags.shape))
        return view.replace(positions=view.positions[keep], stored=view.stored[keep])

    return pair._replace(actual=without(pair.actual), expected=without(pair.expected))


def count_true(mask: View) -> int:
    """How many values a mask keeps, without reading its repeats or a sparse one's zeros."""
    if isinstance(mask, SparseView):
        return int(np.count_nonzero(mask.stored))
    if isinstance(mask, Selected) and mask.source.shape[mask.axis] == 1:
        return count_true(mask.source) * len(mask.indices)
    steps = mask.strides or (1,) * len(mask.shape)
    once = tuple(
        size if step else min(size, 1) for size, step in zip(mask.shape, steps, strict=True)
    )
    found = sum(int(np.count_nonzero(mask.read(box))) for box in tiles(once, 1 << 22))
    return found and found * (mask.size // math.prod(once))


def _gathered(pair: Pair) -> tuple[Pair, np.ndarray]:
    actual, expected = pair.actual, pair.expected
    assert isinstance(actual, SparseView) and isinstance(expected, SparseView)
    # The first position stands in for the implicit zeros, which win a tie when no error is larger.
    first = np.arange(min(actual.size, 1))
    positions = np.sort(
        np.concatenate([first, actual.positions, expected.positions]), kind="stable"
    )
    positions = positions[np.diff(positions, prepend=-1) > 0]

    def taken(view: View) -> View:
        if isinstance(view, SparseView):
            return ArrayView(view.at(positions), view.dtype)
        if not pair.shape:
            return view.reshape((1,))
        return ArrayView(view.take(np.unravel_index(positions, pair.shape)), view.dtype)

    return pair.rearranged(taken), positions
