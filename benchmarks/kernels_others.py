"""For kernels_scores.py: PyTorch's fused operations, compiled functions and a Pallas kernel."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

ALL_TYPES = "float32", "float16", "bfloat16"


class Subject(NamedTuple):
    """A kernel, with the arguments of `check_kernel`."""

    name: str
    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    inputs: dict[str, Any]
    sizes: dict[str, Any]
    options: Mapping[str, Any] = {"grad": True}
    dtypes: tuple[str, ...] = ALL_TYPES
    mutants: Mapping[str, Callable[..., Any]] = {}


def attention(q, k, v):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return scores.masked_fill(future, -math.inf).softmax(-1) @ v


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def standardized(x):
    centered = x.float() - x.float().mean(-1, keepdim=True)
    return centered * torch.rsqrt(centered.square().mean(-1, keepdim=True) + 1e-5)


def layer_norm(x, weight, bias):
    return (standardized(x) * weight + bias).to(x.dtype)


def group_norm(x, weight, bias):
    """In two groups."""
    normed = standardized(x.reshape(len(x), 2, -1)).reshape(x.shape)
    return (normed * weight[:, None] + bias[:, None]).to(x.dtype)


def gated_mlp(x, gate, up):
    return F.silu(x @ gate) * (x @ up)


def cross_entropy(logits, targets):
    return F.cross_entropy(logits, targets)


def random_targets(R, V):
    targets = torch.randint(V, (R,))
    targets[2::4] = -100
    return targets


def pallas_subjects() -> Iterator[Subject]:
    import jax
    from jax.experimental.pallas.ops.gpu import rms_norm as norms

    def reference(x, weight, bias):
        wide = x.astype("float32")
        normed = wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-5)
        return (normed * weight + bias).astype(x.dtype)

    yield Subject(
        "JAX's Pallas `rms_norm`",
        lambda *inputs: norms.rms_norm(*inputs, interpret=True),
        reference,
        {"x": "B R N", "weight": "N", "bias": "N"},
        {"B": [2], "R": 6, "N": 100},
        {"backend": "jax"},
        ("float32", "bfloat16"),
    )


def other_subjects() -> Iterator[Subject]:
    norm_inputs, norm_sizes = {"x": "R N", "weight": "N", "bias": "N"}, {"R": 24, "N": 200}
    yield Subject(
        "`scaled_dot_product_attention`",
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
        attention,
        {"q": "1 H*G S D", "k": "1 H S D", "v": "1 H S D"},
        {"H": 2, "G": 2, "S": 100, "D": [32, 64]},
    )
    yield Subject(
        "`F.layer_norm`",
        lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
        layer_norm,
        norm_inputs,
        norm_sizes,
    )
    yield Subject(
        "`F.rms_norm`",
        lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6),
        rms_norm,
        {"x": "R N", "weight": "N"},
        norm_sizes,
    )
    yield Subject(
        "`F.group_norm`",
        lambda x, weight, bias: F.group_norm(x, 2, weight, bias),
        group_norm,
        {"x": "B 2*C L", "weight": "2*C", "bias": "2*C"},
        {"B": 3, "C": 3, "L": 50},
    )
    compiled = {
        layer_norm: (norm_inputs, {"R": [24], "N": 200}),
        gated_mlp: ({"x": "R D", "gate": "D F", "up": "D F"}, {"R": 24, "D": [64], "F": [48]}),
        cross_entropy: ({"logits": "R V", "targets": random_targets}, {"R": [24], "V": 200}),
    }
    for function, (inputs, sizes) in compiled.items():
        name, kernel = f"`torch.compile`: {function.__name__}", torch.compile(function)
        yield Subject(name, kernel, function, inputs, sizes, dtypes=("bfloat16",))
    yield from pallas_subjects()
