"""Kernels for `check_kernel`, each right when ``bug`` is None, with the clues to its bugs."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F


class Kernel(NamedTuple):
    run: Callable
    reference: Callable
    inputs: dict[str, Any]
    sizes: dict[str, Any]
    options: dict[str, Any]
    bugs: dict[str, str | None]
    """For each bug, one of the first two clues, as ``kind``, ``kind input`` or ``kind axis``."""


KERNELS: list[Kernel] = []


def kernel(reference, inputs, sizes, bugs, **options):
    def register(run):
        KERNELS.append(Kernel(run, reference, inputs, sizes, options, bugs))
        return run

    return register


def tiles(length, tile):
    return [slice(start, min(start + tile, length)) for start in range(0, length, tile)]


@kernel(
    lambda x, w, b: F.layer_norm(x, w.shape, w, b),
    {"x": "R N", "w": "N", "b": "N"},
    {"R": 20, "N": 96},
    {"one_pass_variance": "values", "unbiased": None, "narrow_mean": "precision"},
    dtype=["float32", "bfloat16"],
)
def layer_norm(x, w, b, bug=None):
    wide = x.float()
    mean = wide.mean(-1, keepdim=True)
    centered = wide - mean
    variance = centered.square().mean(-1, keepdim=True)
    if bug == "one_pass_variance":
        variance = wide.square().mean(-1, keepdim=True) - mean * mean
    elif bug == "unbiased":
        variance = variance * x.shape[1] / max(x.shape[1] - 1, 1)
    elif bug == "narrow_mean":
        centered = centered.half().float()
    return (centered * (variance + 1e-5).rsqrt() * w.float() + b.float()).to(x.dtype)


@kernel(
    lambda x: x.softmax(-1),
    {"x": "R N"},
    {"R": 8, "N": 128},
    {"no_peak": "values", "pads_with_zeros": "size N", "peak_starts_at_zero": None},
    dtype="float16",
)
def softmax(x, bug=None):
    wide = F.pad(
        x.float(), (0, -x.shape[1] % 32), value=0 if bug == "pads_with_zeros" else -math.inf
    )
    peak = 0 if bug == "no_peak" else wide.amax(-1, keepdim=True)
    if bug == "peak_starts_at_zero":
        wide, peak = wide.half(), peak.clamp(min=0).half()
    weights = (wide - peak).exp()
    return (weights / weights.sum(-1, keepdim=True))[:, : x.shape[1]].to(x.dtype)


@kernel(
    lambda x: x.cumsum(-1),
    {"x": "R N"},
    {"R": 4, "N": 300},
    {"drops_carry": "size N", "carries_one_tile": "size N", "exclusive": "ignored x"},
    dtype=["float32", "bfloat16"],
)
def cumsum(x, bug=None):
    out, carry = torch.empty_like(x), 0
    for part in tiles(x.shape[1], 64):
        local = x[:, part].float().cumsum(-1)
        out[:, part] = local + carry - (x[:, part] if bug == "exclusive" else 0)
        if bug != "drops_carry":
            carry = local[:, -1:] + (0 if bug == "carries_one_tile" else carry)
    return out


def causal_conv_reference(x, w):
    return F.silu(F.conv1d(F.pad(x, (w.shape[1] - 1, 0)), w[:, None], groups=len(w)))


@kernel(
    causal_conv_reference,
    {"x": "B C T", "w": "C W"},
    {"B": 2, "C": 6, "T": 40, "W": [4, 2, 3]},
    {"looks_ahead": "leaked x", "wraps_around": "leaked x", "flips_taps": None},
    dtype="bfloat16",
    grad=True,
)
def causal_conv(x, w, bug=None):
    width, length = w.shape[1], x.shape[2]
    padded = F.pad(x.float(), (width - 2, 1) if bug == "looks_ahead" else (width - 1, 0))
    if bug == "wraps_around":
        padded = x.float()[..., torch.arange(1 - width, length) % length]
    taps = w.float().flip(1) if bug == "flips_taps" else w.float()
    total = sum(padded[..., at : at + length] * taps[:, at, None] for at in range(width))
    return F.silu(total).to(x.dtype)


@kernel(F.gelu, {"x": "N"}, {"N": 1000}, {"tanh_form": None}, dtype=["float32", "float16"])
def gelu(x, bug=None):
    wide = x.float()
    if bug == "tanh_form":
        return F.gelu(wide, approximate="tanh").to(x.dtype)
    return (wide / 2 * (1 + (wide / math.sqrt(2)).erf())).to(x.dtype)


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up, bug):
        ctx.save_for_backward(gate, up)
        ctx.bug = bug
        return (F.silu(gate.float()) * up.float()).to(gate.dtype)

    @staticmethod
    def backward(ctx, upstream):
        gate, up = (saved.float() for saved in ctx.saved_tensors)
        if ctx.bug == "ignores_upstream_strides":
            upstream = upstream.as_strided(upstream.shape, (upstream.shape[1], 1))
        sigmoid = gate.sigmoid()
        slope = sigmoid * (1 + gate * (1 - sigmoid) * (ctx.bug != "wrong_slope"))
        up_gradient = torch.empty_like(ctx.saved_tensors[1])
        rows = len(gate) // 4 * 4 if ctx.bug == "skips_last_rows" else len(gate)
        up_gradient[:rows] = (upstream * gate * sigmoid)[:rows]
        return (upstream * up * slope).to(upstream.dtype), up_gradient, None


@kernel(
    lambda gate, up: F.silu(gate) * up,
    {"gate": "R N", "up": "R N"},
    {"R": 8, "N": 40},
    {
        "wrong_slope": "gradient gate",
        "skips_last_rows": "unwritten",
        "ignores_upstream_strides": "layout",
    },
    dtype="bfloat16",
    grad=True,
)
def swiglu(gate, up, bug=None):
    return SwiGLU.apply(gate, up, bug)


@kernel(
    lambda rows, index, total: total.index_add_(0, index, rows),
    {"rows": "T D", "index": lambda T, V: torch.randint(V, (T,)), "total": "V D"},
    {"T": 50, "V": 12, "D": 24},
    {"last_write_wins": "ignored rows", "index_ignores_strides": "layout index"},
    mutates="total",
)
def scatter_add(rows, index, total, bug=None):
    if bug == "index_ignores_strides":
        index = index.as_strided(index.shape, (1,)).clamp(max=len(total) - 1)
    if bug == "last_write_wins":
        total[index] += rows
    else:
        total += F.one_hot(index, len(total)).T.to(rows.dtype) @ rows


@kernel(
    lambda x: x.argmax(-1),
    {"x": "R N"},
    {"R": 40, "N": 500},
    {"index_within_tile": "size N", "compares_in_float8": None, "starts_at_zero": "values"},
    dtype="bfloat16",
)
def argmax(x, bug=None):
    """The last of equal values, where the reference takes the first."""
    if bug == "compares_in_float8":
        x = x.float().to(torch.float8_e4m3fn).float()
    elif bug == "starts_at_zero":
        x = x.clamp(min=0)
    found = x.shape[1] - 1 - x.flip(-1).argmax(-1)
    return found % 128 if bug == "index_within_tile" else found


@kernel(
    lambda x: tuple(x.sort(stable=True)),
    {"x": "R N"},
    {"R": [3], "N": [400]},
    {"repeats_tied_indices": None},
    dtype="bfloat16",
)
def sort(x, bug=None):
    values, indices = x.flip(-1).sort(stable=True)
    indices = x.shape[1] - 1 - indices
    if bug == "repeats_tied_indices":
        indices = indices.gather(1, torch.searchsorted(values.contiguous(), values.contiguous()))
    return values, indices


def to_int8_reference(x):
    scale = x.float().abs().amax(-1, keepdim=True) / 127
    return (x.float() / scale).round().to(torch.int8), scale


@kernel(
    to_int8_reference,
    {"x": "R N"},
    {"R": 32, "N": 256},
    {"truncates": None, "narrow_quotient": None, "rounds_up_early": None},
    dtype="bfloat16",
)
def to_int8(x, bug=None):
    peak = x.float().abs().amax(-1, keepdim=True)
    codes = x.float() * (127 / peak)
    if bug == "narrow_quotient":
        codes = codes.bfloat16().float()
    half = {"truncates": 0, "rounds_up_early": 0.51}.get(bug, 0.5)
    return (codes + half * codes.sign()).to(torch.int8), peak / 127


def routing_reference(x, router):
    scores, experts = (x @ router).topk(2)
    return {"weights": scores.float().softmax(-1), "experts": experts}


@kernel(
    routing_reference,
    {"x": "T D", "router": "D E+1"},
    {"T": [60], "D": [32], "E": 15},
    {"skips_last_expert": "ignored router"},
    dtype="bfloat16",
)
def routing(x, router, bug=None):
    """It rounds two partial sums, so it flips other near ties than the reference does."""
    half = len(router) // 2
    scores = (x[:, :half].float() @ router[:half].float()).to(x.dtype).float()
    scores = (scores + x[:, half:].float() @ router[half:].float()).to(x.dtype).float()
    if bug == "skips_last_expert" and scores.shape[1] > 2:
        scores = scores[:, :-1]
    scores, experts = scores.topk(2)
    return {"weights": scores.softmax(-1), "experts": experts}


def unpacked(packed, swapped=False):
    halves = [packed & 15, packed >> 4]
    return torch.stack(halves[::-1] if swapped else halves, -1).flatten(-2).float() - 8


@kernel(
    lambda x, packed, scale: x @ (unpacked(packed).to(x.dtype) * scale[:, None]).T,
    {
        "x": "M 2*K",
        "packed": lambda N, K: torch.randint(256, (N, K), dtype=torch.uint8),
        "scale": "N",
    },
    {"M": 5, "K": 64, "N": 24},
    {"swaps_nibbles": None, "first_scale": "ignored scale"},
    dtype="float16",
)
def int4_matmul(x, packed, scale, bug=None):
    total = x.float() @ unpacked(packed, bug == "swaps_nibbles").T
    return (total * (scale[0] if bug == "first_scale" else scale).float()).to(x.dtype)


def scan_reference(gate, x):
    state, states = torch.zeros_like(x[0]), []
    for decay, value in zip(gate.sigmoid(), x, strict=True):
        states.append(state := decay * state + value)
    return torch.stack(states)


@kernel(
    scan_reference,
    {"gate": "T D", "x": "T D"},
    {"T": 24, "D": 16},
    {"resets_each_chunk": "size T"},
)
def linear_scan(gate, x, bug=None):
    """In log-depth, by doubling."""
    decay, total, step = gate.sigmoid(), x, 1
    if bug == "resets_each_chunk":
        decay = decay * (torch.arange(len(x)) % 16 != 0)[:, None]
    while step < len(x):
        total = torch.cat([total[:step], total[step:] + decay[step:] * total[:-step]])
        decay = torch.cat([decay[:step], decay[step:] * decay[:-step]])
        step *= 2
    return total


def adam_reference(weight, gradient, mean, square, rate):
    mean.lerp_(gradient, 0.1)
    square.lerp_(gradient * gradient, 0.001)
    weight -= rate * mean / (square.sqrt() + 1e-8)


@kernel(
    adam_reference,
    {"weight": "N", "gradient": "N", "mean": "N", "square": lambda N: torch.rand(N), "rate": 0.01},
    {"N": 500},
    {"stale_mean": None, "writes_past_the_end": "out_of_bounds mean", "clears": "mutated gradient"},
    mutates=["weight", "mean", "square"],
)
def adam(weight, gradient, mean, square, rate, bug=None):
    new_mean = 0.9 * mean + 0.1 * gradient
    square.copy_(0.999 * square + 0.001 * gradient * gradient)
    weight -= rate * (mean if bug == "stale_mean" else new_mean) / (square.sqrt() + 1e-8)
    if bug == "writes_past_the_end":
        mean.as_strided([-(-len(mean) // 4) * 4], mean.stride()).mul_(0.9)
    mean.copy_(new_mean)
    if bug == "clears":
        gradient.zero_()


@kernel(
    lambda x: x.amax(-1),
    {"x": "R N"},
    {"R": 16, "N": 64},
    {"reads_past_the_end": "out_of_bounds x", "writes_past_the_end": "out_of_bounds"},
    dtype="bfloat16",
    grad=True,
)
def row_max(x, bug=None):
    """Its gradient goes to one of equal values, where the reference shares it out."""
    found = x.gather(1, x.argmax(-1, keepdim=True))[:, 0]
    if bug == "reads_past_the_end" and x.shape[1] % 8:  # As on a GPU, the maximum skips NaN.
        beyond = x.detach().as_strided([1], [1], x.storage_offset() + len(x) * x.stride(0))
        found = torch.fmax(found, beyond)
    elif bug == "writes_past_the_end":
        torch.empty(len(x)).as_strided([-(-len(x) // 8) * 8], [1]).zero_()
    return found


@kernel(
    lambda x: x.sum(),
    {"x": "N"},
    {"N": 3000},
    {"narrow_partial_sums": "precision", "skips_last_value": None},
    dtype=["float32", "float64"],
)
def total(x, bug=None):
    parts = [x[part].sum() for part in tiles(len(x) - (bug == "skips_last_value"), 256)]
    return (
        sum((part.half() if bug == "narrow_partial_sums" else part).to(x.dtype) for part in parts)
        + x[0] * 0
    )


def rms_norm_in_numpy(x, weight):
    wide = x.astype(np.float32)
    return (wide / np.sqrt(np.mean(wide * wide, -1, keepdims=True) + 1e-6) * weight).astype(x.dtype)


@kernel(
    rms_norm_in_numpy,
    {"x": "R N", "weight": "N"},
    {"R": 32, "N": 50},
    {"short_grid": "unwritten", "flat_memory": "layout x", "widens": None},
    backend="numpy",
    dtype=["float16", "float32"],
)
def numpy_rms_norm(x, weight, bug=None):
    if bug == "flat_memory":
        x = x.ravel("K").reshape(x.shape)
    out = np.empty(x.shape, np.float64 if bug == "widens" else x.dtype)
    for rows in tiles(len(x) // 8 * 8 if bug == "short_grid" else len(x), 8):
        wide = x[rows].astype(np.float32)
        squares = np.einsum("rn,rn->r", wide, wide)[:, None]
        out[rows] = wide * weight * (squares / x.shape[1] + 1e-6) ** -0.5
    return out


@kernel(
    lambda x, taps: np.convolve(x, taps),
    {"x": "N", "taps": "K"},
    {"N": 200, "K": 9},
    {"circular": "leaked x"},
    backend="numpy",
    dtype=["float64", "float32"],
)
def fft_convolution(x, taps, bug=None):
    length = len(x) + len(taps) - 1
    size = max(len(x), len(taps)) if bug == "circular" else length
    product = np.fft.irfft(np.fft.rfft(x, size) * np.fft.rfft(taps, size), size)
    return np.resize(product, length).astype(x.dtype)


def log_softmax_in_jax(x):
    return jax.nn.log_softmax(x.astype(jnp.float32)).astype(x.dtype)


@kernel(
    log_softmax_in_jax,
    {"x": "R N"},
    {"R": [6], "N": [24]},
    {"no_peak": "values", "detached_total": "gradient x"},
    backend="jax",
    dtype="bfloat16",
    grad=True,
)
def jax_log_softmax(x, bug=None):
    return _log_softmax(x, bug)


@jax.jit(static_argnums=1)
def _log_softmax(x, bug):
    wide = x.astype(jnp.float32)
    shifted = wide - (0 if bug == "no_peak" else jax.lax.stop_gradient(wide.max(-1, keepdims=True)))
    total = jnp.log(jnp.exp(shifted).sum(-1, keepdims=True))
    return (shifted - (jax.lax.stop_gradient(total) if bug == "detached_total" else total)).astype(
        x.dtype
    )


def decayed_sum_in_jax(x):
    def step(state, value):
        state = 0.9 * state + value.astype(jnp.float32)
        return state, state.astype(x.dtype)

    return jax.lax.scan(step, jnp.zeros(x.shape[1:], jnp.float32), x)[1]


@kernel(
    decayed_sum_in_jax,
    {"x": "T D"},
    {"T": [20, 3], "D": [8]},
    {"sees_the_future": "leaked x", "narrow_product": "precision"},
    backend="jax",
)
def jax_decayed_sum(x, bug=None):
    lag = np.arange(len(x))[:, None] - np.arange(len(x))
    weights = np.where(lag >= -(bug == "sees_the_future"), 0.9**lag, 0).astype(np.float32)
    return jnp.dot(weights, x.astype(jnp.bfloat16) if bug == "narrow_product" else x)


@kernel(
    lambda q, k, v: F.scaled_dot_product_attention(*(x.float() for x in (q, k, v))).to(q.dtype),
    {"q": "S D", "k": "T D", "v": "T D"},
    {"S": 20, "T": 48, "D": [32]},
    {"attends_to_padding": "size T"},
    dtype=["bfloat16", "float16"],
)
def attention(q, k, v, bug=None):
    """It rounds the scaled queries and the weights, as Triton's tutorials do."""
    scaled = (q.float() / math.sqrt(q.shape[1])).to(q.dtype)
    fill = 0 if bug == "attends_to_padding" else -math.inf
    scores = F.pad(scaled.float() @ k.float().T, (0, -len(k) % 16), value=fill)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    total = weights[:, : len(v)].to(q.dtype).float() @ v.float()
    return (total / weights.sum(-1, keepdim=True)).to(q.dtype)


class Clamp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bug):
        ctx.inside = (x.abs() <= 7) | (bug == "passes_through")
        return x.clamp(-7, 7)

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.inside, None


@kernel(lambda x: x.clamp(-7, 7), {"x": "N"}, {"N": 300}, {"passes_through": "values"}, grad=True)
def clamp(x, bug=None):
    return Clamp.apply(x, bug)
