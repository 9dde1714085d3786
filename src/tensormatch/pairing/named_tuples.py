"""A pickle drops a named tuple's field names, so one in memory faces it by position."""

from typing import Any

from tensormatch.backends.containers import Other, Role, Seen, Walk, Walker, walk


def walk_both(actual: Any, expected: Any) -> tuple[Walk, Walk]:
    """The walks of both operands."""
    one, other = walk(actual), walk(expected)
    if not (one.files or other.files):
        return one, other
    return _facing(actual, one, other), _facing(expected, other, one)


def _facing(value: Any, found: Walk, other: Walk) -> Walk:
    """``found``, or a new walk of ``value`` if the other side may hold pickled named tuples."""
    if not other.files or "" in found.files or isinstance(value, Walk):
        return found
    classes = {at: held.lineage for at, held in other.with_files().holders.items() if held.lineage}
    if not classes:
        return found
    walker = _ByPosition(classes)
    walker.visit(value, "", 0, Role.ITEM)
    return walker.found


class _ByPosition(Walker):
    """Numbers the fields of each named tuple whose class the other side has at that path."""

    def __init__(self, classes: dict[str, tuple[str, ...]]) -> None:
        super().__init__()
        self.classes = classes

    def look_at(self, value: Any, path: str, role: Role) -> Seen:
        seen = super().look_at(value, path, role)
        is_named = isinstance(value, tuple) and hasattr(value, "_fields")
        if not (is_named and seen.members and self.classes.get(path) == (type(value).__name__,)):
            return seen
        if not (value or seen.members.extras):  # Only its name is left, as of Optax's EmptyState.
            return Seen(Other(type(value).__name__))
        return Seen(None, seen.members._replace(items=enumerate(value)))
