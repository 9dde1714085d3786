"""What dimension names are, how one is looked up, and how two lists of them combine."""

import operator
from collections.abc import Iterable
from typing import Any

from tensormatch.core.errors import Error

Names = tuple[str | None, ...]
"""One entry for each dimension: its name, or ``None``."""

NameSpec = str | Iterable[str | None] | None
"""Names as users give them: a sequence, one string to split at spaces, or ``None`` for none."""

MAX_NAMED_DIMS = 64


class ArgumentError(Error, TypeError):
    """A name or a dimension was given as the wrong kind of value."""


class DimensionError(Error, IndexError):
    """A position that the tensor does not have."""


def parse_names(names: NameSpec, ndim: int) -> Names:
    """Validated names for ``ndim`` dimensions. A string is split at spaces."""
    if names is None:
        return (None,) * ndim
    parsed = tuple([parse_name(name) for name in split_names(names)])
    if len(parsed) != ndim:
        raise Error(
            f"Number of names ({len(parsed)}) and number of dimensions ({ndim}) do not match: "
            f"{list(parsed)}"
        )
    if ndim > MAX_NAMED_DIMS and has_names(parsed):
        raise Error(f"Named tensors only support up to {MAX_NAMED_DIMS} dims, not {ndim}")
    return distinct(parsed)


def split_names(names: Any) -> tuple[Any, ...]:
    if isinstance(names, str):
        return tuple(names.split())
    # A set would label the dimensions in an order that changes from run to run.
    if isinstance(names, set | frozenset) or not isinstance(names, Iterable):
        raise ArgumentError(f"names must be a string or a sequence of names, not {names!r}")
    return tuple(names)


def parse_name(name: object) -> str | None:
    if name is None:
        return None
    if not isinstance(name, str):
        raise ArgumentError(f"a name is a string or None, not {name!r}")
    if name == "*":
        return None
    if not (name.isidentifier() and name.isascii()):
        raise Error(
            f"Invalid name {name!r}: a valid identifier contains only letters, digits and "
            "underscores, and does not start with a digit"
        )
    return str(name)


def has_names(names: Names) -> bool:
    return names.count(None) < len(names)


def distinct(names: Names) -> Names:
    """``names``, unless one of them repeats."""
    for name in names:
        if name is not None and names.count(name) > 1:
            raise Error(
                f"Cannot make a tensor with duplicate names: {name!r} repeats in {list(names)}"
            )
    return names


def position(names: Names, dim: Any) -> int:
    """Where a dimension, given by name or by integer, lies. Never negative."""
    if dim is None or (isinstance(dim, str) and dim == "*"):
        raise Error(f"Please look up dimensions by name or position, not by None, in {list(names)}")
    if isinstance(dim, str):
        if dim not in names:
            raise Error(f"Name {dim!r} not found in Tensor{list(names)}")
        return names.index(dim)
    if not isinstance(dim, int):
        if not hasattr(dim, "__index__"):
            raise ArgumentError(f"a dimension is a name or an integer, not {dim!r}")
        dim = operator.index(dim)
    rank = len(names) or 1  # As in PyTorch, a scalar answers to 0 and -1.
    if not -rank <= dim < rank:
        raise DimensionError(f"Dimension out of range: expected {-rank} to {rank - 1}, got {dim}")
    return dim % rank


def positions(names: Names, dims: Any) -> tuple[int, ...]:
    """Like `position`, for one dimension or several. A string is split at spaces."""
    if isinstance(dims, str):
        dims = dims.split() or [dims]
    elif not isinstance(dims, tuple | list | range):
        dims = [dims]
    found = tuple([position(names, dim) for dim in dims])
    if len({isinstance(dim, str) for dim in dims}) > 1:
        raise ArgumentError(f"dimensions are all names or all integers, not {list(dims)}")
    if len(set(found)) < len(found):
        raise Error(f"a dimension appears more than once in {list(dims)}")
    return found


def unify(left: Names, right: Names) -> Names:
    """The names after broadcasting, which lines both lists up at their right ends."""
    if left == right or not right or left[-len(right) :] == right:
        return left
    if not left or right[-len(left) :] == left:
        return right
    rank = max(len(left), len(right))
    a, b = (None,) * (rank - len(left)) + left, (None,) * (rank - len(right)) + right
    return tuple([merge(a[i], b[i], left, right) for i in reversed(range(rank))][::-1])


def merge(a: str | None, b: str | None, left: Names, right: Names) -> str | None:
    """The name of one position, at which ``left`` has ``a`` and ``right`` has ``b``."""
    if a == b:
        return a
    if a is not None and b is not None:
        raise Error(
            f"Dims {a!r} of {list(left)} and {b!r} of {list(right)} are at the same position "
            "from the right but do not match"
        )
    if (b in left) if a is None else (a in right):
        raise Error(
            f"Misaligned dims: {a or b!r} is at different positions from the right in "
            f"{list(left)} and {list(right)}; align_as fixes misaligned tensors"
        )
    return a or b
