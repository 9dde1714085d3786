"""Launches a Triton kernel and waits for its results."""

import threading
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl

from tensormatch.core.dtypes import DType, byte_table
from tensormatch.engine.gpu.geometry import Geometry
from tensormatch.engine.gpu.kernels import kernels
from tensormatch.engine.plan import Plan

_MOST_RESULTS = 1 << 16


class Operand(NamedTuple):
    tensor: torch.Tensor
    dtype: DType
    strides: tuple[int, ...]
    """In words, of which a complex value has two."""


def operand(tensor: torch.Tensor, dtype: DType) -> Operand:
    if dtype.kind == "complex":
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        return Operand(tensor, dtype, tensor.stride()[:-1])
    return Operand(tensor, dtype, tensor.stride())


@cache
def word_type(dtype: DType) -> torch.dtype:
    """The integer type as which the kernels load a value, or a part of a complex one."""
    if dtype.native and dtype.kind in ("int", "uint"):
        return getattr(torch, dtype.name)
    width = dtype.part.carrier.itemsize
    return torch.uint8 if width == 1 else getattr(torch, f"int{8 * width}")


class _Results(threading.local):
    """Pinned memory that kernels write to directly, which spares an allocation and a copy."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            pinned = torch.cuda.is_available()
            options = {"dtype": torch.float64, "device": "cpu", "pin_memory": pinned}
            self.tensor = torch.empty(_MOST_RESULTS, **options)
        self.array = self.tensor.numpy()


_results = _Results()


def run(
    name: str, operands: list[Operand], geometry: Geometry, plan: Plan, *first: Any
) -> np.ndarray:
    """Run one of the `Kernels` on the current stream. The results last until the next call."""
    device = operands[0].tensor.get_device()
    if device >= 0 and device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return run(name, operands, geometry, plan, *first)

    actual, expected, *mask = (
        (
            side.tensor.view(word_type(side.dtype)),
            _table(side.dtype, device) if side.dtype.needs_table else 0,
            strides,
        )
        for side, strides in zip(operands, geometry.strides, strict=True)
    )
    # A fused multiply-add rounds once, and so would move the limit.
    options: dict[str, Any] = {"num_warps": geometry.launch.warps, "enable_fp_fusion": False}
    if torch.version.hip is None:
        options["maxnreg"] = geometry.launch.registers
    compiled, limits = kernels(plan.traits), plan.limits
    rows, columns = geometry.tile
    getattr(compiled, name)[(geometry.programs,)](
        _results.tensor,
        *first,
        tensors=(geometry.shape, actual, expected, mask[0] if mask else ()),
        tiling=geometry.grid,
        run=geometry.run,
        screen_rtol=limits.screen_rtol,
        screen_atol=limits.screen_atol,
        gain=limits.gain,
        bias=limits.bias,
        rtol=limits.rtol,
        atol=limits.atol,
        max_ulp=limits.max_ulp,
        EQUAL_NAN=limits.equal_nan,
        UNDO=(limits.gain, limits.bias) != (1, 0),
        ROWS=rows,
        COLUMNS=columns,
        INDEX=tl.int64 if geometry.wide else tl.int32,
        VARIANT=compiled.variant,
        **options,
    )
    if device >= 0:
        torch.accelerator.current_stream(device).synchronize()
    return _results.array


@cache
def _table(dtype: DType, device: int) -> torch.Tensor:
    return torch.from_numpy(byte_table(dtype).astype(np.float32)).to(
        "cpu" if device < 0 else device
    )
