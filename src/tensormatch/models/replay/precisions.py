"""Chooses the arithmetic of the reference's runs, from the precision of the port."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from tensormatch.models.matching.precision import Precision
from tensormatch.models.replay.arithmetic import NUDGE, Arithmetic, coded_weight
from tensormatch.models.replay.rounds import Ways
from tensormatch.models.replay.running import Reference
from tensormatch.models.runtimes.torch_calls import float_type

HALF = torch.float16, torch.bfloat16

Twins = Mapping[Tensor, Tensor]
"""The port's tensor for each of the reference's weights and buffers that it has too."""


def ways_for(
    reference: Reference, precision: Precision, inputs: torch.dtype | None, twins: Twins
) -> Ways:
    """The search runs the reference as it is, with its float inputs in the type ``inputs``.

    A yardstick is the reference in the port's type, quantized as the port is. In float32 that
    would repeat the search exactly, so its values are nudged instead.
    """
    root = reference.root
    own, dtype = float_type(root) or inputs, getattr(torch, precision.dtype.name)
    search, quantized = Arithmetic(inputs), precision.quantized
    unrounded = partial(_unrounded, twins)
    exact = Arithmetic(torch.float32, unrounded, wide=True) if own in HALF else None
    if not (precision.is_half or quantized):
        narrower = partial(Tensor.to, dtype=dtype) if own not in (None, dtype) else None
        return Ways(search, [Arithmetic(dtype if narrower else inputs, narrower, nudge=NUDGE)])

    def narrowed(weight: Tensor) -> Tensor:
        if isinstance(weight, nn.Parameter):
            if quantized and weight not in reference.unquantized:
                weight = coded_weight(weight, quantized.bits)
            return weight.to(dtype)
        if weight in twins:
            return weight.to(twins[weight].dtype)
        return weight.to(dtype) if weight in statistics else weight

    # A batch norm's statistics need the type of its weights. A table of angles must keep its own.
    statistics = {b for m in root.modules() if m._parameters for b in m._buffers.values()}
    nudge = 0.0 if precision.is_half else NUDGE
    noisy = partial(Arithmetic, weights=narrowed, quantized=quantized, saved=precision.unit())
    direct = noisy(dtype, nudge=nudge)
    simulated = noisy(torch.float32, wide=True, nudge=2 * precision.unit())
    return Ways(search, [direct, simulated], exact)


def _unrounded(twins: Twins, weight: Tensor) -> Tensor:
    """In float32, and with the digits that it has lost if it is the port's weight, rounded."""
    twin = twins.get(weight, weight)
    if twin.dtype == weight.dtype:
        return weight.float()
    twin = twin.detach().to(weight.device)
    if not torch.equal(twin.to(weight.dtype), weight):
        return weight.float()
    return weight.float() + (twin.float() - weight.detach().float())
