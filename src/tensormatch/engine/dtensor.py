"""Scans `DTensor`s: each rank takes its own shard, and all ranks merge the same results.

These functions are collective: every rank of the mesh must make the same calls.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard

from tensormatch.backends.torch_tensors import ShardedView, tensor_view
from tensormatch.core.boxes import Box, corner, extent, whole
from tensormatch.core.errors import Error
from tensormatch.core.view import Combined, Mapped, View
from tensormatch.engine.pair import Pair
from tensormatch.engine.statistics import Screening, Statistics

_TOTALS = (
    *("count", "mismatched", "nonfinite_mismatched", "nan_matched", "uncast"),
    *("error_squares", "actual_squares", "expected_squares"),
)


def screen(pair: Pair, screen_shard: Callable[[Pair], Screening]) -> Screening:
    shards = _on_each_rank(pair, screen_shard)
    # Ranks may hold the same values, so their squares must not be added up.
    return Screening.of_all(shards)._replace(squares=max(shard.squares for shard in shards))


def measure(pair: Pair, measure_shard: Callable[[Pair], Statistics]) -> Statistics:
    replicas: dict[Any, list[Statistics]] = {}
    for place, found in _on_each_rank(pair, lambda shard: (shard.frame, measure_shard(shard))):
        replicas.setdefault(place, []).append(found)
    return reduce(Statistics.merge, (reduce(_worst_of, copies) for copies in replicas.values()))


def _worst_of(one: Statistics, other: Statistics) -> Statistics:
    """Merge two replicas of a shard, which may differ: values count once, at their worst."""
    totals = {name: max(getattr(one, name), getattr(other, name)) for name in _TOTALS}
    slices = one.slices and other.slices and list(map(np.maximum, one.slices, other.slices))
    return replace(one.merge(other), **totals, slices=slices)


def _local(pair: Pair) -> tuple[Any, Pair, Box]:
    """The mesh, and this rank's part of the pair. A plain tensor is whole on every rank."""
    sides = pair.actual, pair.expected
    tensors = [view.tensor for view in sides if isinstance(view, ShardedView)]
    mesh = tensors[0].device_mesh
    if any(tensor.device_mesh != mesh for tensor in tensors):
        raise Error("the two DTensors are on different device meshes")
    if mesh.get_coordinate() is None:
        raise Error("this rank is not in the DTensor's device mesh")
    options = zip(*(tensor.placements for tensor in tensors), strict=True)
    placements = [_common(choices, pair.shape) for choices in options]

    box = list(whole(pair.shape))
    for placement, rank, ranks in zip(placements, mesh.get_coordinate(), mesh.shape, strict=True):
        if type(placement) is Shard:  # Cut as `torch.chunk` does: the last shards may be empty.
            part = box[placement.dim]
            step = -(-(part.stop - part.start) // ranks)
            start = min(part.start + rank * step, part.stop)
            box[placement.dim] = slice(start, min(start + step, part.stop))

    local = pair.rearranged(lambda view: _shard(view, placements, tuple(box)))
    return mesh, local._replace(frame=(pair.shape, corner(tuple(box)))), tuple(box)


def _common(placements: tuple[Any, ...], shape: tuple[int, ...]) -> Any:
    """The placement that both sides reach without gathering. Partial sums are scattered."""
    for placement in placements:
        if type(placement) is Shard:
            return placement
    if not shape or all(placement.is_replicate() for placement in placements):
        return Replicate()
    return Shard(shape.index(max(shape)))


def _shard(view: View, placements: list[Any], box: Box) -> View:
    if isinstance(view, Mapped):  # These two may be made from DTensors, as a mask of overflows is.
        return _shard(view.source, placements, box).map(view.function, view.dtype)
    if isinstance(view, Combined):
        one, other = (_shard(side, placements, box) for side in view.sides)
        return Combined(one, other, view.join)
    if not isinstance(view, ShardedView):
        return view.crop(box)
    local = tensor_view(view.placed(placements).to_local())
    assert local is not None
    return local


def _on_each_rank(pair: Pair, compute: Callable[[Pair], Any]) -> list[Any]:
    """Every rank's result, in the same order on each. One rank's error is raised on all."""
    mesh, local, box = _local(pair)
    try:
        if not local.actual.shape == local.expected.shape == extent(box):
            raise Error("a DTensor's local shard does not have the shape that its placements give")
        results = [compute(local)]
    except Error as error:
        results = [error]
    for axis in range(mesh.ndim):
        gathered: list[Any] = [None] * mesh.size(axis)
        dist.all_gather_object(gathered, results, group=mesh.get_group(axis))
        results = [result for group in gathered for result in group]
    for result in results:
        if isinstance(result, Error):
            raise result
    return results
