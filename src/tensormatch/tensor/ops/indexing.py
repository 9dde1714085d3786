"""Indexing: keys by name, and the names of what a key selects."""

import operator
from functools import reduce
from typing import Any

from tensormatch.core.errors import Error
from tensormatch.core.names import DimensionError, Names, distinct, position, unify
from tensormatch.tensor.base import TensorBase, assemble
from tensormatch.tensor.frameworks import framework_of
from tensormatch.tensor.ops.dispatch import Call, Op, apply, data_of, is_operand, names_of, writable
from tensormatch.tensor.ops.portable.shapes import in_range


def get(tensor: TensorBase, key: Any) -> Any:
    names, data = tensor._names, tensor._data
    if isinstance(key, dict):
        key = _positional(names, key)
    parts, framework = key if type(key) is tuple else (key,), framework_of(data)
    plain = [part for part in parts if type(part) is int or type(part) is slice]
    if len(plain) < len(parts) or len(parts) > len(names) or framework.name == "jax":
        return apply(_GET, (tensor, key), {}, type(tensor), operator.getitem)
    # Integers and slices are most keys, and need none of the work below.
    kept = [name for at, name in enumerate(names) if at >= len(parts) or type(parts[at]) is slice]
    return assemble(type(tensor), framework.operand(data)[(*parts, ...)], tuple(kept))


def put(tensor: TensorBase, key: Any, value: Any) -> None:
    writable(tensor)
    apply(_PUT, (tensor, key, value), {}, type(tensor), operator.setitem)


def indexes(call: Call) -> Names | None:
    """The name rule of ``x[key]``, which also turns a key by name into one by position."""
    tensor, key = call.args[:2]
    names = names_of(tensor)
    if isinstance(key, dict):
        key = call.args[1] = _positional(names, key)
    elif isinstance(key, list) and names_of(key) != (None,):
        return None  # PyTorch reads a nested list as a tuple, and NumPy as an array.
    parts = key if isinstance(key, tuple) else (key,)
    framework = framework_of(data_of(tensor)).name
    if framework == "jax":
        _check_bounds(parts, tensor.shape)
        call.args[1] = parts  # JAX takes a list only inside a tuple.
    elif framework == "numpy" and not any(part is ... for part in parts):
        call.args[1] = (*parts, ...)  # A single value is then a view too, as in PyTorch.
    if any(isinstance(part, str) for part in parts):
        raise Error(f"a name is not an index: write x[{{{key!r}: 0}}]")
    if any(isinstance(part, bool) or (_is_mask(part) and not names_of(part)) for part in parts):
        return None
    return _selected(names, parts, integers_are_arrays=framework != "torch")


def assigns(call: Call) -> None:
    """The name rule of ``x[key] = value``: the value's names must match the region's."""
    region = indexes(call)
    if region is not None:
        unify(region, names_of(call.args[2]))


_GET, _PUT = Op("getitem", indexes), Op("setitem", assigns)


def _positional(names: Names, key: dict[Any, Any]) -> tuple[Any, ...]:
    parts: list[Any] = [None] * len(names)
    for dim, index in key.items():
        at = position(names, dim)
        if not names or parts[at] is not None:
            raise Error(f"a dimension appears more than once in {list(key)}, or does not exist")
        if type(index) is not int and _span(index) != 1:
            raise Error("an index by name is an integer, a slice, or an array for one dimension")
        parts[at] = index
    return tuple([slice(None) if part is None else part for part in parts])


def _selected(names: Names, parts: tuple[Any, ...], integers_are_arrays: bool) -> Names:
    """The names of the dimensions that an index selects.

    Index arrays broadcast together, and their dimensions stay in place if they are adjacent. NumPy
    and JAX count integers among the arrays to decide that, whereas PyTorch applies them first.
    """
    spare = _spare(len(names), parts)
    result: list[str | None] = []
    arrays: list[Names] = []
    covered: list[str | None] = []
    runs: list[int] = []
    at, in_run = 0, False
    for part in parts:
        own = names[at : at + (spare if part is ... else _span(part))]
        at += len(own)
        if part is None or part is ... or isinstance(part, slice):
            result += [None] if part is None else own
            in_run = in_run and part is ... and not own and not integers_are_arrays
            continue
        given = names_of(part)
        if _is_mask(part):
            unified = unify(own, given)
            given = unified if len(unified) == 1 else (None,)
        if given:
            arrays.append(given)
            covered += own
        if (given or integers_are_arrays) and not in_run:
            runs.append(len(result))
            in_run = True
    if arrays:
        new = reduce(unify, arrays)
        if new == (None,) and len(covered) == 1:  # A plain list of positions keeps the name.
            new = tuple(covered)
        place = runs[0] if len(runs) == 1 else 0
        result[place:place] = new
    return distinct((*result, *names[at:]))


def _spare(rank: int, parts: tuple[Any, ...]) -> int:
    """The number of dimensions that an Ellipsis covers."""
    spare = rank - sum([_span(part) for part in parts])
    if spare < 0:
        raise DimensionError(f"too many indices for a tensor of {rank} dimensions")
    return spare


def _span(part: Any) -> int:
    if part is None or part is ... or isinstance(part, bool):
        return 0
    return len(names_of(part)) if _is_mask(part) else 1


def _is_mask(part: Any) -> bool:
    if isinstance(part, list | tuple):
        return bool(part) and (isinstance(part[0], bool) or _is_mask(part[0]))
    return is_operand(part) and str(data_of(part).dtype) in ("bool", "torch.bool", "torch.uint8")


def _check_bounds(parts: tuple[Any, ...], shape: tuple[int, ...]) -> None:
    at, spare = 0, _spare(len(shape), parts)
    for part in parts:
        if _span(part) and not isinstance(part, slice | str) and not _is_mask(part):
            in_range(data_of(part), shape[at])
        at += spare if part is ... else _span(part)
