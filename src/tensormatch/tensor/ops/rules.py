"""The name rule of each family of operations. See `Rule` for what one does."""

import math
import sys
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

from tensormatch.core import name_rules
from tensormatch.core.errors import Error
from tensormatch.core.names import (
    ArgumentError,
    Names,
    has_names,
    merge,
    position,
    positions,
    unify,
)
from tensormatch.tensor.ops.dispatch import Call, is_operand, names_of
from tensormatch.tensor.ops.portable import as_tuple


def unnamed(call: Call) -> None:
    """The rule of an operation without one. Its ``dim=`` or ``axis=`` may still be a name."""
    for keyword in ("dim", "dims", "axis", "axes"):
        given = call.kwargs.get(keyword)
        if any(isinstance(dim, str) for dim in as_tuple([given])):
            call.dims(call.names(), keyword)


def keeps(call: Call) -> Names:
    if call.kwargs:
        unnamed(call)
    return call.names()


def unifies(call: Call) -> Names:
    return reduce(unify, [names_of(operand) for operand in call.operands()], ())


def chooses(call: Call) -> Names | None:
    """``where``, which with only a condition lists indices."""
    return unifies(call) if len(call.args) + len(call.kwargs) > 1 else None


def fills_masked(call: Call) -> Names:
    names, mask = call.names(), call.names("mask")
    if len(mask) > len(names):
        raise Error(
            f"The rank of the mask, {len(mask)}, must be less than or equal to the tensor's, "
            f"{len(names)}"
        )
    return unify(names, mask)


def lists(call: Call) -> Names:
    """The operands must unify, but the result is a plain list of values."""
    unifies(call)
    return (None,)


def along(call: Call) -> Names:
    names = call.names()
    if call.get("dim") is not None or not call.foreign:
        call.dim(names)
    return names


def along_several(call: Call) -> Names:
    names = call.names()
    found = call.dims(names, "dims")
    if found is not None:
        call.set("dims", found)
    return names


def reduces(call: Call) -> Names:
    names = call.names()
    dims = None if isinstance(call.get("dim"), bool) else call.dims(names)  # std(x, unbiased)
    if call.get("keepdim"):
        return names
    return name_rules.without(names, dims) if dims else ()


def removes(call: Call) -> Names:
    names = call.names()
    return name_rules.without(names, (call.dim(names),))


def extremes(call: Call) -> Names:
    """A reduction with no value for an empty tensor. With two tensors, it is pointwise."""
    if len(call.operands()) > 1:
        return unifies(call)
    names, shape = reduces(call), call.get("input").shape
    dims = call.dims(call.names()) or range(len(shape))
    if shape and not math.prod([shape[at] for at in dims]):
        raise Error(f"{call.op.name} of an empty tensor, of shape {tuple(shape)}, is undefined")
    return names


def squeezes(call: Call) -> Names:
    names, shape = call.names(), call.get("input").shape
    dims = call.dims(names)
    ones = [at for at in range(len(names)) if shape[at] == 1 and (dims is None or at in dims)]
    return name_rules.without(names, ones)


def _inserted(call: Call, names: Names, operand: Any) -> Names:
    """A new dimension. Given only by its name, it goes first."""
    dim, name = call.get("dim"), call.get("name")
    if isinstance(dim, str):
        dim, name = 0, dim
    at = position((*names, None), dim)
    if not call.foreign:
        call.rewrite(operand, at)
    return name_rules.spliced(names, at, at, [name])


def unsqueezes(call: Call) -> Names | None:
    if isinstance(call.get("dim"), tuple | list):
        return None
    return _inserted(call, call.names(), call.get("input"))


def _joined(tensors: Any) -> Names:
    each = [names_of(tensor) for tensor in tensors]
    if not each:
        raise Error("There must be at least one tensor to join")
    if len({len(names) for names in each}) > 1:
        ranks = [len(names) for names in each]
        raise Error(f"The tensors to join must have same number of dimensions, not {ranks}")
    return reduce(unify, each)


def stacks(call: Call) -> Names:
    return _inserted(call, _joined(call.get("tensors")), call.get("tensors"))


def concatenates(call: Call) -> Names | None:
    tensors = call.get("tensors")
    if call.foreign:
        # NumPy flattens for axis=None, and PyTorch skips empty vectors, as caches start with.
        tensors = [each for each in tensors if getattr(each, "shape", None) != (0,)] or tensors
        if call.get("dim") is None:
            return None
    if any(not names_of(tensor) for tensor in tensors):
        raise Error("A zero-dimensional tensor cannot be concatenated; use stack")
    if tensors:
        call.dim(names_of(tensors[0]))
    return _joined(tensors)


def transposes(call: Call) -> Names:
    names = call.names()
    a, b = call.dim(names, "dim0"), call.dim(names, "dim1")
    return tuple([names[b if at == a else a if at == b else at] for at in range(len(names))])


def reverses(call: Call) -> Names:
    return call.names()[::-1]


def permutes(call: Call) -> Names:
    names = call.names()
    given = call.args[1:] or [call.get("dims")]
    if given[0] is None and call.foreign:
        return names[::-1]
    order = [names.index(dim) for dim in given if type(dim) is str and dim in names]
    if len(set(order)) < len(given):  # Anything but plain names, which are quicker to find.
        before, after = name_rules.around_ellipsis(given)
        order = list(positions(names, (*before, *(after or ()))))
        if after is not None:
            order[len(before) : len(before)] = [at for at in range(len(names)) if at not in order]
    if len(order) != len(names):
        raise Error(f"permute needs every dimension of Tensor{list(names)} or '...', not {given}")
    call.rewrite(call.get("input"), tuple(order))
    return tuple([names[at] for at in order])


def moves(call: Call) -> Names:
    names = call.names()
    source, target = call.dims(names, "source") or (), call.dims(names, "destination") or ()
    if len(source) != len(target):
        raise Error(f"movedim got {len(source)} sources and {len(target)} destinations")
    moved = list(name_rules.without(names, source))
    for to, at in sorted(zip(target, source, strict=True)):
        moved[to:to] = names[at : at + 1]
    return tuple(moved)


def expands(call: Call) -> Names:
    size = call.kwargs.pop("size", None) if not call.foreign else None
    if size is not None:
        call.args.append(size)
    names, sizes = call.names(), as_tuple(call.args[1:] or [call.get("size")])
    return (None,) * (len(sizes) - len(names)) + names


def expands_as(call: Call) -> Names:
    names = call.names()
    return (None,) * (len(call.names("other")) - len(names)) + names


def flattens(call: Call) -> Names:
    names, new = call.names(), call.get("out_dim")
    first, last = call.kwargs.get("dims", call.get("start_dim")), call.get("end_dim")
    if isinstance(first, tuple | list) or (isinstance(first, str) and " " in first):
        start, end = name_rules.consecutive(names, first)
        new = last if isinstance(last, str) else new
    else:
        start, end = position(names, first), position(names, last)
    call.rewrite(call.get("input"), start, end)
    return name_rules.flattened(names, start, end, new)


def unflattens(call: Call) -> Names:
    tensor, dim, names = call.get("input"), call.get("dim"), call.names()
    at, parts = position(names, dim), call.get("sizes")
    if not isinstance(parts, Iterable):
        raise ArgumentError(f"unflatten needs (name, size) pairs, not {parts}")
    parts = list(parts.items() if isinstance(parts, Mapping) else parts)
    unnamed_parts = has_names(names) and all(isinstance(size, int) for size in parts)
    if call.foreign or (unnamed_parts and _is_from_layer()):
        parts = [(None, size) for size in parts]
    result, sizes = name_rules.unflattened(names, tensor.shape, dim, parts)
    call.rewrite(tensor, at, sizes)
    return result


def _is_from_layer() -> bool:
    """``nn.Unflatten`` calls the method, and has no names to give."""
    caller = sys._getframe(4)  # Past the rule, `apply` and the method.
    return caller.f_globals.get("__name__", "").startswith("torch.nn.")


def diagonals(call: Call) -> Names:
    names = call.names()
    rest = name_rules.without(names, (call.dim(names, "dim1"), call.dim(names, "dim2")))
    return name_rules.spliced(rest, len(rest), len(rest), [call.kwargs.pop("outdim", None)])


def _indexed(call: Call, other: str) -> tuple[int, Names]:
    """The dimension, and the input's names unified with ``other``'s everywhere else."""
    names, given = call.names(), call.names(other)
    dim = call.dim(names)
    if len(given) != len(names):
        raise Error(f"{other} must have same number of dimensions as Tensor{list(names)}")
    return dim, tuple(
        [
            name if at == dim else merge(name, given[at], names, given)
            for at, name in enumerate(names)
        ]
    )


def _relabeled(names: Names, at: int, name: Names) -> Names:
    """A picked dimension takes the name of its indices, if they have one."""
    return name_rules.spliced(names, at, at + 1, name) if any(name) else names


def gathers(call: Call) -> Names | None:
    if call.foreign and call.get("dim") is None:
        return None
    dim, names = _indexed(call, "index")
    return _relabeled(names, dim, call.names("index")[dim : dim + 1])


def scatters(call: Call) -> Names:
    if is_operand(call.get("src")) and call.names("src"):
        _indexed(call, "src")
    _indexed(call, "index")
    return call.names()


def selects(call: Call) -> Names | None:
    names, index = call.names(), call.names("index")
    if call.foreign and call.get("dim") is None:
        return None
    dim = call.dim(names)
    return _relabeled(names, dim, index) if len(index) < 2 else None
