"""How precisely a port computes, which decides how much error rounding explains."""

from itertools import dropwhile, takewhile
from typing import NamedTuple

import numpy as np

from tensormatch.check.criteria.baseline import Rounding
from tensormatch.check.criteria.tolerances import sum_rounding
from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.core.sampling import sample_points
from tensormatch.core.view import View
from tensormatch.models.traces.samples import Sample
from tensormatch.models.traces.trace import COARSE, Quantized, Trace, Value

FLOAT32_ROUNDING = 2.0**-24
FILL = 9e3
"""Larger values may be a mask's."""
_UNITS = {
    "bfloat16": 2.0**-8,
    "float16": 2.0**-11,
    "float32": sum_rounding(DTYPES["float32"]),
    "float64": 2 * FLOAT32_ROUNDING,  # Such models often keep constants in float32.
}
_NORM_UNIT = 8 * FLOAT32_ROUNDING
"""A norm adds up few values and shares that error along a row. A wrong epsilon is about 2e-6."""
_STRAY = 5
"""Under autocast, far more than one value in this many has half precision."""
_VARIED = 48
"""This many different values do not lie on a narrow type's grid by chance."""


class Precision(NamedTuple):
    dtype: DType
    quantized: Quantized | None = None

    @property
    def is_half(self) -> bool:
        return self.dtype.bits == 16

    @property
    def noise(self) -> float:
        """About the relative error that one layer adds."""
        coded = 4 * 2.0**-self.quantized.bits if self.quantized else 0.0
        return max(_UNITS[self.dtype.name], coded)

    def unit(self, *types: DType, norm: bool = False) -> float:
        """The relative error that any value may have, if it is stored in these types."""
        dtype = coarsest(self.dtype, *types)
        return _NORM_UNIT if norm and dtype.name == "float32" else _UNITS[dtype.name]


FLOAT32 = Precision(DTYPES["float32"])


def coarsest(*types: DType | None) -> DType:
    """Of the float types in which models compute. It is float64 if there is none."""
    names = [dtype.part.name for dtype in types if dtype and dtype.part.name in _UNITS]
    return DTYPES[max(names, key=_UNITS.__getitem__, default="float64")]


def precision_of(trace: Trace, *others: DType | None) -> Precision:
    types = {value.view.dtype for value in trace.values}
    if trace.outputs is None:
        types.add(_type_before_dumping(trace))
    if not any(dtype and dtype.grid for dtype in (*types, *others)):
        types.add(DTYPES["float32"])
    return Precision(coarsest(*types, *others), trace.quantized)


def before_rounding(trace: Trace) -> list[Value]:
    """The values of a run up to the first that half precision or quantization may have reached."""
    values = trace.values
    halves = {value for value in values if value.view.dtype.grid and value.view.dtype.bits <= 16}
    if trace.outputs is None:  # A mapping has no order, so each value speaks for itself.
        return [value for value in values if not is_rounded(value.view)]
    # Without the flow, a cast may be hidden anywhere, unless the model hardly ever casts.
    if not trace.has_flow and (trace.quantized or _STRAY * len(halves) > len(values)):
        return []
    return list(takewhile(lambda value: not (value in halves or COARSE in value.sources), values))


def is_rounded(view: View) -> bool:
    """Whether it has half precision, or only values that half precision has."""
    if view.dtype.kind != "float" or not view.size:
        return False
    return view.dtype.bits <= 16 or _narrowest(_some_of(view)).bits == 16


def typical_size(view: View) -> float:
    """The size of most of the values, whatever a few large ones are."""
    if not (view.dtype.grid and view.size):
        return 0.0
    sizes = abs(_some_of(view))
    sizes = sizes[(sizes > 0) & (sizes < FILL)]
    return float(np.median(sizes)) if len(sizes) else 0.0


def rounding_at(expected: View, unit: float) -> Rounding:
    """A relative error of ``unit``, and as much of the typical size for the smaller values."""
    return Rounding(unit=unit, floor=unit * typical_size(expected))


@np.errstate(invalid="ignore")
def typical_error(actual: View, expected: View) -> float:
    """The standard deviation of most of the errors, whatever a few large ones are."""
    sizes = abs(_some_of(actual) - _some_of(expected))
    sizes = sizes[np.isfinite(sizes)]
    return float(np.quantile(sizes, 0.68)) if len(sizes) else 0.0


def _some_of(view: View) -> np.ndarray:
    if isinstance(view, Sample):
        carriers = view.carriers
    else:
        carriers = view.take(sample_points(view.shape, 256)) if view.shape else view.read().ravel()
    values = view.dtype.decode(carriers)
    return (abs(values) if view.dtype.kind == "complex" else values).astype(np.float64)


def _type_before_dumping(trace: Trace) -> DType:
    """NumPy has no bfloat16, so its values are mostly saved as float32.

    Under autocast, few of them have half precision. Embeddings, which come first, may have it in
    any arithmetic.
    """
    views = (value.view for value in trace.values if value.view.size >= _VARIED)
    samples = (_some_of(view) for view in views if view.dtype.kind == "float")
    found = [_narrowest(s) for s in samples if len(np.unique(s[s != s.round()])) >= _VARIED]
    computed = dropwhile(lambda dtype: dtype.bits == 16, found)
    halves = [dtype for dtype in computed if dtype.bits == 16]
    return max(halves or found, key=found.count, default=DTYPES["float64"])


def _narrowest(values: np.ndarray) -> DType:
    for dtype in map(DTYPES.__getitem__, _UNITS):
        if dtype.grid and np.array_equal(dtype.grid.round(values), values, equal_nan=True):
            return dtype
    return DTYPES["float64"]
