"""Auxiliary values: those that are compared if both sides have them, and otherwise only listed.

They are what a conversion is known to drop, such as a file's text, an optimizer's state beside a
model's weights, or the details of objects in memory.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tensormatch.backends.containers import Leaves, Other, Walk, leaves
from tensormatch.core.paths import joined
from tensormatch.core.view import View
from tensormatch.pairing.selection import Selection

Spellings = Callable[[str], set[str]]
"""The paths that one path of a side can have after the renames."""


class _Group(NamedTuple):
    """One auxiliary value. If any of its leaves has a partner, all of them need one."""

    kind: str
    leaves: Leaves


def add_auxiliary(actual: Walk, expected: Walk, selection: Selection) -> dict[str, str]:
    """Add to each side's leaves the auxiliary values that will have a partner once renamed.

    Returns the type of each value that is left over, by its path.
    """
    settled = {path for path, held in actual.details.items() if _is_equal(held, expected, path)}
    groups = _groups(actual, settled), _groups(expected, settled)
    spellings: tuple[Spellings, Spellings] = (
        lambda path: {selection.renamed(path)},
        lambda path: {path, selection.renamed(path)},
    )
    sides = list(zip((actual.leaves, expected.leaves), groups, spellings, strict=True))
    offered = [_paths(*side) if any(groups) else set() for side in sides]
    not_compared = {}
    for (side, own, spelled), partners in zip(sides, reversed(offered), strict=True):
        for root, group in own.items():
            if group.leaves and any(spelled(path) & partners for path in (root, *group.leaves)):
                side |= {path: leaf for path, leaf in group.leaves.items() if path not in side}
            elif selection.selects(*spelled(root)):
                not_compared[root] = group.kind
    for side, _, _ in sides:  # A plain object may face something that a file only lists.
        for path in not_compared.keys() & side.keys():
            if isinstance(side[path], Other):
                del side[path]
    return not_compared


def _is_equal(detail: Any, other: Walk, path: str) -> bool:
    """Whether a detail is plainly the same on the other side. It then needs no entry."""
    return not isinstance(detail, View) and path in other.details and other.details[path] == detail


def _groups(side: Walk, settled: set[str]) -> dict[str, _Group]:
    groups = {
        path: _Group("attribute", leaves(detail, path))
        for path, detail in side.details.items()
        if path not in settled
    }
    for root, file in side.files.items():
        for key, kind in file.skipped.items():
            path = joined(root, key)
            held = _read(file.auxiliary.get(key, {}))
            groups[path] = _Group(kind, {} if _is_nothing(held) else leaves(held, path))
    return groups


def _read(value: Any) -> Any:
    return value() if callable(value) else value


def _is_nothing(held: Any) -> bool:
    return isinstance(held, dict) and not held


def _paths(side: Leaves, groups: dict[str, _Group], spelled: Spellings) -> set[str]:
    """Every path at which a side has something to compare."""
    paths = [*side]
    for root, group in groups.items():
        paths += [root, *group.leaves] if group.leaves else []
    return {spelling for path in paths for spelling in spelled(path)}
