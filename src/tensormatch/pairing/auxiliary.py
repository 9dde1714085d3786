"""Decides which details of two operands are compared, and which are only listed.

A detail is compared where both sides have it. One that may hold numbers also needs a partner,
unless the other side has at that place a form that is known to drop it, as a plain dict, a bare
array or a state dict does. What a reader has set aside, such as an optimizer's state beside a
model's weights, never needs one.
"""

import re
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import pairwise, product
from pickle import PicklingError
from typing import Any

from tensormatch.backends.containers import (
    Holder,
    Leaf,
    Leaves,
    Other,
    Unreadable,
    Walk,
    is_stored,
    leaves,
    may_hold_numbers,
)
from tensormatch.backends.members import FUNCTION, MODULES, is_array, is_model
from tensormatch.backends.numbers import Numbers
from tensormatch.core.paths import attached, joined, last_key, parent_of
from tensormatch.core.quantization import RUN_TIME
from tensormatch.core.view import View
from tensormatch.pairing.maps.keys import template
from tensormatch.pairing.selection import Selection

_STEP = re.compile("[.@]")
_PLAIN = Holder()

Spellings = Callable[[str], set[str]]
"""The paths that one path of a side can have after the renames."""


def add_auxiliary(actual: Walk, expected: Walk, selection: Selection) -> dict[str, str]:
    """Add to each side's leaves the details that have a partner once renamed, or need one.

    Returns the type of each thing that is left over, by its path.
    """
    whole = actual.with_files(), expected.with_files()
    _open_like_files(*whole)
    _open_like_files(*reversed(whole))
    _add_unrelated_classes(*whole, selection)
    settled = set() if actual.files or expected.files else _plainly_equal(*whole, selection)
    held = [_held(side, settled) for side in whole]
    mapped = _mapped_paths([whole[1].leaves, *held[1].values()], selection)
    sides = (
        _Side(whole[0], held[0], lambda path: {selection.renamed(path)}),
        _Side(whole[1], held[1], lambda at: {at, selection.renamed(at), *mapped.get(at, ())}),
    )
    actual_side, expected_side = sides
    for side, other in (sides, sides[::-1]):
        side.compared = [path for path in side.held if side.is_compared(path, other)]
    not_compared = actual_side.listed(settled, selection) | expected_side.listed(settled, selection)
    for target, side, other in zip((actual, expected), sides, sides[::-1], strict=True):
        target.leaves.clear()
        for path, leaf in side.all_leaves().items():
            if not other.only_lists(path, leaf, not_compared):
                target.leaves[path] = leaf
    return not_compared


class _Side:
    """One operand, with the leaves of each of its details. Its tables are built on demand."""

    def __init__(self, walk: Walk, held: dict[str, Leaves], spelled: Spellings) -> None:
        self.walk, self.held, self.spelled = walk, held, spelled
        self.compared: list[str] = []
        """The details that have a partner or need one."""

    @cached_property
    def kinds(self) -> dict[str, str]:
        """The type of each detail, and of each thing that a file lists without its values."""
        kinds = dict.fromkeys(self.held, "attribute")
        for root, file in self.walk.files.items():
            for key, kind in file.skipped.items():
                if key in file.auxiliary or key not in file._holders:
                    kinds[attached(root, key)] = kind
        return kinds

    @cached_property
    def values(self) -> set[str]:
        """The renamed paths at which it has a value."""
        inner = (path for held in self.held.values() for path in held)
        paths = (*self.walk.leaves, *self.walk.details, *inner)
        return {spelling for path in paths for spelling in self.spelled(path)}

    @cached_property
    def places(self) -> set[str]:
        """The renamed paths at or below which it has anything."""
        return _with_ancestors([*self.values, *self.holders])

    @cached_property
    def filled(self) -> set[str]:
        """Its own paths at or below which it has a leaf. Losing one of those fails by itself."""
        return _with_ancestors(self.walk.leaves)

    @cached_property
    def holders(self) -> dict[str, Holder]:
        """Its holders, by their renamed paths."""
        return {at: held for path, held in self.walk.holders.items() for at in self._names(path)}

    @cached_property
    def run_time(self) -> set[str]:
        """The names of its scales for activations. The other side's of these need a partner."""
        return {last_key(path) for path, kind in self.kinds.items() if kind == RUN_TIME}

    def has_plain_weight(self, module: str) -> bool:
        """Whether it has left a module unquantized."""
        weight = self.walk.leaves.get(joined(module, "weight"))
        return isinstance(weight, View) and not weight.quantization

    def is_compared(self, path: str, other: "_Side") -> bool:
        """Whether the detail at ``path`` has a partner on the other side, or needs one."""
        detail = self.walk.details[path]
        if any(self.spelled(at) & other.values for at in (path, *self.held[path])):
            return True
        if self.kinds[path] == RUN_TIME:
            return last_key(path) in other.run_time and not other.has_plain_weight(parent_of(path))
        if self._is_set_aside(path) or isinstance(detail, dict):
            return False
        if self.spelled(path) & other.places:  # It faces a container.
            return bool(path)
        return self._needs_partner(path, other)

    def all_leaves(self) -> Leaves:
        own = self.walk.leaves
        more = {at: leaf for path in self.compared for at, leaf in self.held[path].items()}
        return own | more | own

    def listed(self, settled: set[str], selection: Selection) -> dict[str, str]:
        """The type of each thing that is not compared, and that the filters keep."""
        done = {*self.compared, *settled, *self.walk.leaves}
        left = (path for path in self.kinds if path not in done)
        return {path: self.kinds[path] for path in left if selection.selects(*self.spelled(path))}

    def only_lists(self, path: str, leaf: Leaf, not_compared: dict[str, str]) -> bool:
        """Whether the other side's text or empty dict faces something here that has no leaf."""
        if not isinstance(leaf, Other) or path in self.walk.leaves:
            return False
        if isinstance(leaf.value, dict):
            return path in not_compared or path in self.walk.holders
        return type(leaf.value) is str and path in not_compared

    def _needs_partner(self, path: str, other: "_Side") -> bool:
        """Judge at the innermost place that both sides have, where the other lacks a member."""
        steps = _lineage(path)
        shared = [pair for pair in pairwise(steps) if self._names(pair[0]) & other.places]
        place, member = shared[-1] if shared else (path, path)
        lost = (self.walk.holders.get(step, _PLAIN) for step in steps[steps.index(member) : -1])
        if member in self.filled or any(holder.form == FUNCTION for holder in lost):
            return False
        own = self.walk.holders.get(place, _PLAIN)
        forms = {other.holders.get(name, _PLAIN).form for name in self._names(place)}
        if own.has_extras and not (own.form and own.form in forms):
            return own.form not in MODULES and is_stored(path, self.walk.details[path])
        is_in_list = last_key(member).isdigit() and place not in self.filled  # Its length counts.
        return is_in_list or may_hold_numbers(self.walk.details[path])

    def _is_set_aside(self, path: str) -> bool:
        """Whether a reader made a tensor auxiliary, though it is no extra of any holder."""
        if not is_array(self.walk.details[path]):
            return False
        holders = (self.walk.holders.get(step, _PLAIN) for step in _lineage(path))
        return not (self.kinds[path].endswith("attribute") and any(h.has_extras for h in holders))

    def _names(self, holder: str) -> set[str]:
        """A rename such as that of ``^module\\.`` matches only the paths below a holder."""
        return self.spelled(holder) | {name.rstrip(".") for name in self.spelled(f"{holder}.")}


def _lineage(path: str) -> list[str]:
    """The paths from the operand's down to ``path``."""
    above = [path[: step.start()] for step in _STEP.finditer(path)]
    return list(dict.fromkeys(["", *above, path]))


def _with_ancestors(paths: Iterable[str]) -> set[str]:
    return {step for path in paths for step in _lineage(path)}


def _held(side: Walk, settled: set[str]) -> dict[str, Leaves]:
    """The leaves of each detail. A file that was set aside has many, and needs all or none."""
    return {
        path: {path: detail} if isinstance(detail, View | Unreadable) else leaves(detail, path)
        for path, detail in side.details.items()
        if path not in settled
    }


def _plainly_equal(actual: Walk, expected: Walk, selection: Selection) -> set[str]:
    """The details that are the same text or Python numbers on both sides. They need no entry."""

    def plain(detail: Any) -> Any:
        return detail.listed if isinstance(detail, Numbers) else detail

    shared = (at for at in actual.details if at in expected.details and selection.renamed(at) == at)
    pairs = ((at, plain(actual.details[at]), plain(expected.details[at])) for at in shared)
    return {at for at, one, other in pairs if not isinstance(one, View) and one == other}


def _open_like_files(side: Walk, other: Walk) -> None:
    """Take apart each object without arrays that faces a pickled one, just as its file would be."""
    for path, leaf in list(side.leaves.items()) if other.files else ():
        if not isinstance(leaf, Other) or isinstance(leaf.value, str | dict | None):
            continue
        is_blob = isinstance(leaf.value, bytes) and isinstance(other.leaves.get(path), View)
        if is_model(leaf.value) or not (is_blob or path in other.details or path in other.holders):
            continue
        from tensormatch.formats.pytorch.reader import as_pickled  # Few comparisons need it.

        try:
            found = as_pickled(leaf.value, path)
        except (AttributeError, PicklingError, TypeError):  # Then it differs from any file's.
            continue
        del side.leaves[path]
        side.leaves.update(found.leaves)
        side.details.update(found.details)
        side.holders.update(found.holders)


def _add_unrelated_classes(actual: Walk, expected: Walk, selection: Selection) -> None:
    """Unrelated objects differ though their attributes agree, as ``Normal`` and ``Laplace`` do."""

    def renamed(holder: str) -> str:
        """Where the renames put a holder, or else what lies below it."""
        if (name := selection.renamed(holder)) == holder and holder:
            name = selection.renamed(f"{holder}.")
        return name.rstrip(".")

    partners = {renamed(at): at for at in expected.holders} | {at: at for at in expected.holders}
    for path, holder in actual.holders.items():
        if holder.lineage and (partner := partners.get(renamed(path))) is not None:
            one, other = holder.lineage, expected.holders[partner].lineage
            if other and one[0] not in other and other[0] not in one:
                actual.leaves[f"{path}@class"] = Other(one[0])
                expected.leaves[f"{partner}@class"] = Other(other[0])


def _mapped_paths(expected: list[Leaves], selection: Selection) -> dict[str, list[str]]:
    """The keys that a map's rules would give to each of expected's tensors."""
    if selection.map is None:
        return {}
    paths = [path for held in expected for path, leaf in held.items() if isinstance(leaf, View)]
    mapped: dict[str, list[str]] = {}
    for rule in selection.map.rules:
        target = template(rule.actual)
        for source, path in product(rule.tensors, paths):
            binding = template(source.key).match(path)
            if binding is not None and binding.keys() >= set(target.names):
                mapped.setdefault(path, []).append(target.key(binding))
    return mapped
