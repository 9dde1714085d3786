"""`apply_map`: replaces expected's tensors by those that a map builds, and loses no value."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tensormatch.backends.containers import Leaves
from tensormatch.core.assembled import filled
from tensormatch.core.errors import Error
from tensormatch.core.typos import nearest_key
from tensormatch.core.view import View
from tensormatch.core.words import counted, first_few
from tensormatch.engine import scan
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.pairing.maps.building import Built, Views, build
from tensormatch.pairing.maps.keys import template
from tensormatch.pairing.maps.rules import Map, Rule, Take
from tensormatch.pairing.maps.toml_files import rule_error


class Applied(NamedTuple):
    """Both sides under actual's keys, and where each of expected's tensors came from."""

    actual: Leaves
    expected: Leaves
    sources: Views
    """Expected's tensors as they were."""
    built: dict[str, Built]
    """How the tensor at each path was made. Those that no rule touched are absent."""
    remainders: dict[str, str]
    """For each path that holds what the rules left of a tensor, that tensor's key."""
    notes: list[str]

    def origins(self, path: str) -> list[str]:
        """The keys of expected from which the tensor at ``path`` comes, if the map made it."""
        if path in self.built:
            return [use.key for use in self.built[path].uses]
        return [self.remainders[path]] if path in self.remainders else []


def apply_map(found: Map, actual: Leaves, expected: Leaves) -> Applied:
    """Apply every rule. Raises `Error`, with the rule and the cause, if one does not fit.

    A tensor that no rule takes keeps its key. What the rules leave of a tensor gets a path of its
    own, and so is missing, unless it is padding of zeros. A key that is built twice, as from the
    replicas on several ranks, is compared with both.
    """
    sources = _views(expected)
    applied = Applied(dict(actual), {}, sources, {}, {}, [])
    takes: dict[str, set[Take | None]] = {}
    try:
        tensors = list(_build_all(found, sources))
    except Error as error:
        if _fits_swapped(found, actual, expected):
            advice = "the map fits with the two sides swapped, so put the original second"
            raise Error(f"{error}; {advice}") from None
        raise
    for built in tensors:
        path = _free_path(applied, built.key, built.uses[0].key)
        applied.expected[path], applied.built[path] = built.view, built
        for use in built.uses:
            takes.setdefault(use.key, set()).add(use.source.take)
    unbuilt = [key for key in actual if key not in applied.built]
    unused = [key for key in expected if None not in takes.get(key, ())]
    dropped = _dropped(found, [*unused, *unbuilt])
    for key in unused:
        if key in dropped:
            continue
        if key in takes:
            _add_remainder(applied, key, filter(None, takes[key]))
        else:
            applied.expected[_free_path(applied, key, key)] = expected[key]
    for key in dropped.keys() & unbuilt:
        del applied.actual[key]
    if dropped:
        count, first = counted(len(dropped), "tensor"), next(iter(dropped))
        applied.notes.append(f"the map drops {count}, such as {first}")
    return applied


def _views(side: Leaves) -> Views:
    return {key: leaf for key, leaf in side.items() if isinstance(leaf, View)}


def _fits_swapped(found: Map, actual: Leaves, expected: Leaves) -> bool:
    """Whether every rule builds tensors of expected from those of actual."""
    try:
        return all(built.key in expected for built in _build_all(found, _views(actual)))
    except Error:
        return False


def _build_all(found: Map, sources: Views) -> Iterator[Built]:
    for number, rule in enumerate(found.rules, 1):
        try:
            if rule.suspect is not None:
                raise Error(f"it is suspect: {rule.suspect}; if it is right, delete its 'suspect'")
            if not (built := build(rule, sources)):
                raise _idle(rule, sources)
        except Error as error:
            raise rule_error(found.label, number, rule.actual, error) from None
        yield from built


def _idle(rule: Rule, sources: Views) -> Error:
    key = rule.tensors[0].key
    return Error(f"no tensor of expected has a key like {key!r}{nearest_key(key, sources)}")


def _free_path(applied: Applied, key: str, origin: str) -> str:
    """``key``, or if that is taken, a new path at which actual's tensor stands once more."""
    path, copies = key, 1
    while path in applied.expected or (path != key and path in applied.actual):
        path = f"{key} (from {origin}{f', {copies}' if copies > 1 else ''})"
        copies += 1
    if key in applied.actual:
        applied.actual[path] = applied.actual[key]
    return path


def _dropped(found: Map, keys: list[str]) -> dict[str, None]:
    dropped: dict[str, None] = {}
    for text in found.drop:
        matched = [key for key in keys if template(text).match(key) is not None]
        if not matched:
            raise Error(f"{found.label}: drop has {text!r}, but the rules leave no such tensor")
        dropped |= dict.fromkeys(matched)
    return dropped


def _add_remainder(applied: Applied, key: str, takes: Iterable[Take]) -> None:
    """Add what ``takes`` leave of a tensor. Each takes whole slices, so the rest is one grid."""
    view = applied.sources[key]
    left = [np.ones(size, bool) for size in view.shape]
    for take in takes:
        left[take.axis][take.indices(view.shape[take.axis])] = False
    if not all(flags.any() for flags in left):
        return
    indices = [np.flatnonzero(flags) for flags in left]
    rest = selected(view, indices)
    if scan.passes(Pair(filled(rest.dtype, rest.shape), rest), Criterion()):
        return
    path = f"{key}[{', '.join(map(in_ranges, indices))}]"
    path = _free_path(applied, path, key) if path in applied.expected else path
    applied.expected[path], applied.remainders[path] = rest, key


def selected(view: View, indices: list[np.ndarray]) -> View:
    """The values of ``view`` at these ascending indices along each axis."""

    def select(each: View) -> View:
        each = each.crop(tuple(slice(int(at[0]), int(at[-1]) + 1) for at in indices))
        for axis, at in enumerate(indices):
            if len(at) < each.shape[axis]:
                each = each.select(axis, at - at[0])
        return each

    return view.rearranged(select)


def in_ranges(indices: np.ndarray) -> str:
    """Ascending indices as text, such as ``0:16`` or ``32:48 96:112 ... 224:240``."""
    breaks = np.flatnonzero(np.diff(indices) != 1)
    starts, lasts = indices[np.r_[0, breaks + 1]], indices[np.r_[breaks, -1]]
    shown = range(len(starts)) if len(starts) <= 3 else (0, 1, -1)
    ranges = [f"{starts[run]}:{lasts[run] + 1}" for run in shown]
    return " ".join(ranges if len(starts) <= 3 else [*ranges[:2], "...", ranges[2]])


def in_short(keys: list[str]) -> str:
    """A few keys as text, or the first of many."""
    keys = list(dict.fromkeys(keys))
    return first_few(keys, 3 if len(keys) <= 3 else 1)
