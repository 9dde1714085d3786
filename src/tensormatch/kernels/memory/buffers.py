"""Raw bytes on the host or on a PyTorch device, which know whether any view of them is alive."""

import sys
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DType
from tensormatch.core.errors import Error
from tensormatch.core.view import Array


class HostMemory:
    def __init__(self, size: int) -> None:
        try:
            self.bytes: Array = np.empty(size, np.uint8)
        except (MemoryError, ValueError) as error:
            raise Error(f"cannot allocate {size:,} bytes") from error
        self.address: int = self.bytes.ctypes.data

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.bytes[start:stop]

    def write(self, start: int, values: np.ndarray) -> None:
        self.bytes[start : start + values.nbytes] = values.view(np.uint8)

    def fill(self, start: int, stop: int, word: np.ndarray) -> None:
        """Repeat one unsigned integer over a range."""
        self.bytes[start:stop].view(word.dtype)[:] = word

    def holds(self, start: int, stop: int, word: np.ndarray) -> bool:
        """Whether a range is still as `fill` left it."""
        return bool((self.bytes[start:stop].view(word.dtype) == word).all())

    def typed(
        self, own: Array, dtype: DType, shape: Shape, strides: Sequence[int], offset: int
    ) -> Array:
        """Some of these bytes as an array. The strides and the offset count values."""
        width = dtype.carrier.itemsize
        steps = [stride * width for stride in strides]
        return np.ndarray(shape, dtype.to_numpy(), own, offset * width, steps)

    def wait(self) -> None:
        """Let the kernels that are already queued finish."""

    def lend(self, start: int, stop: int) -> Array:
        """Hand out a range as an array, and track it weakly, so that `lent` ends with its views."""
        # A view's base is the array nearest to the memory, so put a memoryview in between.
        array = np.frombuffer(self.bytes[start:stop].data, np.uint8)
        self._loan: weakref.ref[Any] = weakref.ref(array)
        return array

    @property
    def lent(self) -> bool:
        return self._loan() is not None

    @property
    def sharers(self) -> int:
        # Each view holds one reference to the lent array, and so does the call that counts them.
        return sys.getrefcount(self._loan()) - 1 if self.lent else 0


class TorchMemory(HostMemory):
    def __init__(self, size: int, device: Any) -> None:
        import torch  # It is optional, and slow to import.

        self.torch = torch
        try:
            self.bytes = torch.empty(size, dtype=torch.uint8, device=device or "cpu")
        except (AssertionError, RuntimeError, TypeError) as error:  # A CPU-only build asserts.
            cause = str(error).partition("\n")[0]
            raise Error(f"cannot allocate {size:,} bytes on {device!r}: {cause}") from error
        if self.bytes.is_meta:
            raise Error("the meta device has no memory to allocate")
        self.address = self.bytes.data_ptr()

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.bytes[start:stop].cpu().numpy()

    def write(self, start: int, values: np.ndarray) -> None:
        source = self.torch.from_numpy(values.view(np.uint8).copy())
        self.bytes[start : start + values.nbytes] = source

    def fill(self, start: int, stop: int, word: np.ndarray) -> None:
        self._words(start, stop, word).fill_(word.view(f"i{word.itemsize}").item())

    def holds(self, start: int, stop: int, word: np.ndarray) -> bool:
        lowest, highest = self._words(start, stop, word).aminmax()
        return lowest.item() == highest.item() == word.view(f"i{word.itemsize}").item()

    def typed(
        self, own: Array, dtype: DType, shape: Shape, strides: Sequence[int], offset: int
    ) -> Array:
        # Not a view, so that autograd treats it as it does a new tensor.
        tensor = own.new_empty(0, dtype=getattr(self.torch, dtype.name))
        start = own.storage_offset() // dtype.carrier.itemsize
        return tensor.set_(own.untyped_storage(), start + offset, shape, tuple(strides))

    def _words(self, start: int, stop: int, word: np.ndarray) -> Array:
        return self.bytes[start:stop].view(getattr(self.torch, f"int{8 * word.itemsize}"))

    def wait(self) -> None:
        if not self.bytes.is_cpu:
            self.torch.accelerator.synchronize(self.bytes.device)

    def lend(self, start: int, stop: int) -> Array:
        # DLPack gives the same memory a storage of its own, which dies with its last view.
        tensor = self.torch.from_dlpack(self.bytes[start:stop])
        self._loan = weakref.ref(tensor.untyped_storage())
        return tensor

    @property
    def sharers(self) -> int:
        storage = self._loan()
        if storage is None:
            return 0
        if not hasattr(self.torch._C, "_storage_Use_Count"):
            raise Error(f"PyTorch {self.torch.__version__} cannot count the views of a block")
        # Python's storage object is one user, and the base that the views refer to is another.
        return max(self.torch._C._storage_Use_Count(storage._cdata) - 2, 1)


def allocate(size: int, backend: str, device: Any) -> HostMemory:
    if backend == "torch":
        return TorchMemory(size, device)
    if backend != "numpy":
        raise Error(f"the backend must be 'numpy' or 'torch', which can be written to: {backend!r}")
    if str(device) not in ("None", "cpu"):
        raise Error(f"NumPy has no device {device!r}; pass backend='torch'")
    return HostMemory(size)
