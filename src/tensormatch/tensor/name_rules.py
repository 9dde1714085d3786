"""The names that renaming, reshaping and contracting give, as pure functions on tuples."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tensormatch.core.errors import Error
from tensormatch.core.names import (
    ArgumentError,
    Names,
    distinct,
    has_names,
    merge,
    parse_name,
    parse_names,
    position,
    positions,
    split_names,
)


def renamed(names: Names, given: Sequence[Any], changes: Mapping[str, str | None]) -> Names:
    if given and changes:
        raise Error("rename takes either positional args or keyword args, not both")
    if changes:
        for old in changes:
            if old not in names:
                raise Error(f"Cannot rename: dim {old!r} does not exist in Tensor{list(names)}")
        return parse_names([name and changes.get(name, name) for name in names], len(names))
    if len(given) == 1 and given[0] is None:
        return (None,) * len(names)
    return parse_names(_filled(names, given), len(names))


def refined(names: Names, given: Sequence[Any]) -> Names:
    filled = _filled(names, given)
    refusal = f"Cannot refine Tensor{list(names)} to {list(filled)}"
    if len(filled) != len(names):
        raise Error(f"{refusal}: they have a different number of dims")
    result = parse_names(filled, len(names))
    for old, new in zip(names, result, strict=True):
        if old is not None and new is None:
            raise Error(f"{refusal}: {old!r} is more specific than None")
        if old is not None and old != new:
            raise Error(f"{refusal}: {old!r} is different from {new!r}")
    return result


def aligned(names: Names, given: Sequence[Any]) -> list[tuple[str | None, int | None]]:
    """For each dimension in the order ``given``: its name, and its old position if it had one."""
    before, after = around_ellipsis(given)
    order = distinct(tuple([parse_name(name) for name in (*before, *(after or ()))]))
    refusal = f"Cannot align Tensor{list(names)} to {list(order)}"
    listed = [(name, names.index(name) if name and name in names else None) for name in order]
    if after is not None:
        if None in order:
            raise Error(f"{refusal}: an order with an Ellipsis cannot contain a None name")
        rest = [(name, at) for at, name in enumerate(names) if name not in order]
        return [*listed[: len(before)], *rest, *listed[len(before) :]]
    for name in names:
        if name is None:
            raise Error(f"{refusal}. All input dims must be named, unless the order has '...'")
        if name not in order:
            raise Error(f"{refusal}. Cannot find dim {name!r} in that order")
    return listed


def around_ellipsis(given: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...] | None]:
    """The entries before the Ellipsis and after it; without one, all of them and ``None``."""
    if len(given) == 1 and isinstance(given[0], str | tuple | list):
        given = split_names(given[0])
    found = [at for at, entry in enumerate(given) if entry is ... or entry == "..."]
    if len(found) > 1:
        raise Error(f"More than one Ellipsis in {list(given)}")
    if not found:
        return tuple(given), None
    return tuple(given[: found[0]]), tuple(given[found[0] + 1 :])


def _filled(names: Names, given: Sequence[Any]) -> tuple[Any, ...]:
    before, after = around_ellipsis(given)
    if after is None:
        return before
    return (*before, *names[len(before) : max(len(names) - len(after), 0)], *after)


def consecutive(names: Names, dims: Any) -> tuple[int, int]:
    """The first and last of the dimensions to flatten."""
    found = positions(names, dims)
    if not found:
        raise Error("The dims to flatten cannot be empty")
    if found != tuple(range(found[0], found[0] + len(found))):
        raise Error(f"The dims to flatten, {dims!r}, must be consecutive in Tensor{list(names)}")
    return found[0], found[-1]


def flattened(names: Names, start: int, end: int, new: str | None) -> Names:
    if start > end:
        raise Error("Cannot flatten: start_dim cannot come after end_dim")
    kept = names[start] if start == end and names else None
    return spliced(names, start, end + 1, (new or kept,))


def unflattened(
    names: Names, shape: Sequence[int], dim: Any, parts: Sequence[Any]
) -> tuple[Names, list[int]]:
    """The names after splitting ``dim`` into ``parts``, and the size of each part."""
    at = position(names, dim)
    if not names:
        raise Error("Cannot unflatten a tensor without dimensions")
    if not parts:
        raise Error("The sizes to unflatten to must be non-empty")
    if not all(isinstance(part, tuple | list) and len(part) == 2 for part in parts):
        if isinstance(dim, str) or any(isinstance(part, str | tuple | list) for part in parts):
            raise ArgumentError(f"unflatten needs (name, size) pairs, not {parts}")
        if has_names(names):
            raise Error(
                f"Tensor{list(names)} is named, but no names were given for unflattened sizes"
            )
        parts = [(None, size) for size in parts]
    sizes = [size for _, size in parts]
    known = math.prod([size for size in sizes if size != -1])
    if sizes.count(-1) > 1 or (-1 in sizes and known == 0):
        raise Error(f"Cannot unflatten to {sizes}: the size -1 is ambiguous")
    found = [shape[at] // known if size == -1 else size for size in sizes]
    if math.prod(found) != shape[at] or min(found) < 0:
        raise Error(f"The sizes {sizes} don't multiply up to {shape[at]}, the size of dim {dim!r}")
    return spliced(names, at, at + 1, [name for name, _ in parts]), found


def spliced(names: Names, start: int, stop: int, new: Sequence[str | None]) -> Names:
    return distinct((*names[:start], *[parse_name(name) for name in new], *names[stop:]))


def without(names: Names, dims: Collection[int]) -> Names:
    return tuple([name for at, name in enumerate(names) if at not in dims])


def multiplied(left: Names, right: Names) -> Names:
    """The names of a matrix product. The contracted names vanish, and are never compared."""
    if not left or not right:
        raise Error("Both operands of a matrix product must be at least 1D")
    columns = right[-1:] if len(right) > 1 else ()
    return distinct((*batched(left, right), *left[-2:-1], *columns))


def batched(left: Names, right: Names) -> Names:
    """The unified names of all but the last two dimensions."""
    a, b = left[:-2], right[:-2]
    extra = a[: max(len(a) - len(b), 0)] + b[: max(len(b) - len(a), 0)]
    shared = range(-min(len(a), len(b)), 0)
    return (*extra, *[merge(a[at], b[at], left, right) for at in shared])


def check_destination(destination: Names, result: Names) -> None:
    """An unnamed destination adopts the result's names. Any other must already have them."""
    if has_names(destination) and destination != result:
        raise Error(
            f"Name mismatch: the destination's names {list(destination)} are not the same as "
            f"the computed output names {list(result)}"
        )
