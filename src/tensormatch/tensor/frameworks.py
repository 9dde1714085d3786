"""The little that differs between the frameworks whose arrays a `Tensor` can hold."""

import sys
from typing import Any, Literal

import numpy as np

from tensormatch.core.boxes import row_major_strides
from tensormatch.core.view import View

Placement = Literal["host", "pinned", "device"]


class Framework:
    """NumPy, and the defaults for the others."""

    name = "numpy"

    def operand(self, data: Any) -> Any:
        return data

    def strides(self, data: Any) -> tuple[int, ...] | None:
        return tuple([stride // (data.itemsize or 1) for stride in data.strides])

    def placement(self, data: Any) -> Placement:
        return "host"

    def address(self, data: Any) -> int | None:
        return data.__array_interface__["data"][0]


class Lazy(Framework):
    def operand(self, data: Any) -> Any:
        return np.array(data.read().view(data.dtype.to_numpy()))

    def strides(self, data: Any) -> tuple[int, ...] | None:
        return data.strides

    def placement(self, data: Any) -> Placement:
        return "host" if data.device == "cpu" else "device"

    def address(self, data: Any) -> int | None:
        return None if data.data is None else framework_of(data.data).address(data.data)


class Torch(Framework):
    name = "torch"

    def strides(self, data: Any) -> tuple[int, ...] | None:
        return data.stride()

    def placement(self, data: Any) -> Placement:
        return "device" if not data.is_cpu else "pinned" if data.is_pinned() else "host"

    def address(self, data: Any) -> int | None:
        return data.data_ptr()


class Jax(Framework):
    name = "jax"

    def strides(self, data: Any) -> tuple[int, ...] | None:
        return row_major_strides(data.shape)

    def placement(self, data: Any) -> Placement:
        return "host" if all(d.platform == "cpu" for d in data.devices()) else "device"

    def address(self, data: Any) -> int | None:
        return data.unsafe_buffer_pointer()


def framework_of(data: Any) -> Framework:
    if isinstance(data, View):
        return Lazy()
    if isinstance(data, getattr(sys.modules.get("torch"), "Tensor", ())):
        return Torch()
    if isinstance(data, getattr(sys.modules.get("jax"), "Array", ())):
        return Jax()
    return Framework()
