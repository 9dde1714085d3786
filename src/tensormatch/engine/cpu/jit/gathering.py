"""The loop that Numba compiles to bring a strided block into row-major order: `gather`.

NumPy copies a transposed block one value at a time, which takes longer than scanning it. This
loop transposes square tiles in vector registers.
"""

from typing import TYPE_CHECKING, Any

from tensormatch.engine import rules
from tensormatch.engine.cpu.copies import Axis

if TYPE_CHECKING:  # `specialize` supplies these to each compiled copy of the functions below.
    transpose_tile = transpose_small = transpose_part = prefetch = rules.where
    SIDE = SMALL_SIDE = ACTUAL_BYTES = rules.KIND

AHEAD = 32
"""How many rows ahead the source is prefetched."""


def axis_at(axes: Any, number: int) -> Axis:
    return Axis(axes[3 * number], axes[3 * number + 1], axes[3 * number + 2])


def transpose_edge(goal: Any, origin: Any, height: int, width: int) -> None:
    """Transpose what is left of a large tile, in small ones."""
    for row in range(0, height, SMALL_SIDE):
        for column in range(0, width, SMALL_SIDE):
            to = goal[0], goal[1] + column * goal[2] + row * ACTUAL_BYTES, goal[2]
            at = origin[0], origin[1] + row * origin[2] + column * ACTUAL_BYTES, origin[2]
            rows, columns = min(SMALL_SIDE, height - row), min(SMALL_SIDE, width - column)
            if rows == columns == SMALL_SIDE:
                transpose_small(to, at)
            else:
                transpose_part(to, at, rows, columns)


def transpose(target: Any, source: Any, to: int, at: int, rows: Axis, columns: Axis) -> None:
    """Transpose one matrix. The processor cannot foresee its rows, so they are asked for early."""
    for row in range(0, rows.size, SIDE):
        start, height = at + row * rows.source_step, min(SIDE, rows.size - row)
        for column in range(0, columns.size, SIDE):
            offset, width = start + column * ACTUAL_BYTES, min(SIDE, columns.size - column)
            for line in range(AHEAD, AHEAD + SIDE):
                prefetch(source, offset + line * rows.source_step, 1)
            place = to + column * columns.target_step + row * ACTUAL_BYTES
            goal, origin = (target, place, columns.target_step), (source, offset, rows.source_step)
            if height == width == SIDE:
                transpose_tile(goal, origin)
            else:
                transpose_edge(goal, origin, height, width)


def transpose_stack(target: Any, source: Any, to: int, at: int, axes: Any) -> None:
    """Transpose the matrices along the third axis, which may be as small as a window of 3 by 3."""
    rows, columns, stack = axis_at(axes, 0), axis_at(axes, 1), axis_at(axes, 2)
    if rows.size >= SMALL_SIDE or columns.size > SMALL_SIDE:
        for i in range(stack.size):
            start = to + i * stack.target_step, at + i * stack.source_step
            transpose(target, source, start[0], start[1], rows, columns)
        return
    following = axis_at(axes, 3).source_step
    for i in range(stack.size):
        offset = at + i * stack.source_step
        for line in range(rows.size):
            prefetch(source, offset + following + line * rows.source_step, 1)
        goal = target, to + i * stack.target_step, columns.target_step
        transpose_part(goal, (source, offset, rows.source_step), rows.size, columns.size)


def gather(target: Any, source: Any, count: int, axes: Any) -> None:
    """Copy a block, given the ``count`` axes of its `copies.transposition`."""
    stacks = 1
    for number in range(3, count):
        stacks *= axis_at(axes, number).size
    for stack in range(stacks):
        to = at = 0
        rest = stack
        for number in range(3, count):
            axis = axis_at(axes, number)
            index, rest = rest % axis.size, rest // axis.size
            to, at = to + index * axis.target_step, at + index * axis.source_step
        transpose_stack(target, source, to, at, axes)


FUNCTIONS: list[Any] = [axis_at, transpose_edge, transpose, transpose_stack, gather]
