"""For kernels_scores.py: Liger-Kernel's Triton kernels, and one-line mutants of them.

A mutant is made as the benchmark runs, by one replacement in the source of the installed module.
"""

import importlib.util
import itertools
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from kernels_others import (
    ALL_TYPES,
    Subject,
    cross_entropy,
    group_norm,
    layer_norm,
    random_targets,
    rms_norm,
)

INTERPRETED = triton.knobs.runtime.interpret
DTYPES = ALL_TYPES[:2] if INTERPRETED else ALL_TYPES
"""Triton's interpreter truncates to bfloat16, where a GPU rounds."""

Mutation = tuple[str, str]
"""Text in a module, and what replaces its first occurrence."""

MUTATIONS: dict[str, dict[str, Mutation]] = {
    "rms_norm": {
        "divides by the block": ("axis=0) / n_cols", "axis=0) / BLOCK_SIZE"),
        "epsilon outside the root": (
            "rsqrt(mean_square + eps)",
            "1 / (tl.sqrt(mean_square) + eps)",
        ),
        "no mask on a load": ("x_base + col_offsets, mask=mask, other=0)", "x_base + col_offsets)"),
        "no mask on a store": ("Y_row, mask=mask)", "Y_row)"),
        "overwrites the weight's gradient": ("dW_row += dY_row", "dW_row = 0 * dW_row + dY_row"),
    },
    "layer_norm": {
        "padding in the variance": ("tl.where(mask, X_centered, 0.0)", "X_centered"),
        "no epsilon": ("var + tl.cast(eps, tl.float32)", "var"),
        "a term of the gradient missing": ("(x_hat * c1 + c2)", "(x_hat * c1)"),
        "mask one too long": ("col_offsets < n_cols", "col_offsets <= n_cols"),
    },
    "softmax": {
        "pads with zeros": ('other=-float("inf")', "other=0.0"),
        "no maximum": ("tl.exp(x - m)", "tl.exp(x.to(tl.float32))"),
        "maximum at least zero": (
            "m = tl.max(x, axis=0)",
            "m = tl.maximum(tl.max(x, axis=0), 0.0)",
        ),
        "base two": ("e = tl.exp(x - m)", "e = tl.exp2(x - m)"),
    },
    "swiglu": {
        "mask one too short": ("col_offsets < n_cols", "col_offsets < n_cols - 1"),
        "wrong slope": ("silu_a * (1 - sig_a) + sig_a", "silu_a * (1 - sig_a) + silu_a"),
        "sigmoid that overflows": ("tl.sigmoid(a_row)", "tl.exp(a_row) / (1 + tl.exp(a_row))"),
    },
    "geglu": {
        "a digit of a constant": ("0.044715 * a_cubed", "0.047715 * a_cubed"),
        "a factor of the gradient": ("3 * 0.044715 * a_row", "2 * 0.044715 * a_row"),
        "a step in bfloat16": (
            "= tanh(tanh_arg)",
            "= tanh(tanh_arg).to(tl.bfloat16).to(tl.float32)",
        ),
    },
    "rope": {
        "wrong sign": ("q_tile_1 * cos_row - q_tile_2", "q_tile_1 * cos_row + q_tile_2"),
        "half of the padded width": ("q_offsets + (rd // 2)", "q_offsets + (pad_rd // 2)"),
        "position from the batch": ("cos_row_idx = pid % sl", "cos_row_idx = pid // bs"),
        "assumes a contiguous table": ("cos = cos.contiguous()", "pass"),
    },
    "cross_entropy": {
        "pads with zeros": ('other=float("-inf")', "other=0.0"),
        "maximum starts at zero": ('m = float("-inf")', "m = 0.0"),
        "ignored rows keep their logits": (
            "X_offsets, 0.0, mask=X_offsets < n_cols)",
            "X_offsets, 0.0, mask=X_offsets < 0)",
        ),
    },
    "kl_div": {
        "no mask on a load": ("gt_ptr + offsets, mask=mask, other=0.0)", "gt_ptr + offsets)"),
        "epsilon too large": ("tl.maximum(y_true, eps)", "tl.maximum(y_true, 1e-3)"),
    },
    "fused_add_rms_norm": {
        "residual in half precision": (
            "X_row + R_row",
            "X_row + R_row.to(tl.bfloat16).to(tl.float32)",
        ),
        "no epsilon": ("rsqrt(mean_square + eps)", "rsqrt(mean_square)"),
    },
    "relu_squared": {
        "gradient of the square": ("dy_row * 2 * relu_x", "dy_row * 2 * x_row"),
        "no mask on a store": ("y_row, mask=mask)", "y_row)"),
    },
}

_scratch = tempfile.TemporaryDirectory()
_numbers = itertools.count()


@cache
def load(name: str, mutation: Mutation | None) -> ModuleType:
    """A module of Liger's, with one replacement. Triton reads a kernel's source from its file."""
    source = Path(importlib.util.find_spec(f"liger_kernel.ops.{name}").origin).read_text("utf-8")
    if mutation is not None:
        assert mutation[0] in source, f"this version's {name}.py lacks {mutation[0]!r}"
        source = source.replace(*mutation, 1)
    if INTERPRETED:  # There, a float argument is Python's own.
        source = source.replace("gate_multiplier.to(tl.float32)", "gate_multiplier")
    path = Path(_scratch.name, f"{name}_{next(_numbers)}.py")
    path.write_text(source, "utf-8")
    specification = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    if INTERPRETED:  # The interpreter has no libdevice.
        module.rsqrt, module.tanh = lambda x: tl.rsqrt(x), _interpreted_tanh
    return module


def _interpreted_tanh(x: Any) -> Any:
    return tl.tensor(type(x.handle)(np.tanh(x.handle.data), x.handle.dtype), x.type)


def subject(
    name: str, call: Callable[..., Any], reference: Any, inputs: Any, sizes: Any
) -> Subject:
    """``call`` takes the module, and then the inputs."""

    def bound(mutation: Mutation | None) -> Callable[..., Any]:
        return lambda *arguments: call(load(name, mutation), *arguments)

    mutants = {label: bound(mutation) for label, mutation in MUTATIONS.get(name, {}).items()}
    return Subject(
        f"Liger `{name}`", bound(None), reference, inputs, sizes, dtypes=DTYPES, mutants=mutants
    )


def rope(q, k, cos, sin):
    def rotated(x):
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    return rotated(q), rotated(k)


def angles(S, P):
    return (torch.arange(S)[:, None] * 1e4 ** (-torch.arange(P) / P)).repeat(1, 2)[None]


def liger_subjects() -> Iterator[Subject]:
    """Kernels that reuse the memory of their inputs get copies, as a model would give them."""
    rows = {"R": 6, "N": 100}
    yield subject(
        "rms_norm",
        lambda ops, x, weight: ops.LigerRMSNormFunction.apply(x, weight, 1e-6),
        rms_norm,
        {"x": "R N", "weight": "N"},
        rows,
    )
    yield subject(
        "layer_norm",
        lambda ops, *inputs: ops.LigerLayerNormFunction.apply(*inputs, 1e-5),
        layer_norm,
        {"x": "R N", "weight": "N", "bias": "N"},
        rows,
    )
    yield subject(
        "fused_add_rms_norm",
        lambda ops, *inputs: ops.LigerFusedAddRMSNormFunction.apply(*inputs, 1e-6),
        lambda x, residual, weight: (rms_norm(x + residual, weight), x + residual),
        {"x": "R N", "residual": "R N", "weight": "N"},
        rows,
    )
    yield subject(
        "softmax",
        lambda ops, x: ops.LigerSoftmaxFunction.apply(x),
        lambda x: x.softmax(-1),
        {"x": "R N"},
        rows,
    )
    yield subject(
        "swiglu",
        lambda ops, gate, up: ops.LigerSiLUMulFunction.apply(gate.clone(), up.clone()),
        lambda gate, up: F.silu(gate) * up,
        {"gate": "R N", "up": "R N"},
        rows,
    )
    yield subject(
        "geglu",
        lambda ops, gate, up: ops.LigerGELUMulFunction.apply(gate.clone(), up.clone()),
        lambda gate, up: F.gelu(gate, approximate="tanh") * up,
        {"gate": "R N", "up": "R N"},
        rows,
    )
    yield subject(
        "relu_squared",
        lambda ops, x: ops.LigerReLUSquaredFunction.apply(x),
        lambda x: x.relu().square(),
        {"x": "R N"},
        rows,
    )
    yield subject(
        "rope",
        lambda ops, q, k, cos, sin: ops.LigerRopeFunction.apply(q.clone(), k.clone(), cos, sin),
        rope,
        {
            "q": "B 2*H S 2*P",
            "k": "B H S 2*P",
            "cos": lambda S, P, dtype: angles(S, P).cos().to(dtype),
            "sin": lambda S, P, dtype: angles(S, P).sin().to(dtype),
        },
        {"B": [2], "H": [2], "S": 3, "P": 16},
    )
    yield subject(
        "cross_entropy",
        lambda ops, logits, targets: ops.LigerCrossEntropyFunction.apply(
            logits.contiguous().clone(), targets, None
        )[0],
        cross_entropy,
        {"logits": "R V", "targets": random_targets},
        {"R": 6, "V": 100},
    )
    yield subject(
        "kl_div",
        lambda ops, *inputs: ops.LigerKLDivLossFunction.apply(*inputs),
        lambda predicted, wanted: F.kl_div(predicted, wanted, reduction="batchmean").float(),
        {"predicted": "R V", "wanted": lambda R, V, dtype: torch.randn(R, V).softmax(-1).to(dtype)},
        {"R": 6, "V": 100},
    )


def liger_faults() -> Iterator[Subject]:
    """Kernels that are wrong as they are released."""
    yield subject(
        "group_norm",
        lambda ops, x, w, bias: ops.LigerGroupNormFunction.apply(x, w, bias, len(w), 2, 1e-5),
        group_norm,
        {"x": "B 2*C L", "weight": "2*C", "bias": "2*C"},
        {"B": 2, "C": 2, "L": 50},
    )._replace(name="Liger `group_norm`, for a mean far from zero", dtypes=("float32",))
    yield subject(
        "cross_entropy",
        lambda ops, logits, targets: ops.LigerCrossEntropyFunction.apply(
            logits.clone(), targets, None
        )[0],
        cross_entropy,
        {"logits": "R V", "targets": random_targets},
        {"R": 6, "V": 100},
    )._replace(name="Liger `cross_entropy`, for transposed logits", dtypes=("float32",), mutants={})
