"""The right bytes, read as the wrong type or in the wrong order."""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from tensormatch.backends import view_of
from tensormatch.core.boxes import Box, extent
from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.core.view import ArrayView, Derived, Points, View
from tensormatch.explain.claims import EVIDENCE_BITS, Claim, guess
from tensormatch.explain.evidence import Evidence
from tensormatch.explain.sample import Rounding, abs_error
from tensormatch.report.findings import Cause

_TYPES = [
    DTYPES[name]
    for name in (
        *("float16", "bfloat16", "int16", "uint16", "float32", "int32", "uint32"),
        *("float64", "int64", "uint64", "int8", "uint8", "float8_e4m3fn", "float8_e5m2"),
    )
]


def reinterpreted(evidence: Evidence) -> Iterator[Claim]:
    """The bytes were swapped, or read as another type of the same width."""
    own = evidence.actual.dtype
    if own.kind == "bool" or evidence.actual.quantization:
        return
    # Misreading changes nearly every float, but between signed and unsigned only some integers.
    if evidence.scrambled if own.grid else evidence.has_large_errors:
        anchors = _Anchors(evidence)
        yield from _byteswapped(evidence, anchors)
        if own.kind != "complex":
            yield from _misread(evidence, anchors)


class _Anchors:
    """The bits of a few mismatches, on which each way of reading them is tried first."""

    def __init__(self, evidence: Evidence) -> None:
        sample, at = evidence.sample, evidence.anchors
        self.carried, self.wanted = sample.carried[0][at], sample.expected[at]
        # The tolerance is left out: it would take any tiny value for any other.
        self.near = np.minimum(sample.magnitude[at] / 8, sample.error[at] / 2)

    def fit(self, dtype: DType, carriers: np.ndarray) -> bool:
        """Whether most of ``carriers``, read as ``dtype``, give the expected values."""
        fitting = int(np.count_nonzero(abs(dtype.decode(carriers) - self.wanted) <= self.near))
        return 2 * fitting > len(self.near)


def _byteswapped(evidence: Evidence, anchors: _Anchors) -> Iterator[Claim]:
    own = evidence.actual.dtype
    if own.bits < 16 or not (own.native or own.bits == 16):
        return
    for dtype in dict.fromkeys([own, evidence.expected.dtype]):
        if dtype.bits == own.bits and anchors.fit(dtype, _swapped(dtype, anchors.carried)):
            text = "the bytes of each value are in the opposite order: big- for little-endian"
            cause = guess("reinterpreted", text, "actual.byteswap()", byteswap=True)
            yield _claim(evidence, cause, evidence.actual.map(partial(_swapped, dtype), dtype))


def _misread(evidence: Evidence, anchors: _Anchors) -> Iterator[Claim]:
    own = evidence.actual.dtype
    values = own.decode(anchors.carried)
    for read_as in _misread_as(own, evidence.expected.dtype):
        # The misread values may have been converted since, which is undone first.
        words = anchors.carried if read_as is own else _encoded(read_as, values)
        if read_as is not own and np.count_nonzero(abs_error(read_as.decode(words) + 0.0, values)):
            continue
        for true in _as_wide(read_as):
            if anchors.fit(true, words.view(true.carrier)):
                converted = "" if read_as is own else f", and then converted to {own}"
                text = f"the bytes are {true}, but were read as {read_as}{converted}"
                fix = f"actual.to({read_as}).view({true})" if converted else f"actual.view({true})"
                cause = guess("reinterpreted", text, fix, stored=true.name, read_as=read_as.name)
                undone = _reread(evidence.actual, read_as, true)
                yield _claim(evidence, cause, undone, _lost(read_as, own))


def _lost(read_as: DType, own: DType) -> float:
    """The relative error of a float32 whose bits, as an int32, were converted to float32."""
    return 2.0**-16 if read_as.bits == 32 and not read_as.grid and own.name == "float32" else 0.0


@cache
def _as_wide(dtype: DType) -> list[DType]:
    return [other for other in _TYPES if other.bits == dtype.bits and other is not dtype]


@cache
def _misread_as(own: DType, expected: DType) -> list[DType]:
    likely = own, *(t for t in _TYPES if t.bits in (16, 32, expected.bits) or "int8" in t.name)
    return list(dict.fromkeys(likely))


def _swapped(dtype: DType, carried: np.ndarray) -> np.ndarray:
    return carried.byteswap().view(dtype.carrier)


def _encoded(dtype: DType, values: np.ndarray) -> np.ndarray:
    """``values`` in the storage type of ``dtype``. Those that it cannot hold come out arbitrary."""
    if dtype.native:
        return values.astype(dtype.carrier)
    if dtype.bits == 16:
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    table = dtype.decode(np.arange(256, dtype=np.uint8))
    order = table.argsort().astype(np.uint8)
    return order[np.minimum(table[order].searchsorted(values), 255)]


def _reread(actual: View, read_as: DType, true: DType) -> View:
    """``actual`` converted back to ``read_as``, with its bytes then read as ``true``."""
    own, data = actual.dtype, actual.data
    if read_as is own and isinstance(data, np.ndarray) and data.dtype.isnative:
        return ArrayView(data.view(true.carrier), true)
    if read_as is own and actual.gpu and data is not None:
        import torch

        return view_of(data.view(getattr(torch, true.name))) or actual

    @np.errstate(all="ignore")
    def undo(carried: np.ndarray) -> np.ndarray:
        words = carried if read_as is own else _encoded(read_as, own.decode(carried))
        return words.view(true.carrier)

    return actual.map(undo, true)


def _claim(evidence: Evidence, cause: Cause, undone: View, lost: float = 0.0) -> Claim:
    checks, values = [evidence.pair._replace(actual=undone)], evidence.sample.of(undone)
    claim = Claim(evidence, cause, checks, values, needed=EVIDENCE_BITS / 2)
    if lost or undone.dtype is not evidence.expected.dtype:
        grid = undone.dtype.grid
        claim.rounding = Rounding(grid.rounding + lost, grid.step) if grid else Rounding(lost)
    return claim


class _Resplit(Derived):
    """The bytes of a view with one axis, cut into values of another width."""

    def __init__(self, flat: View, dtype: DType) -> None:
        super().__init__(flat, (flat.size * flat.dtype.bits // dtype.bits,))
        self.dtype, self.gpu = dtype, False
        # A unit is one value of the wider type. It holds this many values of each type.
        unit = max(flat.dtype.bits, dtype.bits)
        self.per_source, self.per_target = unit // flat.dtype.bits, unit // dtype.bits

    def block(self, box: Box) -> np.ndarray:
        first, skipped = divmod(box[0].start, self.per_target)
        last = -(-box[0].stop // self.per_target)
        words = self.source.read((slice(first * self.per_source, last * self.per_source),))
        return self._cut(words)[skipped : skipped + extent(box)[0]]

    def take(self, points: Points) -> np.ndarray:
        units, within = np.divmod(points[0], self.per_target)
        sources = units[:, None] * self.per_source + np.arange(self.per_source)
        values = self._cut(self.source.take((sources.ravel(),)))
        return values[np.arange(len(units)) * self.per_target + within]

    def _cut(self, words: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(words).view(self.dtype.carrier)


def other_width(evidence: Evidence) -> Iterator[Claim]:
    """Actual has another number of values, because its bytes were cut to the wrong width."""
    stored = evidence.stored
    own, bits = stored.dtype, stored.size * stored.dtype.bits
    if own.bits not in (8, 16, 32, 64) or stored.quantization or stored.size == evidence.size:
        return
    for true in sorted(_TYPES, key=lambda dtype: dtype is not evidence.expected.dtype):
        if true.bits * evidence.size == bits:
            undone = _Resplit(stored.reshape((stored.size,)), true).reshape(evidence.shape)
            text, fix = f"the bytes are {true}, but were read as {own}", f"actual.view({true})"
            cause = guess("reinterpreted", text, fix, stored=true.name, read_as=own.name)
            yield _claim(evidence, cause, undone)
