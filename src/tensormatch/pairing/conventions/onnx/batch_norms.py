"""Folds the original's batch norms into their convolutions, where the ONNX model has done so."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from tensormatch.core.dtypes import DTYPES
from tensormatch.core.grouping import grouped
from tensormatch.core.paths import last_key, parent_of
from tensormatch.core.view import ArrayView, Combined, View
from tensormatch.pairing.conventions.aligned import Aligned
from tensormatch.pairing.maps.rules import Source
from tensormatch.pairing.maps.steps import computed

_EPSILON = 1e-5
"""PyTorch's default. Neither a checkpoint nor a folded model states the one that was used."""
_MAX_ULP = 4
_FLOAT32 = DTYPES["float32"]
_PARTS = ("weight", "bias", "running_mean", "running_var")


def fold_batch_norms(aligned: Aligned, convolutions: Sequence[str]) -> None:
    """``convolutions`` are the graph's, by their modules' paths and in running order."""
    stored, original = aligned.stored, aligned.original
    norms = [key.removesuffix(".running_var") for key in original if key.endswith(".running_var")]
    absent = [norm for norm in norms if all(f"{norm}.{part}" not in stored for part in _PARTS)]
    biased = [c for c in convolutions if f"{c}.bias" in stored and f"{c}.weight" in original]
    siblings = grouped(biased, parent_of)
    for parent, group in grouped(sorted(absent, key=_number), parent_of).items():
        for convolution, norm in _matched(siblings.get(parent, []), group):
            if _fold(original, convolution, norm):
                words = f"of the original with a batch norm folded in, at epsilon {_EPSILON}"
                aligned.changes[words] += 2
    for key in original:
        if key.endswith(".num_batches_tracked"):
            aligned.dispensable[key] = "counter that ONNX does not store"


def _number(module: str) -> int:
    digits = re.search(r"\d{1,9}$", module)
    return int(digits[0]) if digits else 0


def _matched(convolutions: list[str], norms: list[str]) -> Iterator[tuple[str, str]]:
    """Pair one module's children: in order if they are as many, and else by their numbers."""
    if len(convolutions) == len(norms):
        yield from zip(convolutions, norms, strict=True)
        return
    for norm in norms:
        is_in_sequential = last_key(norm).isdigit()
        number = _number(norm) - 1 if is_in_sequential else _number(norm)
        if len(found := [each for each in convolutions if _number(each) == number]) == 1:
            yield found[0], norm


@np.errstate(all="ignore")
def _fold(original: dict[str, View], convolution: str, norm: str) -> bool:
    """Replace both modules' tensors by the folded ones, unless they do not fit each other."""
    weight = original[f"{convolution}.weight"]
    keys = [f"{convolution}.bias", *(f"{norm}.{part}" for part in _PARTS)]
    vectors = [original[key] for key in keys if key in original]
    if any(view.dtype.kind != "float" or view.quantization for view in [weight, *vectors]):
        return False
    if any(view.shape != weight.shape[:1] for view in vectors):
        return False
    bias, gain, shift, mean, variance = (
        original.pop(key).values().astype(np.float32) if key in original else np.float32(default)
        for key, default in zip(keys, (0, 1, 0, 0, 1), strict=True)
    )
    scale = np.asarray(gain / np.sqrt(variance + np.float32(_EPSILON)))
    scales = ArrayView(scale.reshape(-1, *[1] * (len(weight.shape) - 1)), _FLOAT32)
    widened = computed(weight, Source("", dtype="float32"))
    product = Combined(widened, scales.broadcast(weight.shape), np.multiply)
    original[f"{convolution}.weight"] = product.replace(max_ulp=_MAX_ULP)
    term = np.asarray((bias - mean) * scale)
    largest = np.abs(term).max(initial=0, where=np.isfinite(term))
    total = ArrayView(term + shift, _FLOAT32)
    original[f"{convolution}.bias"] = total.replace(max_abs=_MAX_ULP * float(np.spacing(largest)))
    return True
