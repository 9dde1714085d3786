"""The part of pairing that concerns loaded files: format conventions and auxiliary values.

A file can sit anywhere in a container. Both apply below the path at which it sits.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tensormatch.backends.containers import Leaves, Other, leaves
from tensormatch.core.errors import Error
from tensormatch.core.paths import joined
from tensormatch.core.view import View
from tensormatch.pairing.conventions import convention_for

if TYPE_CHECKING:
    from tensormatch.tensor.tensor_map import TensorMap

Files = Mapping[str, "TensorMap"]
"""The loaded files in one side of a comparison, by the path at which each sits."""


def reconcile_files(
    actual: Leaves,
    actual_files: Files,
    expected: Leaves,
    expected_files: Files,
    selects: Callable[[str], bool],
) -> tuple[Leaves, Leaves, list[str], dict[str, str]]:
    """Undo the files' conventions, and add the auxiliary values that both sides have.

    Returns both sides' leaves, notes on what was undone, and the type of each thing that is
    listed but not compared. ``selects`` tells whether the user wants a path compared.
    """
    actual, actual_notes = _undo_conventions(
        "actual", actual, actual_files, expected, expected_files
    )
    expected, expected_notes = _undo_conventions(
        "expected", expected, expected_files, actual, actual_files
    )
    sides = (actual, _auxiliary(actual_files)), (expected, _auxiliary(expected_files))
    skipped = _skipped(actual_files) | _skipped(expected_files)
    not_compared = {}
    for path, kind in skipped.items():
        if selects(path) and not _add_auxiliary(path, *sides):
            not_compared[path] = kind
    return (
        _without_objects(actual, not_compared),
        _without_objects(expected, not_compared),
        actual_notes + expected_notes,
        not_compared,
    )


def _undo_conventions(
    role: str, side: Leaves, files: Files, other: Leaves, other_files: Files
) -> tuple[Leaves, list[str]]:
    """A copy of ``side`` with its files in Hugging Face's conventions, and notes on the changes."""
    side, notes = dict(side), []
    for root, file in files.items():
        other_metadata = other_files[root].metadata if root in other_files else {}
        if undo := convention_for(file.metadata, other_metadata):
            stored = _views_below(root, side)
            restored, changes = undo(stored, _views_below(root, other))
            side = _replace(side, root, stored, restored)
            notes += [f"{joined(role, root)}: {change}" for change in changes]
    return side, notes


def _views_below(root: str, side: Leaves) -> dict[str, View]:
    """The tensors at or below ``root``, by their paths from there."""
    prefix = f"{root}." if root else ""
    return {
        path[len(prefix) :]: leaf
        for path, leaf in side.items()
        if isinstance(leaf, View) and (path == root or path.startswith(prefix))
    }


def _replace(side: Leaves, root: str, old: Mapping[str, View], new: Mapping[str, View]) -> Leaves:
    """``side`` with ``new`` in the position of ``old``. Both have paths from ``root``."""
    removed = {joined(root, key) for key in old}
    items = [(path, leaf) for path, leaf in side.items() if path not in removed]
    position = next((index for index, path in enumerate(side) if path in removed), 0)
    items[position:position] = [(joined(root, key), view) for key, view in new.items()]
    replaced: Leaves = {}
    for path, leaf in items:
        if path in replaced:
            raise Error(f"two values have the path {path!r}")
        replaced[path] = leaf
    return replaced


def _skipped(files: Files) -> dict[str, str]:
    return {
        joined(root, key): kind
        for root, file in files.items()
        for key, kind in file.skipped.items()
    }


def _auxiliary(files: Files) -> dict[str, Any]:
    return {
        joined(root, key): value
        for root, file in files.items()
        for key, value in file.auxiliary.items()
    }


def _add_auxiliary(path: str, *sides: tuple[Leaves, dict[str, Any]]) -> bool:
    """Add the auxiliary values at ``path`` to the leaves, if each side has something there."""
    if not all(path in side or path in auxiliary for side, auxiliary in sides):
        return False
    values = [(side, _read(auxiliary[path])) for side, auxiliary in sides if path in auxiliary]
    if all(isinstance(value, dict) and not value for _, value in values):  # Files without tensors.
        return False
    for side, value in values:
        for below, leaf in leaves(value, path).items():
            side.setdefault(below, leaf)
    return True


def _read(value: Any) -> Any:
    """An auxiliary file is held as a function, so that it is opened only when it is compared."""
    return value() if callable(value) else value


def _without_objects(side: Leaves, not_compared: Mapping[str, str]) -> Leaves:
    """Drop the plain objects that face something a file only lists. Tensors always stay."""
    return {
        path: leaf
        for path, leaf in side.items()
        if path not in not_compared or not isinstance(leaf, Other)
    }
