"""`pair_up`: flattens two operands, and decides which leaf of one faces which of the other."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from tensormatch.backends.containers import Leaf, Leaves, Other, leaves
from tensormatch.backends.members import children
from tensormatch.backends.numbers import Listed
from tensormatch.core.errors import Error
from tensormatch.core.paths import joined
from tensormatch.core.view import View
from tensormatch.pairing.files import reconcile
from tensormatch.pairing.named_tuples import walk_both
from tensormatch.pairing.selection import Selection

if TYPE_CHECKING:
    from tensormatch.pairing.maps.applying import Applied


class Pairing(NamedTuple):
    """Both sides' leaves after renames and filters. Those at one path face each other."""

    actual: Leaves
    expected: Leaves
    selection: Selection
    known_paths: list[str]
    """Every path of either side after the renames, also those that the filters dropped."""
    notes: list[str]
    """What the files' formats accounted for, such as transposed weights."""
    not_compared: dict[str, str]
    """Objects in a file that hold no values: their types, by path."""
    applied: "Applied | None" = None
    """How the user's map made expected's tensors, if there is one."""

    def paired(self) -> list[str]:
        """The paths that both sides have, in expected's order."""
        return [path for path in self.expected if path in self.actual]

    def missing(self) -> list[str]:
        """The paths that only expected has."""
        return [path for path in self.expected if path not in self.actual]

    def unexpected(self) -> list[str]:
        """The paths that only actual has."""
        return [path for path in self.actual if path not in self.expected]


def pair_up(actual_operand: Any, expected_operand: Any, selection: Selection) -> Pairing:
    """Flatten both operands, apply their files' conventions, then the renames, map and filters."""
    walks = actual_walk, expected_walk = walk_both(actual_operand, expected_operand)
    actual, expected, notes, not_compared = reconcile(*walks, selection)
    if selection.renames:
        actual = _renamed(actual, selection.renamed)
        expected = _renamed(expected, partial(selection.renamed_toward, actual))
    applied = None
    if selection.map is not None:
        from tensormatch.pairing.maps.applying import apply_map  # It imports einops.

        applied = apply_map(selection.map, actual, expected)
        actual, expected, notes = applied.actual, applied.expected, notes + applied.notes
    if actual_walk.files and expected_walk.files and actual.keys() != expected.keys():
        from tensormatch.pairing.conventions.unsaved import add_tied_heads, dropped_positions

        notes += add_tied_heads(walks, actual, expected)
        for path in dropped_positions(actual_walk, actual, expected):
            del expected[path]
            not_compared |= {path: "buffer that loading makes"} if selection.selects(path) else {}
    if actual.keys() != expected.keys():
        while _open_lists(actual, expected) | _open_lists(expected, actual):
            pass
    known_paths = [*actual, *expected, *not_compared, *(applied.sources if applied else ())]
    if selection.include or selection.exclude:
        actual, expected = _filtered(actual, expected, partial(_selects, selection, applied))
    if actual_walk.files and expected_walk.files:
        # Imported here, so that comparing values in memory does not load GGUF's tables.
        from tensormatch.pairing.conventions.setting_pairs import (
            add_settings,
            lone_settings,
            pair_settings,
        )

        settings = pair_settings(*walks, selection)
        known_paths += [path for setting in settings for path in setting.paths]
        notes += add_settings(settings, actual, expected, selection)
        for setting in settings:
            not_compared.pop(setting.path, None)
        not_compared |= lone_settings(*walks, selection)
    if selection.include and (pattern := selection.include.idle(known_paths)) is not None:
        raise Error(f"the pattern {pattern!r} of include matches no path")
    return Pairing(actual, expected, selection, known_paths, notes, not_compared, applied)


def _renamed(side: Leaves, rename: Callable[[str], str]) -> Leaves:
    renamed: Leaves = {}
    origins: dict[str, str] = {}
    for path, leaf in side.items():
        new = rename(path)
        if new in renamed:
            raise Error(f"rename_keys gives {origins[new]!r} and {path!r} one path, {new!r}")
        renamed[new], origins[new] = leaf, path
    return renamed


def _selects(selection: Selection, applied: "Applied | None", path: str) -> bool:
    """Whether the filters keep a path. A tensor that a map built also goes by its sources' keys.

    It is left out for their sake only if all of them are.
    """
    if applied is None or not (origins := applied.origins(path)):
        return selection.selects(path)
    key = applied.built[path].key if path in applied.built else path
    return any(selection.selects(key, origin) for origin in origins)


def _filtered(
    actual: Leaves, expected: Leaves, selects: Callable[[str], bool]
) -> tuple[Leaves, Leaves]:
    count = len(actual) + len(expected)
    actual = {path: leaf for path, leaf in actual.items() if selects(path)}
    expected = {path: leaf for path, leaf in expected.items() if selects(path)}
    kept = [*actual.values(), *expected.values()]
    if len(kept) < count and all(map(_is_empty, kept)):
        raise Error("include and exclude leave nothing to compare")
    return actual, expected


def _is_empty(leaf: Leaf) -> bool:
    return not leaf.size if isinstance(leaf, View) else _items(leaf) is not None


def _open_lists(side: Leaves, other: Leaves) -> bool:
    """Replace each list of numbers or empty dict that faces a container by its items.

    A list of numbers is normally one tensor, but against ``[1.0, "text"]`` its items have to pair
    one by one. Returns whether ``side`` changed.
    """
    closed = [path for path, leaf in side.items() if path not in other and _items(leaf) is not None]
    if not closed:
        return False
    ordered = sorted(other)
    opened = [path for path in closed if _has_below(ordered, path)]
    for path in opened:
        for key, item in _items(side.pop(path)):
            for below, leaf in leaves(item, joined(path, key)).items():
                if side.setdefault(below, leaf) is not leaf:
                    raise Error(f"two values have the path {below!r}")
    return bool(opened)


def _has_below(ordered: list[str], parent: str) -> bool:
    """Whether one of the sorted paths lies below ``parent``."""
    prefix = f"{parent}." if parent else ""
    at = bisect_left(ordered, prefix)
    return at < len(ordered) and ordered[at].startswith(prefix)


def _items(leaf: Leaf) -> Any:
    """The keys and items of a leaf that is also a container, or ``None``."""
    if isinstance(leaf, Other):
        return children(leaf.value)
    return children(leaf.listed) if isinstance(leaf, Listed) else None
