"""Writes a value to a snapshot, and rebuilds one that is judged as the value itself would be.

The file holds the tensors. Its metadata holds the rest, each kind as JSON under a key of its own.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensormatch.backends.containers import Holder, Leaves, Other, Unreadable, Walk, leaves, walk
from tensormatch.backends.numbers import Numbers, numbers_view
from tensormatch.backends.text import VALUES, Printed
from tensormatch.check.attributes import level_names
from tensormatch.core.errors import Error
from tensormatch.core.names import Names
from tensormatch.core.view import View
from tensormatch.formats import save
from tensormatch.tensor.tensor_map import TensorMap

VERSION = "1"
_VERSION_KEY = "snapshot_format"
_OTHERS = "snapshot_others"
"""Text, ``None``, empty dicts, and ints that no dtype holds, by path."""
_NUMBERS = "snapshot_numbers"
"""The tensors that were Python's numbers, each with the flat positions of ints among floats."""
_AUXILIARY = "snapshot_auxiliary"
"""The paths that are compared only if the new value has them too."""
_LABELS = "snapshot_labels"
_LEVELS = "snapshot_levels"
"""The names of the labels' levels."""
_HOLDERS = "snapshot_holders"
_PRINTED = "snapshot_printed"
"""The class of each value that is kept as the text that it prints as, such as a date."""


def write(value: Any, path: Path, test: str) -> None:
    found = walk(value).with_files()
    auxiliary = {key: leaf for key, leaf in _auxiliary(found).items() if key not in found.leaves}
    tensors, others = _split(found.leaves | auxiliary)
    notes = {
        _OTHERS: others,
        _PRINTED: {key: text.kind for key, text in others.items() if isinstance(text, Printed)},
        _NUMBERS: {key: _ints(view) for key, view in tensors.items() if isinstance(view, Numbers)},
        _AUXILIARY: list(auxiliary),
        _HOLDERS: found.holders,
        _LABELS: _of_each_index(tensors, _Labels.of),
        _LEVELS: _of_each_index(tensors, level_names),
    }
    metadata = {name: json.dumps(note) for name, note in notes.items() if note}
    save(tensors, path, metadata={_VERSION_KEY: VERSION, "test": test, **metadata})


def rebuilt(stored: TensorMap) -> Walk:
    """What `walk` found in the value that a loaded snapshot stands for."""
    metadata = stored.metadata
    if (version := metadata.get(_VERSION_KEY, VERSION)) != VERSION:
        raise Error(
            f"{metadata['path']} is a snapshot of format version {version!r}, while this "
            f"tensormatch reads version {VERSION}; upgrade tensormatch"
        )
    try:
        names = (_OTHERS, _PRINTED, _NUMBERS, _AUXILIARY, _LABELS, _LEVELS, _HOLDERS)
        notes = {name: json.loads(metadata.get(name, "{}")) for name in names}
        values = _restored(stored.views(), notes) | notes[_OTHERS]
        for key, kind in notes[_PRINTED].items():
            values[key] = _as_printed(values[key], kind)
        details = {key: values.pop(key) for key in notes[_AUXILIARY]}
        holders = {
            key: Holder(form, tuple(lineage), has_extras)
            for key, (form, lineage, has_extras) in notes[_HOLDERS].items()
        }
        return walk(values)._replace(details=details, holders=holders)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Error(f"{metadata['path']}: the snapshot's metadata is damaged") from error


def _auxiliary(found: Walk) -> Leaves:
    held: Leaves = {}
    for path, detail in found.details.items():
        held |= {path: detail} if isinstance(detail, Unreadable) else leaves(detail, path)
    return held


def _as_printed(text: str, kind: str) -> Printed | bytes:
    return text.encode("latin-1") if kind == "bytes" else Printed(text, kind)


def _split(found: Leaves) -> tuple[dict[str, View], dict[str, Any]]:
    tensors, others = {}, {}
    for key, leaf in found.items():
        if isinstance(leaf, Unreadable):
            raise leaf.error
        if isinstance(leaf, Numbers) and leaf.data.dtype == object and leaf.type_name != "complex":
            others[key] = leaf.data.tolist()
        elif not isinstance(leaf, Other):
            tensors[key] = leaf
        elif leaf.value is None or isinstance(leaf.value, str | dict):  # The dict is empty.
            others[key] = leaf.value
        elif isinstance(leaf.value, bytes):
            others[key] = Printed(leaf.value.decode("latin-1"), "bytes")
        elif isinstance(leaf.value, VALUES):
            others[key] = Printed.of(leaf.value)
        else:
            raise Error(
                "a snapshot holds tensors, numbers, strings and None, but "
                f"{repr(key) if key else 'the value'} is a {type(leaf.value).__name__}"
            )
    return tensors, others


def _ints(numbers: Numbers) -> list[int]:
    return numbers.ints().reshape(-1).nonzero()[0].tolist() if numbers.mixed else []


def _of_each_index(tensors: dict[str, View], note: Callable[[Any], Any]) -> dict[str, Any]:
    return {
        key: {axis: note(index) for axis, index in view.labels.items()}
        for key, view in tensors.items()
        if view.labels
    }


def _restored(views: dict[str, Any], notes: dict[str, Any]) -> dict[str, Any]:
    """The tensors, as Python's numbers or with labels if they were so."""
    for key, ints in notes[_NUMBERS].items():
        items = views[key].values().astype(object)
        items.flat[ints] = [int(items.flat[at].real) for at in ints]
        views[key] = numbers_view(items.tolist()) if items.size else views[key]
    for key, axes in notes[_LABELS].items():
        labels = {axis: _Labels(axes[axis]) for axis in axes}
        for axis, names in notes[_LEVELS].get(key, {}).items():
            labels[axis].names = tuple(names)
        views[key] = views[key].replace(labels=labels)
    return views


class _Labels(list[Any]):
    """The stored labels of one axis, which answer as a pandas index would."""

    names: Names = ()

    @classmethod
    def of(cls, index: Any) -> "_Labels":
        return cls(label if _is_number(label) else repr(label) for label in index.tolist())

    def equals(self, other: Any) -> bool:
        return other is self or self == _Labels.of(other)


def _is_number(label: Any) -> bool:
    return isinstance(label, int | float) and label == label
