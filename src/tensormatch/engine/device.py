"""Scans on a CUDA or ROCm device: launches the Triton kernels, and reads their few results."""

import math
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl

from tensormatch.core.boxes import Box, Shape, moved, storage_order, tiles, whole
from tensormatch.core.dtypes import DType, byte_table
from tensormatch.core.view import View
from tensormatch.engine import host
from tensormatch.engine.numpy_loop import UNCLEAR
from tensormatch.engine.pair import Pair
from tensormatch.engine.plan import Plan
from tensormatch.engine.spots import EXACT_BELOW, index_in, spot
from tensormatch.engine.tally import Spot, Sums, Tally, bin_bits, bin_count
from tensormatch.engine.triton_loop import RESULTS, kernels, needs_table

_STAGED = 8 << 20
"""Bytes in a block of a side that has to be copied or uploaded first."""
_UPLOAD_FROM = 1 << 20
"""With fewer values, a side on the host is best met there."""


class Launch(NamedTuple):
    tile: int
    warps: int
    programs: int


SCREEN = Launch(tile=2048, warps=8, programs=4096)
TALLY = Launch(tile=1024, warps=4, programs=2048)


def accepts(pair: Pair, plan: Plan) -> bool:
    if pair.slack is not None or not plan.traits.compilable:
        return False
    return (pair.actual.gpu and pair.expected.gpu) or pair.actual.size >= _UPLOAD_FROM


def decide(pair: Pair, plan: Plan) -> float:
    """As `host.decide`. Every block is queued before the one synchronisation."""
    results = []
    for _, sides in _blocks(pair):
        geometry = _for_screen(*_layout(pair, sides))
        out = sides[0].new_empty(geometry.programs, dtype=torch.float64)
        _launch(kernels(plan.traits).screen, (out,), pair, sides, geometry, plan, SCREEN)
        results.append(out)
        if len(results) == 64:
            results = [torch.stack(torch.cat(results).aminmax())]
    if not results:
        return 0.0
    peaks = (torch.cat(results) if len(results) > 1 else results[0]).cpu().numpy()
    return UNCLEAR if peaks[peaks.argmin()] < 0 else float(peaks[peaks.argmax()])


def tally(pair: Pair, plan: Plan) -> Tally:
    shape, origin = pair.placed()
    found = Tally(shape, unit=plan.limits.unit)
    # The kernel takes at least two axes. Each gets its own range of one buffer of hits.
    padding = (1,) * (2 - len(shape))
    ends = np.cumsum([0, *map(bin_count, padding + shape)]).tolist()
    bits = tuple(map(bin_bits, padding + shape))
    hits = None
    for box, sides in _blocks(pair):
        if hits is None:
            hits = sides[0].new_zeros(ends[-1], dtype=torch.uint8)
        placed = moved(box, origin)
        geometry = _geometry(*_layout(pair, sides), TALLY)
        out = sides[0].new_empty((geometry.programs, RESULTS), dtype=torch.float64)
        axes = tuple(ends[:-1]), (0,) * len(padding) + tuple(part.start for part in placed), bits
        first = out, hits, axes, plan.limits.unit
        _launch(kernels(plan.traits).tally, first, pair, sides, geometry, plan, TALLY)
        found.merge(_read_results(out.cpu().numpy(), placed, pair, plan))
    if plan.traits.integers and found.max_abs >= EXACT_BELOW:
        return host.tally(pair, plan)  # The kernel cannot rank gaps that float64 rounds.
    if hits is not None and found.mismatched:
        found.hits = np.split(hits.cpu().numpy().view(bool), ends[1:-1])[len(padding) :]
    return found


def _read_results(rows: np.ndarray, box: Box, pair: Pair, plan: Plan) -> Tally:
    totals, tops = rows[:, :16].sum(0).tolist(), rows[:, 7:10].max(0).tolist()
    found = Tally(())
    found.add(Sums(*map(int, totals[:4]), *totals[4:7], *tops, 0, 0, 0, 0, 0))  # type: ignore
    found.count = int(totals[15]) if pair.mask else math.prod(p.stop - p.start for p in box)

    def best(errors: np.ndarray, places: np.ndarray, values: int) -> Spot | None:
        rivals = np.flatnonzero((errors == errors.max()) & (places >= 0))
        if not len(rivals):
            return None
        row = rivals[places[rivals].argmin()]
        a, a2, e, e2 = rows[row, values : values + 4].tolist()
        actual, expected = _number(a, a2, plan.traits.actual), _number(e, e2, plan.traits.expected)
        return spot(float(errors[row]), index_in(box, int(places[row])), actual, expected)

    found.largest = best(rows[:, 10], rows[:, 11], 16)
    found.worst = best(rows[:, 12], rows[:, 13], 20)
    found.nonfinite = best(np.zeros(len(rows)), rows[:, 14], 24)
    return found


def _number(x: float, x2: float, dtype: DType) -> Any:
    if dtype.grid:
        return complex(x, x2) if dtype.kind == "complex" else x
    return bool(int(x) + int(x2)) if dtype.kind == "bool" else int(x) + int(x2)


def _views(pair: Pair) -> Sequence[View]:
    return pair[:2] if pair.mask is None else pair[:3]  # type: ignore[return-value]


def _blocks(pair: Pair) -> Iterator[tuple[Box, list[torch.Tensor]]]:
    """The pair's views as words on one device: whole if they are there already."""
    views = _views(pair)
    if 0 in pair.shape:
        return
    home = (pair.actual if pair.actual.gpu else pair.expected).device
    if all(view.gpu and view.data is not None and view.device == home for view in views):
        yield whole(pair.shape), [_words(view.data, view.dtype) for view in views]
        return
    staged = [view for view in views if not view.gpu or view.data is None or view.device != home]
    limit = _STAGED // max(view.dtype.carrier.itemsize for view in staged)
    order = storage_order(staged[0].strides or range(len(pair.shape), 0, -1))
    for box in tiles(pair.shape, limit, order):
        yield box, [_staged(view, box, home) for view in views]


def _staged(view: View, box: Box, home: str) -> torch.Tensor:
    if view.gpu and isinstance(block := view.block(box), torch.Tensor):
        return _words(block.to(home), view.dtype)
    values = view.read(box)
    once = values[(..., *(slice(None if stride else 1) for stride in values.strides))]
    pinned = torch.empty(once.nbytes, dtype=torch.uint8, pin_memory=home != "cpu")
    np.copyto(pinned.numpy().view(once.dtype).reshape(once.shape), once)
    words = pinned.to(home, non_blocking=True).view(_word(view.dtype))
    parts = (2,) * (view.dtype.kind == "complex")
    return words.reshape(once.shape + parts).expand(values.shape + parts)


def _words(tensor: torch.Tensor, dtype: DType) -> torch.Tensor:
    return (torch.view_as_real(tensor) if dtype.kind == "complex" else tensor).view(_word(dtype))


@cache
def _word(dtype: DType) -> torch.dtype:
    if dtype.native and dtype.kind in ("int", "uint"):
        return getattr(torch, dtype.name)
    width = dtype.part.carrier.itemsize
    return torch.uint8 if width == 1 else getattr(torch, f"int{8 * width}")


@cache
def _table(dtype: DType, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(byte_table(dtype).astype(np.float32)).to(device)


class Geometry(NamedTuple):
    """How a kernel walks the tensors."""

    shape: Shape
    strides: tuple[tuple[int, ...], ...]
    grid: tuple[int, int, int, int]
    """Rows, columns, tiles in a row, and tiles."""
    tile: tuple[int, int]
    run: int
    programs: int
    index: Any


def _layout(pair: Pair, sides: list[torch.Tensor]) -> tuple[Shape, tuple[tuple[int, ...], ...]]:
    rank = len(pair.shape)  # A complex side has one more axis, for its parts.
    return sides[0].shape[:rank], tuple([side.stride()[:rank] for side in sides])


@lru_cache(maxsize=1024)
def _for_screen(shape: Shape, strides: tuple[tuple[int, ...], ...]) -> Geometry:
    """A screen reports no index, so it may follow storage order and join neighbouring axes."""
    axes: list[tuple[int, tuple[int, ...]]] = []
    for axis in storage_order(strides[0]):
        size, steps = shape[axis], tuple(side[axis] for side in strides)
        if axes and axes[-1][1] == tuple(step * size for step in steps):
            axes[-1] = axes[-1][0] * size, steps
        elif size > 1:
            axes.append((size, steps))
    # Tiles span the last two axes: one innermost for each side.
    axes[:-1] = sorted(axes[:-1], key=lambda axis: axis[1][1] == 1)
    joined = tuple(tuple(steps[side] for _, steps in axes) for side in range(len(strides)))
    return _geometry(tuple(size for size, _ in axes), joined, SCREEN)


@lru_cache(maxsize=1024)
def _geometry(shape: Shape, strides: tuple[tuple[int, ...], ...], launch: Launch) -> Geometry:
    missing = max(2 - len(shape), 0)
    shape = (1,) * missing + tuple(shape)
    strides = tuple((0,) * missing + side for side in strides)
    rows, columns = math.prod(shape[:-1]), shape[-1]
    # Each shape of tile is compiled apart, so there are only three.
    width = launch.tile if rows < 16 else 64 if columns > 16 else 4
    height = launch.tile // width
    across = -(-columns // width)
    count = across * -(-rows // height)
    run = -(-count // launch.programs)
    reach = max(sum(n * step for n, step in zip(shape, side, strict=True)) for side in strides)
    index = tl.int32 if max(reach, (count + run) * launch.tile) < 2**31 else tl.int64
    grid = rows, columns, across, count
    return Geometry(shape, strides, grid, (height, width), run, -(-count // run), index)


def _launch(
    kernel: Any,
    first: tuple[Any, ...],
    pair: Pair,
    sides: list[torch.Tensor],
    geometry: Geometry,
    plan: Plan,
    launch: Launch,
) -> None:
    operands = [
        (words, _table(view.dtype, words.device) if needs_table(view.dtype) else 0, strides)
        for view, words, strides in zip(_views(pair), sides, geometry.strides, strict=True)
    ]
    tensors = geometry.shape, operands[0], operands[1], operands[2] if pair.mask else ()
    with torch.cuda.device_of(sides[0]):
        kernel[(geometry.programs,)](
            *first,
            tensors,
            geometry.grid,
            geometry.run,
            *plan.limits[:8],
            *geometry.tile,
            geometry.index,
            kernels(plan.traits).variant,
            num_warps=launch.warps,
            enable_fp_fusion=False,  # A fused multiply-add rounds once, and so moves the limit.
        )
