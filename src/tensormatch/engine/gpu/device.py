"""Scans on a CUDA or ROCm device: launches the Triton kernels, and reads their few results."""

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np
import torch

from tensormatch.core.boxes import Box, extent, moved, storage_order, tiles, whole
from tensormatch.core.dtypes import DType
from tensormatch.core.view import View
from tensormatch.engine.cpu import host
from tensormatch.engine.gpu import geometry
from tensormatch.engine.gpu.kernels import RESULTS
from tensormatch.engine.gpu.launching import Operand, operand, run, word_type
from tensormatch.engine.locations import EXACT_BELOW, error_location, index_in
from tensormatch.engine.pair import Pair
from tensormatch.engine.plan import Plan
from tensormatch.engine.slices.sums import CHANNELS, Extremes, Sheet, aligned_boxes, no_sums
from tensormatch.engine.statistics import (
    ErrorLocation,
    Screening,
    Statistics,
    Sums,
    bin_bits,
    bin_count,
)

_SUMS = len(Sums._fields)
_COUNTS = ("mismatched", "nonfinite_mismatched", "nan_matched", "uncast")
_STAGED = 12 << 20
"""Bytes in a block of a side that has to be copied or uploaded first."""
_SUMMED, _MOST_ROWS = 1 << 26, 1 << 18
"""The most values and rows whose slices one launch sums. Each row takes 48 bytes."""
_UPLOAD_FROM = 1 << 16
"""From this size on, uploading the host's side is faster than downloading the device's."""


def accepts(pair: Pair, plan: Plan) -> bool:
    if pair.extra_atol is not None or not plan.traits.compilable:
        return False
    return (pair.actual.gpu and pair.expected.gpu) or pair.actual.size >= _UPLOAD_FROM


def screen(pair: Pair, plan: Plan) -> Screening:
    """Whether every value matches."""

    def screen_box(box: Box | None, operands: list[Operand]) -> Screening:
        shape = pair.shape if box is None else extent(box)
        walk = geometry.for_screen(shape, tuple([side.strides for side in operands]))
        results = run("screen", operands, walk, plan)[: 3 * walk.programs]
        peaks, squares, nans = results.reshape(-1, 3).T
        if peaks[peaks.argmin()] < 0:
            return Screening(False)
        with np.errstate(over="ignore"):
            return Screening(True, float(peaks.max()), float(squares.sum()), int(nans.sum()))

    return Screening.of_all(starmap(screen_box, _blocks(pair)))


def measure(pair: Pair, plan: Plan) -> Statistics:
    shape, origin = pair.placed()
    found = Statistics(shape, unit=plan.limits.unit)
    # The kernel takes at least two axes. Each gets its own range of one buffer of bins.
    padding = (1,) * (2 - len(shape))
    ends = tuple(accumulate(map(bin_count, padding + shape), initial=0))
    bits = tuple(map(bin_bits, padding + shape))
    bins = None
    for box, operands in _blocks(pair):
        if bins is None:
            bins = operands[0].tensor.new_zeros(ends[-1], dtype=torch.uint8)
        placed = moved(box or whole(pair.shape), origin)
        strides = tuple(side.strides for side in operands)
        walk = geometry.tiled(extent(placed), strides, geometry.MEASURE)
        axes = ends[:-1], (0,) * len(padding) + tuple(part.start for part in placed), bits
        results = run("measure", operands, walk, plan, bins, axes, plan.limits.unit)
        rows = results[: walk.programs * RESULTS].reshape(-1, RESULTS)
        found.merge(_read_results(rows, placed, pair, plan))
    if plan.traits.integers and found.max_abs >= EXACT_BELOW:
        return host.measure(pair, plan)  # The kernel cannot rank gaps that float64 rounds.
    if bins is not None and found.mismatched:
        flags = bins.cpu().numpy().view(bool)
        found.mismatch_indices = [flags[start:end] for start, end in pairwise(ends[len(padding) :])]
    return found


def slice_sums(pair: Pair, plan: Plan) -> Statistics:
    """The sums of each slice of each axis, which the plan's slicing asks for."""
    shape, origin = pair.placed()
    found = Statistics(shape, unit=plan.limits.unit, slices=no_sums(shape))
    limit = min(_SUMMED, _MOST_ROWS * math.prod(pair.shape[-1:]))
    for tile in tiles(pair.shape, limit):
        for aligned in aligned_boxes(tile, shape, origin):
            part = pair if extent(aligned) == pair.shape else pair.part(aligned)
            for box, operands in _blocks(part):
                _add_slices(
                    found, moved(box or whole(part.shape), part.placed()[1]), operands, plan
                )
    return found


def _add_slices(found: Statistics, box: Box, operands: list[Operand], plan: Plan) -> None:
    """Add the values of one of the `aligned_boxes` to the sums of its slices."""
    slicing, sums, sizes = plan.slicing, found.slices, extent(box) or (1,)
    assert slicing is not None and sums is not None
    # The kernel's columns are one strided axis: the last, or the indices in one of its bins.
    sheet = Sheet(box, found.shape, splits=range(2 * len(sizes) - 2, 2 * len(sizes)))
    shape = (*sizes[:-1], sizes[-1] // sheet.columns, sheet.columns)
    steps = [side.strides or (0,) for side in operands]
    strides = tuple((*side[:-1], side[-1] * sheet.columns, side[-1]) for side in steps)
    walk = geometry.tiled(shape, strides, geometry.SLICES)

    device = operands[0].tensor.device
    weights = [torch.from_numpy(of).to(device) for of in sheet.weights(slicing)]
    rows, columns = (of.new_zeros((CHANNELS, len(of))) for of in weights)
    lines = (*weights, rows, columns)
    results = run("slice_sums", operands, walk, plan, lines, *slicing.cutoffs, plan.limits.unit)
    peaks, errors, nonfinite, nans = results[: 4 * walk.programs].reshape(-1, 4).T
    extremes = float(peaks.max()), float(errors.max()), int(nonfinite.sum()), int(nans.sum())
    found.add_extremes(Extremes(*extremes))
    for total, bins, stack in zip(sums, sheet.bins, sheet.stacks(rows, columns), strict=True):
        total[:, bins] += stack.sum((1, 3)).cpu().numpy()


def _read_results(rows: np.ndarray, box: Box, pair: Pair, plan: Plan) -> Statistics:
    """Merge the programs' rows of results, which `kernels.RESULTS` describes."""
    columns = np.ascontiguousarray(rows[:, : _SUMS + 1].T)
    each = Sums(*columns[:_SUMS])
    with np.errstate(over="ignore"):  # The sums of maxima, which may overflow, go unused.
        *totals, count = columns.sum(1).tolist()
    total, top = Sums(*totals), Sums(*columns[:_SUMS].max(1).tolist())
    counts = {name: int(getattr(total, name)) for name in _COUNTS}
    found = Statistics((), count=int(count) if pair.mask else math.prod(extent(box)))
    found.add(
        total._replace(**counts, peak=top.peak, max_rel=top.max_rel, max_excess=top.max_excess)
    )

    def best(number: int, errors: Any, error: float, places: Any) -> ErrorLocation:
        rivals = np.flatnonzero((errors == error) & (places >= 0))
        row = rivals[places[rivals].argmin()]
        a, a2, e, e2 = rows[row, _SUMS + 1 :].reshape(3, 4)[number].tolist()
        actual, expected = _number(a, a2, plan.traits.actual), _number(e, e2, plan.traits.expected)
        return error_location(error, index_in(box, int(places[row])), actual, expected)

    found.largest = best(0, each.largest, top.largest, each.largest_at)
    if found.mismatched > found.nonfinite_mismatched:
        found.worst = best(1, each.worst, top.worst, each.worst_at)
    if found.nonfinite_mismatched:
        found.nonfinite = best(2, 0.0, 0.0, each.nonfinite_at)
    return found


def _number(x: float, x2: float, dtype: DType) -> Any:
    if dtype.grid:
        return complex(x, x2) if dtype.kind == "complex" else x
    return bool(int(x) + int(x2)) if dtype.kind == "bool" else int(x) + int(x2)


def _blocks(pair: Pair) -> Iterator[tuple[Box | None, list[Operand]]]:
    """The pair's views on one device: whole, with no box, if they are there already."""
    if 0 in pair.shape:
        return
    views = [view for view in (pair.actual, pair.expected, pair.mask) if view is not None]
    home = (pair.actual if pair.actual.gpu else pair.expected).device
    staged = [view for view in views if not view.gpu or view.data is None or view.device != home]
    if not staged:
        yield None, [operand(view.data, view.dtype) for view in views]
        return
    limit = _STAGED // max(view.dtype.carrier.itemsize for view in staged) // len(staged)
    leader = next((view for view in staged if view.sequential), staged[0])
    order = storage_order(leader.strides or range(len(pair.shape), 0, -1))
    for box in tiles(pair.shape, limit, order):
        yield box, [operand(_staged(view, box, home), view.dtype) for view in views]


def _staged(view: View, box: Box, home: str) -> torch.Tensor:
    if view.gpu and isinstance(block := view.block(box), torch.Tensor):
        return block.to(home)
    values = view.read(box)
    once = values[(..., *(slice(None if stride else 1) for stride in values.strides))]
    pinned = torch.empty(once.nbytes, dtype=torch.uint8, device="cpu", pin_memory=home != "cpu")
    np.copyto(pinned.numpy().view(once.dtype).reshape(once.shape), once)
    words = pinned.to(home, non_blocking=True).view(word_type(view.dtype))
    parts = (2,) * (view.dtype.kind == "complex")
    return words.reshape(once.shape + parts).expand(values.shape + parts)
