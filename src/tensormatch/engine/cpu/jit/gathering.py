"""The loop that Numba compiles to bring a strided block into row-major order: `gather`.

NumPy copies a transposed block one value at a time, which takes longer than scanning it. This
loop transposes square tiles in vector registers.
"""

from typing import TYPE_CHECKING, Any

from tensormatch.engine import rules

if TYPE_CHECKING:  # `specialize` supplies these to each compiled copy of the functions below.
    transpose_tile = transpose_part = prefetch = rules.where
    SIDE = ACTUAL_BYTES = rules.KIND


def transpose(target: Any, source: Any, to: int, at: int, ahead: int, axes: Any) -> None:
    """Transpose one matrix, and ask for the start of the next, which is ``ahead`` bytes on."""
    rows, source_step, columns, target_step = axes[0], axes[1], axes[3], axes[5]
    for row in range(0, rows, SIDE):
        start, height = at + row * source_step, min(SIDE, rows - row)
        following = start + SIDE * source_step if row + SIDE < rows else at + ahead
        for column in range(0, columns, SIDE):
            offset, width = column * ACTUAL_BYTES, min(SIDE, columns - column)
            if offset % 64 == 0:
                for line in range(height):
                    prefetch(source, following + line * source_step + offset, 1)
            origin = source, start + offset, source_step
            goal = target, to + column * target_step + row * ACTUAL_BYTES, target_step
            if height == SIDE and width == SIDE:
                transpose_tile(goal, origin)
            else:
                transpose_part(goal, origin, height, width)


def gather(target: Any, source: Any, count: int, axes: Any) -> None:
    """Copy a block whose ``count`` axes each have a size, a source step and a target step.

    The first axis is contiguous in the target, and the second in the source. Steps are in bytes.
    """
    matrices = 1
    for axis in range(2, count):
        matrices *= axes[3 * axis]
    ahead = axes[7] if count > 2 else 0
    for matrix in range(matrices):
        to = at = 0
        rest = matrix
        for axis in range(2, count):
            index, rest = rest % axes[3 * axis], rest // axes[3 * axis]
            at, to = at + index * axes[3 * axis + 1], to + index * axes[3 * axis + 2]
        transpose(target, source, to, at, ahead, axes)


FUNCTIONS: list[Any] = [transpose, gather]
