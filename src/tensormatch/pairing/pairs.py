"""Decides which leaf of one side faces which of the other."""

from typing import Any, NamedTuple

from tensormatch.backends.containers import Leaf, Leaves, Other, children, is_tensor_map, leaves
from tensormatch.backends.numbers import Listed
from tensormatch.check.options import Options
from tensormatch.core.errors import Error
from tensormatch.core.paths import joined
from tensormatch.core.view import View


class Pairing(NamedTuple):
    """Both sides' leaves after renames and filters. Those at one path face each other."""

    actual: Leaves
    expected: Leaves
    notes: list[str]
    not_compared: dict[str, str]

    def paired(self) -> list[str]:
        return [path for path in self.expected if path in self.actual]

    def missing(self) -> list[str]:
        return [path for path in self.expected if path not in self.actual]

    def unexpected(self) -> list[str]:
        return [path for path in self.actual if path not in self.expected]


def pair_up(actual: Any, expected: Any, options: Options) -> Pairing:
    mine, theirs = leaves(actual), leaves(expected)
    notes: list[str] = []
    not_compared: dict[str, str] = {}
    if is_tensor_map(actual) or is_tensor_map(expected):
        from tensormatch.pairing.files import settled

        mine, theirs, notes, not_compared = settled(mine, actual, theirs, expected, options)
    if options.rename_keys:
        mine = _renamed(mine, options, keep={})
        theirs = _renamed(theirs, options, keep=mine)
    if mine.keys() != theirs.keys():
        while _open_up(mine, theirs) | _open_up(theirs, mine):
            pass
    if options.include or options.exclude or options.overrides:
        mine, theirs = _selected(mine, theirs, options, list(not_compared))
    return Pairing(mine, theirs, notes, not_compared)


def _selected(
    mine: Leaves, theirs: Leaves, options: Options, listed: list[str]
) -> tuple[Leaves, Leaves]:
    paths = [*mine, *theirs, *listed]
    kept = [{p: v for p, v in side.items() if options.selects(p)} for side in (mine, theirs)]
    filtered = len(kept[0]) + len(kept[1]) < len(mine) + len(theirs)
    if filtered and all(_is_empty(leaf) for side in kept for leaf in side.values()):
        raise Error("include and exclude leave nothing to compare")
    if options.include and (pattern := options.include.idle(paths)) is not None:
        raise Error(f"the pattern {pattern!r} of include matches no path")
    for pattern, glob, _ in options.overrides or ():
        if glob.idle(paths) is not None:
            raise Error(f"the override for {pattern!r} matches no path")
    return kept[0], kept[1]


def _is_empty(leaf: Leaf) -> bool:
    return not leaf.size if isinstance(leaf, View) else _items(leaf) is not None


def _renamed(side: Leaves, options: Options, keep: Leaves) -> Leaves:
    """``side`` under its new paths. A path that is in ``keep`` has a partner, and stays."""
    renamed: Leaves = {}
    origins: dict[str, str] = {}
    for path, leaf in side.items():
        new = options.renamed_toward(keep, path) if keep else options.renamed(path)
        if new in renamed:
            raise Error(f"rename_keys gives {origins[new]!r} and {path!r} one path, {new!r}")
        renamed[new], origins[new] = leaf, path
    return renamed


def _open_up(side: Leaves, other: Leaves) -> bool:
    """Walk into the lists of numbers and empty dicts that face a container with leaves."""
    closed = [path for path, leaf in side.items() if path not in other and _items(leaf) is not None]
    if not closed:
        return False
    parents = {path[:at] for path in other for at, letter in enumerate(path) if letter == "."}
    opened = [path for path in closed if path in parents or (path == "" and other)]
    for path in opened:
        for key, item in _items(side.pop(path)):
            for below, leaf in leaves(item, joined(path, key)).items():
                if side.setdefault(below, leaf) is not leaf:
                    raise Error(f"two values have the path {below!r}")
    return bool(opened)


def _items(leaf: Leaf) -> Any:
    if isinstance(leaf, Other):
        return children(leaf.value)
    return children(leaf.listed) if isinstance(leaf, Listed) else None
