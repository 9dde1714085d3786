"""The right bytes, read as the wrong type or in the wrong order."""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from tensormatch.backends import view_of
from tensormatch.core.boxes import Box, extent
from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.core.view import ArrayView, Derived, Points, View
from tensormatch.explain.evidence import EVIDENCE_BITS, Evidence, guess
from tensormatch.explain.sample import abs_error
from tensormatch.report.findings import Cause

_TYPES = [
    DTYPES[name]
    for name in (
        *("float16", "bfloat16", "int16", "uint16", "float32", "int32", "uint32"),
        *("float64", "int64", "uint64", "int8", "uint8", "float8_e4m3fn", "float8_e5m2"),
    )
]


def reinterpreted(evidence: Evidence) -> Iterator[Cause | None]:
    """The bytes were swapped, or read as another type of the same width."""
    own = evidence.actual.dtype
    # Misreading changes nearly every float, but between signed and unsigned only some integers.
    likely = evidence.scrambled if own.grid else evidence.gross and len(evidence.anchors)
    if not likely or own.kind == "bool" or evidence.actual.quantization:
        return
    anchors, sample = evidence.anchors, evidence.sample
    carried, wanted = sample.carried[0][anchors], sample.expected[anchors]
    near = (
        np.minimum(sample.limit[anchors], sample.error[anchors] / 2)
        + sample.magnitude[anchors] / 64
    )

    def fits(dtype: DType, carriers: np.ndarray) -> bool:
        fitting = int(np.count_nonzero(abs(dtype.decode(carriers) - wanted) <= near))
        return 2 * fitting > len(near)

    if own.bits == 16 or (own.native and own.bits > 16):
        for dtype in dict.fromkeys([own, evidence.expected.dtype]):
            if dtype.bits == own.bits and fits(dtype, _swapped(dtype, carried)):
                text = "the bytes of each value are in the opposite order: big- for little-endian"
                cause = guess("reinterpreted", text, "actual.byteswap()", byteswap=True)
                yield _test(evidence, cause, evidence.actual.map(partial(_swapped, dtype), dtype))
    if own.kind == "complex":
        return
    values = own.decode(carried)
    for read_as in _misread_as(own, evidence.expected.dtype):
        # The misread values may have been converted since, which is undone first.
        words = carried if read_as is own else _encoded(read_as, values)
        if read_as is not own and np.count_nonzero(abs_error(read_as.decode(words) + 0.0, values)):
            continue
        for true in _as_wide(read_as):
            if fits(true, words.view(true.carrier)):
                converted = "" if read_as is own else f", and then converted to {own}"
                text = f"the bytes are {true}, but were read as {read_as}{converted}"
                fix = f"actual.to({read_as}).view({true})" if converted else f"actual.view({true})"
                cause = guess("reinterpreted", text, fix, stored=true.name, read_as=read_as.name)
                yield _test(
                    evidence, cause, _reread(evidence.actual, read_as, true), _lost(read_as, own)
                )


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


def _test(evidence: Evidence, cause: Cause, undone: View, lost: float = 0.0) -> Cause | None:
    dtype, criterion = undone.dtype, evidence.criterion
    if lost or dtype is not evidence.expected.dtype:
        rounding, step = (dtype.grid.rounding, dtype.grid.step) if dtype.grid else (0, 0)
        criterion = evidence.loosened(2 * rounding + lost, step)
    left = evidence.sample.errors_of(undone)
    return evidence.test(
        cause, left, [evidence.pair._replace(actual=undone)], criterion, needed=EVIDENCE_BITS / 2
    )


class _Resplit(Derived):
    """The bytes of a view with one axis, cut into values of another width."""

    def __init__(self, flat: View, dtype: DType) -> None:
        super().__init__(flat, (flat.size * flat.dtype.bits // dtype.bits,))
        self.dtype, self.gpu = dtype, False
        self.unit = max(flat.dtype.bits, dtype.bits)

    def block(self, box: Box) -> np.ndarray:
        per_source, per_target = self.unit // self.source.dtype.bits, self.unit // self.dtype.bits
        first, last = box[0].start // per_target, -(-box[0].stop // per_target)
        words = np.ascontiguousarray(
            self.source.read((slice(first * per_source, last * per_source),))
        )
        return words.view(self.dtype.carrier)[box[0].start - first * per_target :][: extent(box)[0]]

    def take(self, points: Points) -> np.ndarray:
        per_source, per_target = self.unit // self.source.dtype.bits, self.unit // self.dtype.bits
        unit, within = np.divmod(points[0], per_target)
        words = self.source.take(((unit[:, None] * per_source + np.arange(per_source)).ravel(),))
        return np.ascontiguousarray(words).view(self.dtype.carrier)[
            np.arange(len(unit)) * per_target + within
        ]


def other_width(evidence: Evidence) -> Iterator[Cause | None]:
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
            yield _test(evidence, cause, undone)
