"""Auxiliary values: those that are compared if both sides have them, and otherwise only listed.

They are what a conversion is known to drop, such as a file's text, an optimizer's state beside a
model's weights, or the details of objects in memory.
"""

from collections.abc import Callable
from itertools import product, takewhile
from pickle import PicklingError
from typing import Any, NamedTuple

from tensormatch.backends.containers import Leaves, Other, Printed, RequiredKind, Walk, leaves
from tensormatch.backends.members import is_model, is_numeric, lineage
from tensormatch.core.paths import joined, last_key
from tensormatch.core.view import View
from tensormatch.pairing.maps.keys import template
from tensormatch.pairing.selection import Selection

_PLAIN = (str, dict, type(None))
_PICKLES = ("pytorch", "pickle")
_NOT_REQUIRING = ("xarray.", "torch.Tensor", "torch.nn.parameter.")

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
    _open_like_files(actual, expected)
    _open_like_files(expected, actual)
    _require_values(actual)
    _require_values(expected)
    _require_attributes(actual, expected)
    _require_attributes(expected, actual)
    _require_pickled_arrays(actual, expected)
    _require_pickled_arrays(expected, actual)
    _require_details(actual, expected)
    _require_details(expected, actual)
    _compare_classes(actual, expected)
    _compare_pickled_classes(actual, expected)
    _compare_pickled_classes(expected, actual)
    settled = {path for path, held in actual.details.items() if _is_equal(held, expected, path)}
    groups = _groups(actual, settled), _groups(expected, settled)
    if not any(groups):
        return {}
    mapped = _mapped_paths(expected.leaves, groups[1], selection)
    spellings: tuple[Spellings, Spellings] = (
        lambda path: {selection.renamed(path)},
        lambda path: {path, selection.renamed(path), *mapped.get(path, ())},
    )
    sides = list(zip((actual.leaves, expected.leaves), groups, spellings, strict=True))
    offered = [_paths(*side) | settled for side in sides]
    not_compared = {}
    for (side, own, spelled), partners in zip(sides, reversed(offered), strict=True):
        for root, group in own.items():
            if any(spelled(path) & partners for path in _claims(root, group)):
                side |= {path: leaf for path, leaf in group.leaves.items() if path not in side}
            elif selection.selects(*spelled(root)):
                not_compared[root] = group.kind
    for side, _, _ in sides:  # Text or an empty dict may face something that a file only lists.
        for path in not_compared.keys() & side.keys():
            if isinstance(leaf := side[path], Other) and isinstance(leaf.value, str | dict):
                del side[path]
    return not_compared


def _open_like_files(side: Walk, other: Walk) -> None:
    """Take apart each plain object that faces a pickled one, just as its file would be."""
    if not other.files:
        return
    pickled = {joined(root, key) for root, file in other.files.items() for key in file.auxiliary}
    for path, leaf in list(side.leaves.items()):
        if not isinstance(leaf, Other) or isinstance(leaf.value, _PLAIN) or is_model(leaf.value):
            continue
        is_blob = isinstance(leaf.value, bytes) and isinstance(other.leaves.get(path), View)
        if path not in pickled and not is_blob:
            continue
        from tensormatch.formats.pytorch.reader import as_pickled  # Few comparisons need it.

        try:
            contents = as_pickled(leaf.value, path)
        except (AttributeError, PicklingError, TypeError):  # Then it differs from any file's.
            continue
        del side.leaves[path]
        side.leaves.update({joined(path, key): view for key, view in contents.views.items()})
        side.details.update({joined(path, key): held for key, held in contents.auxiliary.items()})


def _require_values(side: Walk) -> None:
    """A file keeps beside its text the integers and objects that no tensor holds. They count."""
    for root, file in side.files.items():
        for key, value in file.auxiliary.items():
            if _is_required(file.skipped.get(key, "")):
                side.leaves[joined(root, key)] = Other(value)


def _is_required(kind: str) -> bool:
    return kind == "int" or isinstance(kind, RequiredKind)


def _require_attributes(side: Walk, other: Walk) -> None:
    """Other formats drop HDF5's and Zarr's attributes, but within one the numbers must stay."""
    for root, file in side.files.items():
        kind, partner = file.metadata.get("format"), other.files.get(root)
        is_alike = partner is not None and partner.metadata.get("format") == kind
        if is_alike and kind in ("hdf5", "zarr"):
            for key, value in file.auxiliary.items():
                if file.skipped[key] == "attribute" and "@_" not in key and type(value) is not str:
                    side.leaves.update(leaves(value, joined(root, key)))


def _require_pickled_arrays(side: Walk, other: Walk) -> None:
    """A pickle keeps the arrays that are set on a tensor or a dict, so another must have them."""
    for root, file in side.files.items():
        partner = other.files.get(root)
        if partner is None or partner.metadata.get("format") not in _PICKLES:
            continue
        for key, value in file.auxiliary.items():
            if file.skipped[key] == "tensor in an attribute" and not _is_in_module(key, file):
                side.leaves.update(leaves(value, joined(root, key)))


def _is_in_module(key: str, file: Any) -> bool:
    """Whether ``key`` lies in a whole module, whose state dict would leave its attributes out."""
    steps = key.partition("@")[0].split(".")
    owners = (".".join(steps[:length]) for length in range(len(steps) + 1))
    return any(f"{owner}@class" in file.auxiliary for owner in owners)


def _require_details(side: Walk, other: Walk) -> None:
    """Between two arrays or containers of one class, each public value but text needs a partner.

    The exceptions are xarray and PyTorch's plain tensors, since most operations drop or add
    the former's coordinates, and drop what is set on the latter.
    """
    for path, detail in list(side.details.items()):
        owner, _, name = path.partition("@") if "@" in path else path.rpartition(".")
        kind, partner = side.arrays.get(owner), other.arrays.get(owner)
        if not (kind and partner) or kind.__name__ != partner.__name__ or path in other.details:
            continue
        may_drop = f"{kind.__module__}.{kind.__name__}".startswith(_NOT_REQUIRING)
        is_kept = name and _is_public(name) and not may_drop
        if is_kept and (isinstance(detail, View | Printed) or is_numeric(detail)):
            side.leaves.update(leaves(side.details.pop(path), path))


def _compare_classes(actual: Walk, expected: Walk) -> None:
    """Unrelated objects differ though their attributes agree, as ``Normal`` and ``Laplace`` do."""
    for path, kind in expected.objects.items():
        own = actual.objects.get(path, kind)
        if not (own.__name__ in lineage(kind) or kind.__name__ in lineage(own)):
            actual.leaves[f"{path}@class"] = Other(own.__name__)
            expected.leaves[f"{path}@class"] = Other(kind.__name__)


def _compare_pickled_classes(side: Walk, other: Walk) -> None:
    """A pickle keeps an object's class as the text at the object's own path."""
    for root, file in other.files.items():
        for key, held in file.auxiliary.items():
            path = joined(root, key)
            if path not in side.objects or not (type(held) is str and file.skipped[key] == held):
                continue
            if last_key(held) not in lineage(side.objects[path]):
                side.leaves[f"{path}@class"] = Other(side.objects[path].__name__)
                other.leaves[f"{path}@class"] = Other(last_key(held))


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
            if _is_required(kind):
                continue
            path = joined(root, key)
            held = leaves(file.auxiliary[key], path) if key in file.auxiliary else {}
            groups[path] = _Group(kind, held)
    return groups


def _mapped_paths(
    expected: Leaves, groups: dict[str, _Group], selection: Selection
) -> dict[str, list[str]]:
    """The keys that a map's rules would give to each of expected's tensors."""
    if selection.map is None:
        return {}
    held = expected | {
        path: leaf for group in groups.values() for path, leaf in group.leaves.items()
    }
    paths = [path for path, leaf in held.items() if isinstance(leaf, View)]
    mapped: dict[str, list[str]] = {}
    for rule in selection.map.rules:
        target = template(rule.actual)
        for source, path in product(rule.tensors, paths):
            binding = template(source.key).match(path)
            if binding is not None and binding.keys() >= set(target.names):
                mapped.setdefault(path, []).append(target.key(binding))
    return mapped


def _claims(root: str, group: _Group) -> list[str]:
    """The paths at which anything on the other side means that ``group`` must be there too.

    Where both sides are whole objects, neither has dropped a public attribute that is no text.
    """
    if not group.leaves:
        return []
    claims, steps = [root, *group.leaves], root.split(".")
    is_value = isinstance(group.leaves.get(root), View) or group.kind.startswith("object ")
    if is_value and group.kind.endswith("attribute"):
        public = list(takewhile(_is_public, reversed(steps)))
        owners = range(len(steps) - len(public), len(steps))
        claims += [f"{'.'.join(steps[:length])}@class" for length in owners]
    return claims


def _is_public(name: str) -> bool:
    return not name.startswith("_") and "@" not in name


def _paths(side: Leaves, groups: dict[str, _Group], spelled: Spellings) -> set[str]:
    """Every path at which a side has something to compare."""
    paths = [*side]
    for root, group in groups.items():
        paths += [root, *group.leaves] if group.leaves else []
    return {spelling for path in paths for spelling in spelled(path)}
