"""The part of pairing that concerns loaded files: format conventions and auxiliary values.

A file can sit anywhere in a container. Both apply below the path at which it sits.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tensormatch.backends.containers import Leaves, Walk
from tensormatch.core.errors import Error
from tensormatch.core.paths import joined
from tensormatch.core.view import View
from tensormatch.pairing.auxiliary import add_auxiliary
from tensormatch.pairing.conventions import convention_for
from tensormatch.pairing.selection import Selection

if TYPE_CHECKING:
    from tensormatch.tensor.tensor_map import TensorMap

Files = Mapping[str, "TensorMap"]
"""The loaded files in one side of a comparison, by the path at which each sits."""


def reconcile(
    actual: Walk, expected: Walk, selection: Selection
) -> tuple[Leaves, Leaves, list[str], dict[str, str]]:
    """Undo the files' conventions, and add the auxiliary values that both sides have.

    Returns both sides' leaves, notes on what was undone, and the type of each thing that is
    listed but not compared. No path is renamed yet.
    """
    if not (actual.files or expected.files or actual.details or expected.details):
        return actual.leaves, expected.leaves, [], {}
    actual_leaves, actual_notes = _undo_conventions(
        "actual", actual.leaves, actual.files, expected.leaves, expected.files
    )
    expected_leaves, expected_notes = _undo_conventions(
        "expected", expected.leaves, expected.files, actual_leaves, actual.files
    )
    not_compared = add_auxiliary(
        actual._replace(leaves=actual_leaves), expected._replace(leaves=expected_leaves), selection
    )
    return actual_leaves, expected_leaves, actual_notes + expected_notes, not_compared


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
