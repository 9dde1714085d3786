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
from tensormatch.pairing.lost_ranks import require_all_ranks
from tensormatch.pairing.selection import Selection

if TYPE_CHECKING:
    from tensormatch.pairing.conventions.aligned import Aligned


_CONVERTED = ("gguf", "onnx")
"""The formats that have conventions."""


def reconcile(
    actual: Walk, expected: Walk, selection: Selection
) -> tuple[Leaves, Leaves, list[str], dict[str, str]]:
    """Apply the files' conventions, and add the auxiliary values that both sides have.

    Returns both sides' leaves, notes on what was undone, and the type of each thing that is
    listed but not compared. No path is renamed yet.
    """
    if not any(side.files or side.details or side.holders for side in (actual, expected)):
        return actual.leaves, expected.leaves, [], {}
    sides = {"actual": actual, "expected": expected}
    notes: list[str] = []
    dispensable: dict[str, str] = {}
    # Expected goes first, so that an optimized ONNX model finds the names of a plain one's weights.
    for role, other_role in (("expected", "actual"), ("actual", "expected")):
        for root, file in sides[role].files.items():
            require_all_ranks(file, root, sides[other_role].leaves, selection)
            if file.metadata.get("format") in _CONVERTED:
                sides[role], sides[other_role], aligned = _align(
                    root, sides[role], sides[other_role]
                )
                notes += [f"{joined(role, root)}: {note}" for note in aligned.notes()]
                dispensable |= {
                    joined(root, key): kind for key, kind in aligned.dispensable.items()
                }
    actual, expected = (side._replace(leaves=dict(side.leaves)) for side in sides.values())
    not_compared = _drop_unpaired(dispensable, actual.leaves, expected.leaves, selection)
    not_compared |= add_auxiliary(actual, expected, selection)
    return actual.leaves, expected.leaves, notes, not_compared


def _align(root: str, side: Walk, other: Walk) -> tuple[Walk, Walk, "Aligned"]:
    """Both sides, once the conventions of the file at ``root`` of ``side`` are applied."""
    from tensormatch.pairing.conventions.formats import align  # Other files need none of it.

    stored, original = _views_below(root, side.leaves), _views_below(root, other.leaves)
    aligned = align(side.files[root], stored, other.files.get(root), original)
    return (
        side._replace(leaves=_replace(side.leaves, root, stored, aligned.stored)),
        other._replace(leaves=_replace(other.leaves, root, original, aligned.original)),
        aligned,
    )


def _drop_unpaired(
    dispensable: Mapping[str, str], actual: Leaves, expected: Leaves, selection: Selection
) -> dict[str, str]:
    """Take out the dispensable tensors that no rename gives a partner, and return their kinds."""
    if not dispensable:
        return {}
    offered = set(map(selection.renamed, actual))
    wanted = {*expected, *map(selection.renamed, expected)}
    dropped: dict[str, str] = {}
    for path, kind in dispensable.items():
        spellings = {path, selection.renamed(path)}
        for side, partners in ((actual, wanted), (expected, offered)):
            if path in side and partners.isdisjoint(spellings):
                del side[path]
                dropped |= {path: kind} if selection.selects(*spellings) else {}
    return dropped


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
