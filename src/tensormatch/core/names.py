"""The rules for dimension names, as pure functions on tuples."""

from collections.abc import Iterable

from tensormatch.core.errors import Error

Names = tuple[str | None, ...]


def parse_names(names: str | Iterable[str | None] | None, ndim: int) -> Names:
    """Validated names for ``ndim`` dimensions. A string is split at spaces."""
    if names is None:
        return (None,) * ndim
    parsed = tuple(names.split() if isinstance(names, str) else names)
    if len(parsed) != ndim:
        raise Error(f"Number of names ({len(parsed)}) and of dimensions ({ndim}) differ: {parsed}")
    return parsed
