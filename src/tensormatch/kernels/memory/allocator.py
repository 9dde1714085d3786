"""`Allocator`: guarded, poisoned buffers for testing kernels that take pointers."""

import itertools
import os
import sys
import warnings
from types import TracebackType
from typing import Any, Self

from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DType, dtype_of
from tensormatch.core.errors import Error, WeakCheckWarning
from tensormatch.core.layouts.blocked import BlockedView
from tensormatch.core.layouts.layout import Layout, LayoutLike
from tensormatch.core.names import Names, parse_names, unify
from tensormatch.core.view import View
from tensormatch.kernels.memory.block import Block, Findings
from tensormatch.tensor import blocked
from tensormatch.tensor.frameworks import framework_of
from tensormatch.tensor.memory import parse_shape
from tensormatch.tensor.tensor import Tensor

_QUARANTINE = 32 << 20
"""Released blocks are kept up to this many bytes, since a kernel may still hold their address."""
_WIDEST_VALUE = 16
_FAULTS = "the allocator found faults"
_DOUBTS = "the allocator cannot tell whether these were written; empty(..., expected=) settles it"


class Allocator:
    """Hands out guarded, poisoned tensors, which reveal a kernel's stray and missing writes.

    Leaving the ``with`` block calls `check`.

    Args:
        alignment: Each block starts at a multiple of this many bytes, and is padded to one.
        guard: The number of bytes on either side of a block that are watched for writes.

    >>> import tensormatch as tm
    >>> with tm.Allocator() as allocator:
    ...     out = allocator.empty((4, 37), "float32")
    ...     out.array[:] = 1  # Or pass out.address to a kernel.
    """

    __module__ = "tensormatch"

    def __init__(self, *, alignment: int = 32, guard: int = 4096) -> None:
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise Error(f"the alignment must be a power of two, not {alignment!r}")
        if not isinstance(guard, int) or guard < 1:
            raise Error(f"the guard must be at least one byte, not {guard!r}")
        self._alignment = alignment
        self._guard = -(-guard // _WIDEST_VALUE) * _WIDEST_VALUE
        self._numbers = itertools.count(1)
        self._blocks: list[Block] = []
        self._freed: list[Findings] = []
        self._unswept = 0

    def empty(
        self,
        shape: Any,
        dtype: Any = "float32",
        *,
        layout: LayoutLike | None = None,
        names: Any = None,
        backend: str | None = None,
        device: Any = None,
        scratch: bool = False,
        expected: Any = None,
    ) -> Tensor:
        """Allocate an output, filled with poison that shows which values were never written.

        Args:
            shape: The logical shape.
            dtype: The element type.
            layout: A blocked `Layout` for the storage. Its padding need not be written.
            names: The names of the dimensions, which the findings use.
            backend: ``"numpy"`` or ``"torch"``. The default is PyTorch if a ``device`` is given.
            device: A PyTorch device.
            scratch: Whether values may stay unwritten. The guards are still checked.
            expected: The right result, whose inverse becomes the poison. That makes the check
                exact for types that have no bit pattern to spare, such as int8.

        >>> import tensormatch as tm
        >>> tm.Allocator().empty(2, "float32").tolist()
        [nan, nan]
        """
        shape, dtype = parse_shape(shape), dtype_of(dtype)
        names = parse_names(names, len(shape))
        backend = backend or ("numpy" if device is None else "torch")
        block = self._block(shape, dtype, layout, names, backend, device)
        if expected is None:
            block.poison(must_be_written=not scratch)
        elif scratch:
            raise Error("a scratch tensor has no expected result")
        else:
            block.poison_against(_in_storage_order(expected, shape, dtype, layout, names))
        return self._lend(block, shape, dtype, layout, names)

    def like(self, array: Any, *, backend: str | None = None, device: Any = None) -> Tensor:
        """Make a guarded copy of an input: row-major, or in its `Layout` if it has one.

        Args:
            array: The array or Tensor to copy.
            backend: ``"numpy"`` or ``"torch"``. The default is PyTorch for one of its tensors or
                with a ``device``, and NumPy otherwise.
            device: A PyTorch device, by default the input's own.

        >>> import tensormatch as tm
        >>> tm.Allocator().like(tm.named.ones(N=2)).tolist()
        [1.0, 1.0]
        """
        view = blocked.storable_view(array)
        source = blocked.framework_array(array)
        is_torch = source is not None and framework_of(source).name == "torch"
        if backend is None:
            backend = "torch" if is_torch or device is not None else "numpy"
        if device is None and backend == "torch" and is_torch:
            device = view.device
        if isinstance(view, BlockedView):
            flat, names = view.flat, view.layout_names
        else:
            flat, names = view.reshape((view.size,)), view.names
        block = self._block(view.shape, view.dtype, view.layout, names, backend, device)
        block.fill(flat)
        return Tensor(self._lend(block, view.shape, view.dtype, view.layout, names), view.names)

    @property
    def blocks(self) -> list[Block]:
        """The blocks that still have a view, each with `address`, `nbytes` and `sharers`."""
        return [block for block in self._blocks if not block.released]

    @property
    def live_blocks(self) -> int:
        """The number of blocks that still have a view."""
        return len(self.blocks)

    @property
    def live_bytes(self) -> int:
        """The size of the live blocks, with their padding but not their guards."""
        return sum(block.nbytes for block in self.blocks)

    def check(self) -> None:
        """Raise `AssertionError` for stray writes and unwritten values in any block so far.

        Integers that chance could have made equal to their poison give a `WeakCheckWarning`.

        >>> import tensormatch as tm
        >>> allocator = tm.Allocator()
        >>> allocator.empty(4).array[:3] = 1
        >>> allocator.check()  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        AssertionError: the allocator found faults
          block 1, float32[4] from ...
            1 of 4 values never written, at [3]
        """
        __tracebackhide__ = True
        self._check()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        if error is None:
            self._check()
        elif isinstance(error, AssertionError):
            # A comparison that failed on poison is best explained by the fault behind it.
            for note in self._findings():
                if note and note != str(error):
                    error.add_note(note)

    def _check(self) -> None:
        __tracebackhide__ = True
        faults, doubts = self._findings()
        if faults:
            raise AssertionError(faults)
        if doubts:
            warnings.warn(doubts, WeakCheckWarning, stacklevel=3)

    def _findings(self) -> tuple[str, str]:
        """The faults and the doubts as text, either of which may be empty."""
        found = self._freed + [block.inspect() for block in self._blocks]
        faults = "".join(f"\n{line}" for each in found for line in each.faults)
        doubts = "".join(f"\n{line}" for each in found for line in each.doubts)
        return faults and _FAULTS + faults, doubts and _DOUBTS + doubts

    def _block(
        self,
        shape: Shape,
        dtype: DType,
        layout: LayoutLike | None,
        names: Names,
        backend: str,
        device: Any,
    ) -> Block:
        if dtype.kind == "other" or dtype.part.bits not in (1, 2, 4, 8, 16, 32, 64):
            raise Error(f"the allocator has no poison for {dtype}")
        tiling = Layout("ND" if layout is None else layout).tiling(shape, dtype, names)
        number, caller = next(self._numbers), sys._getframe(2)
        stored = "" if layout is None else f" in {Layout(layout)}"
        origin = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
        return Block(
            f"block {number}, {dtype}{list(shape)}{stored} from {origin}",
            dtype,
            tiling,
            names,
            alignment=max(self._alignment, dtype.carrier.itemsize),
            guard=self._guard,
            backend=backend,
            device=device,
            seed=number,
        )

    def _lend(
        self, block: Block, shape: Shape, dtype: DType, layout: LayoutLike | None, names: Names
    ) -> Tensor:
        stored = "ND" if layout is None else layout
        view = blocked.from_storage(block.lend(), shape, stored, names, dtype)
        is_plain = layout is None and dtype.bits >= 8
        # Always a view, so that the first array counts as one sharer like those cut from it.
        tensor = Tensor(view.storage[...], names) if is_plain else Tensor(view)
        self._sweep(block.footprint)
        self._blocks.append(block)
        return tensor

    def _sweep(self, added: int) -> None:
        """Free the oldest released blocks beyond the quarantine, after a last inspection."""
        if self._unswept > _QUARANTINE:
            blocks, self._blocks, self._unswept = self._blocks, [], 0
            room = _QUARANTINE
            for block in reversed(blocks):
                if block.released and room < 0:
                    self._freed += filter(any, [block.inspect()])
                else:
                    self._blocks.append(block)
                    if block.released:
                        room -= block.footprint
            self._blocks.reverse()
        self._unswept += added


def _in_storage_order(
    expected: Any, shape: Shape, dtype: DType, layout: LayoutLike | None, names: Names
) -> View:
    view = blocked.storable_view(expected)
    if (view.shape, view.dtype) != (shape, dtype):
        raise Error(f"expected is {view.dtype}{list(view.shape)}, not {dtype}{list(shape)}")
    unify(names, view.names)
    return blocked.to_layout(Tensor(view, names), "ND" if layout is None else layout).flat
