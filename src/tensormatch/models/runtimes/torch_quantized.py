"""Tells from its weights whether a PyTorch module is quantized, and how finely."""

from collections.abc import Iterator, Mapping
from itertools import chain

import torch
from torch import Tensor, nn

from tensormatch.backends.members import is_wrapper
from tensormatch.models.runtimes.torch_calls import is_computable, is_dense, modules_of
from tensormatch.models.traces.trace import Quantized

_SAMPLED = 4096


def quantization_of(root: nn.Module) -> Quantized | None:
    """That of its coarsest weight."""
    found = [each for module in root.modules() for each in _quantizations(module)]
    if not found:
        return None
    bits, inputs, everything = zip(*found, strict=True)
    return Quantized(min(bits), any(inputs), any(everything))


def unquantized_weights(
    reference: nn.Module, port: nn.Module, partners: Mapping[str, str]
) -> frozenset[Tensor]:
    """The reference's parameters that the port keeps as floats in every module that has them."""
    theirs = modules_of(port)
    kept: dict[Tensor, bool] = {}
    for path, module in modules_of(reference).items():
        for name, weight in module.named_parameters(recurse=False):
            is_kept = path in partners and _keeps_as_floats(theirs[partners[path]], module, name)
            kept[weight] = is_kept and kept.get(weight, True)
    return frozenset(filter(kept.get, kept))


def _keeps_as_floats(port: nn.Module, reference: nn.Module, name: str) -> bool:
    """Whether a module has this weight as floats, and no codes that it may use instead."""
    weight = port._parameters.get(name)
    if weight is None or not (is_dense(weight) and is_computable(weight.dtype)):
        return False
    return quantization_of(port) is None or quantization_of(reference) is not None


def holds_codes(module: nn.Module) -> bool:
    """Whether it is quantized itself, whatever its submodules are."""
    return any(_quantizations(module))


def _quantizations(module: nn.Module) -> Iterator[Quantized]:
    home = type(module).__module__
    if home.startswith("torch.ao.nn") and ".quantized" in home:
        yield Quantized(8, inputs=True, everything=type(module).__name__ == "Quantize")
    for weight in chain(module.parameters(recurse=False), module.buffers(recurse=False)):
        for codes in _inner(weight):
            if bits := _bits(codes, weight):
                scales_inputs = any("act" in name and held for name, held in _plain(weight))
                yield Quantized(bits, inputs=scales_inputs)


def _plain(weight: Tensor) -> list[tuple[str, object]]:
    return [(name, held) for name, held in vars(weight).items() if not isinstance(held, Tensor)]


def _inner(tensor: Tensor) -> Iterator[Tensor]:
    if not is_wrapper(tensor):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        yield from _inner(getattr(tensor, name))


def _bits(codes: Tensor, weight: Tensor) -> int | None:
    """The bits of an integer type with as much noise, or ``None`` if these are no codes."""
    if nn.parameter.is_lazy(codes) or codes.ndim < 2 or codes.is_meta or codes.is_quantized:
        return None
    if codes.is_floating_point():
        return 6 if codes.itemsize == 1 else None
    if codes.dtype not in (torch.int8, torch.uint8):
        return 4 if is_wrapper(weight) and codes.numel() * 8 == weight.numel() else None
    levels = len(codes.flatten()[:_SAMPLED].unique())
    if levels <= 3:  # A mask.
        return None
    return 4 if levels <= 16 or codes.numel() * 2 == weight.numel() else 8
