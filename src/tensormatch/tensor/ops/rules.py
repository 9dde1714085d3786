"""The name rules: for each family of operations, the names that its result gets.

A rule is a function of a `Call`; see `Rule`. The first paragraph of its docstring is shown to users
in the docstring of every operation that follows it.
"""

import math
import sys
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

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
from tensormatch.tensor import name_rules
from tensormatch.tensor.ops.dispatch import Call, is_operand, names_of
from tensormatch.tensor.ops.portable import as_tuple


def unnamed(call: Call) -> None:
    """The result has no names.

    This is also the rule of any function without one, where ``dim=`` or ``axis=`` may be a name.
    """
    for keyword in ("dim", "dims", "axis", "axes"):
        given = call.kwargs.get(keyword)
        if any(isinstance(dim, str) for dim in as_tuple([given])):
            call.dims(call.names(), keyword)


def keeps(call: Call) -> Names:
    """The result keeps the input's names."""
    if call.kwargs:
        unnamed(call)
    return call.names()


def unifies(call: Call) -> Names:
    """The operands' names are lined up at the right, and must match where both are given."""
    return reduce(unify, [names_of(operand) for operand in call.operands()], ())


def chooses(call: Call) -> Names | None:
    """The names of the condition and both values are lined up at the right, and must match.

    With only a condition, ``where`` lists indices, which have no names.
    """
    return unifies(call) if len(call.args) + len(call.kwargs) > 1 else None


def fills_masked(call: Call) -> Names:
    """The names of the input and the mask are lined up at the right, and must match."""
    names, mask = call.names(), call.names("mask")
    if len(mask) > len(names):
        raise Error(
            f"The rank of the mask, {len(mask)}, must be less than or equal to the tensor's, "
            f"{len(names)}"
        )
    return unify(names, mask)


def lists(call: Call) -> Names:
    """The operands' names must match, lined up at the right, but the result has none."""
    unifies(call)
    return (None,)


def along(call: Call) -> Names:
    """``dim`` may be a name. The result keeps the input's names."""
    names = call.names()
    if call.get("dim") is not None or not call.foreign:
        call.dim(names)
    return names


def along_several(call: Call) -> Names:
    """``dims`` may be names. The result keeps the input's names."""
    names = call.names()
    found = call.dims(names, "dims")
    if found is not None:
        call.set("dims", found)
    return names


def reduces(call: Call) -> Names:
    """``dim`` may be names. Reduced dimensions lose their names, unless ``keepdim`` is set."""
    names = call.names()
    dims = None if isinstance(call.get("dim"), bool) else call.dims(names)  # std(x, unbiased)
    if dims == () and not call.foreign:
        # To PyTorch an empty list means every dimension, except in these two, where it means none.
        if call.op.name in ("all", "any"):
            return names
        call.set("dim", None)
    if call.get("keepdim"):
        return names
    return name_rules.without(names, dims) if dims else ()


def removes(call: Call) -> Names:
    """``dim`` may be a name. That dimension is removed, and the others keep their names."""
    names = call.names()
    return name_rules.without(names, (call.dim(names),))


def extremes(call: Call) -> Names:
    """``dim`` may be names. Reduced dimensions lose their names, unless ``keepdim`` is set.

    An empty tensor has no extreme. With a second tensor, ``min`` and ``max`` are pointwise.
    """
    if len(call.operands()) > 1:
        return unifies(call)
    names, shape = reduces(call), call.get("input").shape
    dims = call.dims(call.names()) or range(len(shape))
    if shape and not math.prod([shape[at] for at in dims]):
        raise Error(f"{call.op.name} of an empty tensor, of shape {tuple(shape)}, is undefined")
    return names


def squeezes(call: Call) -> Names:
    """``dim`` may be given by name. The remaining dimensions keep their names."""
    names, shape = call.names(), call.get("input").shape
    dims = call.dims(names)
    ones = [at for at in range(len(names)) if shape[at] == 1 and (dims is None or at in dims)]
    return name_rules.without(names, ones)


def _inserted(call: Call, names: Names, operand: Any) -> Names:
    """Add the name of a new dimension. One that is given only by its name goes first."""
    dim, name = call.get("dim"), call.get("name")
    if isinstance(dim, str):
        dim, name = 0, dim
    at = position((*names, None), dim)
    if not call.foreign:
        call.rewrite(operand, at)
    return name_rules.spliced(names, at, at, [name])


def unsqueezes(call: Call) -> Names | None:
    """The new dimension is called ``name``. A name as ``dim`` names it, and puts it first."""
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
    """The tensors' names must match. The new dimension is named as in `unsqueeze`."""
    return _inserted(call, _joined(call.get("tensors")), call.get("tensors"))


def concatenates(call: Call) -> Names | None:
    """``dim`` may be a name. The tensors' names must match, and the result has them."""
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
    """Dimensions may be given by name, and names move with their dimensions."""
    names = call.names()
    a, b = call.dim(names, "dim0"), call.dim(names, "dim1")
    return tuple([names[b if at == a else a if at == b else at] for at in range(len(names))])


def reverses(call: Call) -> Names:
    """The names are reversed with the dimensions."""
    return call.names()[::-1]


def permutes(call: Call) -> Names:
    """Dimensions may be given by name, and names move with their dimensions."""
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
    """Dimensions may be given by name, and names move with their dimensions."""
    names = call.names()
    source, target = call.dims(names, "source") or (), call.dims(names, "destination") or ()
    if len(source) != len(target):
        raise Error(f"movedim got {len(source)} sources and {len(target)} destinations")
    moved = list(name_rules.without(names, source))
    for to, at in sorted(zip(target, source, strict=True)):
        moved[to:to] = names[at : at + 1]
    return tuple(moved)


def expands(call: Call) -> Names:
    """The input's names are kept, and new leading dimensions have none."""
    size = call.kwargs.pop("size", None) if not call.foreign else None
    if size is not None:
        call.args.append(size)
    names, sizes = call.names(), as_tuple(call.args[1:] or [call.get("size")])
    return (None,) * (len(sizes) - len(names)) + names


def expands_as(call: Call) -> Names:
    """The input's names are kept, and new leading dimensions have none."""
    names = call.names()
    return (None,) * (len(call.names("other")) - len(names)) + names


def flattens(call: Call) -> Names:
    """Dimensions may be given by name. The merged one is called ``out_dim``."""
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
    """``dim`` may be a name. The new dimensions take their names from ``sizes``."""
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
    """Whether the caller is ``nn.Unflatten``, which has no names to give the new dimensions."""
    caller = sys._getframe(4)  # Past the rule, `apply` and the method.
    return caller.f_globals.get("__name__", "").startswith("torch.nn.")


def diagonals(call: Call) -> Names:
    """Dimensions may be given by name. The new last one is called ``outdim``."""
    names = call.names()
    rest = name_rules.without(names, (call.dim(names, "dim1"), call.dim(names, "dim2")))
    return name_rules.spliced(rest, len(rest), len(rest), [call.kwargs.pop("outdim", None)])


def _indexed(call: Call, other: str) -> tuple[int, Names]:
    """Find the indexed dimension, and unify the input's names with ``other``'s on the rest."""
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
    """``dim`` may be a name. It takes the index's name there, if any; other names must match."""
    if call.foreign and call.get("dim") is None:
        return None
    dim, names = _indexed(call, "index")
    return _relabeled(names, dim, call.names("index")[dim : dim + 1])


def scatters(call: Call) -> Names:
    """``dim`` may be a name. The input's names are kept, and must match the others' elsewhere."""
    if is_operand(call.get("src")) and call.names("src"):
        _indexed(call, "src")
    _indexed(call, "index")
    return call.names()


def selects(call: Call) -> Names | None:
    """``dim`` may be a name. It takes the index's name, if the index has one."""
    names, index = call.names(), call.names("index")
    if call.foreign and call.get("dim") is None:
        return None
    dim = call.dim(names)
    return _relabeled(names, dim, index) if len(index) < 2 else None
