"""Tensors inside NumPy's functions and ufuncs."""

import operator
from typing import Any

import numpy as np

from tensormatch.tensor.base import TensorBase, assemble
from tensormatch.tensor.frameworks import Framework, framework_of
from tensormatch.tensor.ops import contraction, rules, table
from tensormatch.tensor.ops.dispatch import Op, Rule, apply, data_of, writable

_FUNCTIONS: list[tuple[Rule, str, dict[str, Any], str]] = [
    (rules.reduces, "input=a dim dtype out keepdim", {}, "sum prod mean nansum nanprod nanmean"),
    (rules.reduces, "input=a dim dtype out ddof keepdim", {}, "std var nanstd nanvar"),
    (rules.reduces, "input=a dim out keepdim", {}, "all any ptp"),
    (rules.reduces, "input=a dim out overwrite_input keepdim", {}, "median nanmedian"),
    (rules.reduces, "input=a dim", {}, "count_nonzero average"),
    (rules.reduces, "input=x ord dim keepdim", {}, "linalg.norm"),
    (rules.reduces, "input=a dim out keepdim", {}, "min max amin amax nanmin nanmax"),
    (rules.reduces, "input=a dim out", {}, "argmin argmax nanargmin nanargmax"),
    (rules.along, "input=a dim dtype out", {}, "cumsum cumprod nancumsum nancumprod"),
    (rules.along, "input=a dim", {}, "sort argsort"),
    (rules.along, "input=a n dim", {}, "diff repeat"),
    (rules.along, "input=ary sections dim", {}, "split array_split"),
    (rules.along_several, "input=m dims=axis", {}, "flip"),
    (rules.along_several, "input=a shift dims=axis", {}, "roll"),
    (rules.keeps, "input=a", {}, "copy round around real imag nan_to_num pad tril triu astype"),
    (rules.keeps, "input=a", {}, "empty_like zeros_like ones_like full_like"),
    (rules.unifies, "input=a a_min a_max out", {}, "clip"),
    (rules.unifies, "input=a", {}, "isclose allclose copyto"),
    (rules.chooses, "input", {}, "where"),
    (rules.squeezes, "input=a dim", {}, "squeeze"),
    (rules.unsqueezes, "input=a dim", {}, "expand_dims"),
    (rules.stacks, "tensors=arrays dim out", {"dim": 0}, "stack"),
    (rules.concatenates, "tensors dim out", {"dim": 0}, "concatenate"),
    (rules.transposes, "input=a dim0=axis1 dim1=axis2", {}, "swapaxes"),
    (rules.permutes, "input=a dims", {}, "transpose"),
    (rules.moves, "input=a source destination", {}, "moveaxis"),
    (rules.diagonals, "input=a offset dim1=axis1 dim2=axis2", {"dim1": 0, "dim2": 1}, "diagonal"),
    (rules.gathers, "input=arr index=indices dim", {}, "take_along_axis"),
    (rules.selects, "input=a index=indices dim out", {}, "take"),
    (contraction.dots, "a b out", {}, "dot"),
    (contraction.tensordots, "a b dims", {"dims": 2}, "tensordot"),
    (contraction.einsums, "equation", {}, "einsum"),
]
_KNOWN = {
    operator.attrgetter(name)(np): Op(name, rule, None, parameters, **defaults)
    for rule, parameters, defaults, names in _FUNCTIONS
    for name in names.split()
}
_UFUNC_METHODS = {
    "__call__": Op("ufunc", rules.unifies),
    "reduce": Op("reduce", rules.reduces, None, "input dim", dim=0),
    "accumulate": Op("accumulate", rules.along, None, "input dim", dim=0),
}
_OPERATORS = {
    getattr(np, ufunc): name for name, ufunc in (table.ARITHMETIC | table.COMPARISONS).items()
}


def call_function(cls: type, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return _on_host(_KNOWN.get(function, table.UNKNOWN), cls, function, args, kwargs)


def call_ufunc(
    tensor: TensorBase, ufunc: Any, method: str, args: Any, kwargs: dict[str, Any]
) -> Any:
    cls, framework = type(tensor), framework_of(tensor._data)
    if method == "__call__" and ufunc in _OPERATORS and not kwargs:
        # This is also how `np.float32(2) * x` arrives, and x must keep its framework and gradient.
        op, function = (
            table.OPERATORS[_OPERATORS[ufunc]],
            vars(operator)[f"__{_OPERATORS[ufunc]}__"],
        )
        if framework.name == "numpy":
            return apply(op, args, {}, cls, ufunc)
        return apply(op, [_adopted(arg, framework) for arg in args], {}, cls, function)
    op = _UFUNC_METHODS.get(method, table.UNKNOWN) if ufunc.signature is None else table.UNKNOWN
    if ufunc is np.matmul and set(kwargs) <= {"out", "dtype"}:
        op = table.OPERATORS["matmul"]
    if method == "at":
        writable(args[0])
    return _on_host(op, cls, getattr(ufunc, method), args, kwargs)


def _on_host(op: Op, cls: type, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    options = {key: value if key == "out" else _in_numpy(value) for key, value in kwargs.items()}
    return apply(op, _in_numpy(args), options, cls, function)


def _in_numpy(value: Any) -> Any:
    if type(value) is tuple or type(value) is list:
        return type(value)(map(_in_numpy, value))
    if framework_of(data_of(value)).name == "numpy":
        return value
    if isinstance(value, TensorBase):
        return assemble(type(value), value.numpy(), value._names)
    return framework_of(value).to_numpy(value)


def _adopted(value: Any, framework: Framework) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if not value.ndim:
        return value.item()
    value = np.asarray(value)
    return framework.from_numpy(value) if framework.name == "torch" else framework.xp.asarray(value)
