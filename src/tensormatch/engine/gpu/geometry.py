"""How the GPU kernels walk tensors of any strides: in tiles, a run of them to each program."""

import math
from functools import lru_cache
from typing import NamedTuple

from tensormatch.core.boxes import Shape, storage_order

Strides = tuple[tuple[int, ...], ...]
"""Those of actual, expected and perhaps a mask."""


class Launch(NamedTuple):
    """Sizes that were tuned on an H100."""

    tile: int
    width: int
    warps: int
    programs: int
    registers: int | None = None


SCREEN = Launch(tile=2048, width=64, warps=8, programs=8192)
MEASURE = Launch(tile=256, width=64, warps=1, programs=1584, registers=168)
SLICES = Launch(tile=1024, width=64, warps=4, programs=4096)  # Not tuned yet.


class Geometry(NamedTuple):
    """How a kernel walks the tensors."""

    shape: Shape
    strides: Strides
    grid: tuple[int, int, int, int]
    """Rows, columns, tiles in a row, and tiles."""
    tile: tuple[int, int]
    run: int
    programs: int
    wide: bool
    """Whether offsets need 64 bits."""
    launch: Launch


@lru_cache(maxsize=1024)
def for_screen(shape: Shape, strides: Strides) -> Geometry:
    """A screen reports no index, so it may follow storage order and join neighboring axes."""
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
    return tiled(tuple(size for size, _ in axes), joined, SCREEN)


@lru_cache(maxsize=1024)
def tiled(shape: Shape, strides: Strides, launch: Launch) -> Geometry:
    missing = max(2 - len(shape), 0)
    shape = (1,) * missing + tuple(shape)
    strides = tuple((0,) * missing + side for side in strides)
    rows, columns = math.prod(shape[:-1]), shape[-1]
    # Each shape of tile is compiled apart, so there are only three.
    width = launch.tile if rows < 16 else launch.width if columns > 16 else 4
    height = launch.tile // width
    across = -(-columns // width)
    count = across * -(-rows // height)
    run = -(-count // launch.programs)
    reach = max(sum(n * step for n, step in zip(shape, side, strict=True)) for side in strides)
    wide = max(reach, (count + run) * launch.tile) >= 2**31
    grid = rows, columns, across, count
    return Geometry(shape, strides, grid, (height, width), run, -(-count // run), wide, launch)
