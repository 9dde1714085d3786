"""What pairing must know of loaded files: their formats' conventions, and what they set aside."""

from typing import Any

from tensormatch.backends.containers import Leaves, Other, is_tensor_map, leaves
from tensormatch.check.options import Options
from tensormatch.core.view import View
from tensormatch.pairing.conventions import reconcile


def settled(
    mine: Leaves, actual: Any, theirs: Leaves, expected: Any, options: Options
) -> tuple[Leaves, Leaves, list[str], dict[str, str]]:
    """Both sides' leaves, notes on what was accepted, and the types of what is not compared."""
    mine, theirs, notes = _reconciled(mine, actual, theirs, expected)
    maps = [side for side in (actual, expected) if is_tensor_map(side)]
    skipped = {
        path: kind for m in maps for path, kind in m.skipped.items() if options.selects(path)
    }
    for path in list(skipped):
        if _add_spare(path, (actual, mine), (expected, theirs)):
            del skipped[path]
    return _without(mine, skipped), _without(theirs, skipped), notes, skipped


def _reconciled(
    mine: Leaves, actual: Any, theirs: Leaves, expected: Any
) -> tuple[Leaves, Leaves, list[str]]:
    """With the names and orders that the files' formats account for brought into line."""
    views = [{p: v for p, v in side.items() if isinstance(v, View)} for side in (mine, theirs)]
    metadata: list[Any] = [
        side.metadata if is_tensor_map(side) else {} for side in (actual, expected)
    ]
    new_mine, new_theirs, notes = reconcile(views[0], metadata[0], views[1], metadata[1])
    rest = [{p: v for p, v in side.items() if not isinstance(v, View)} for side in (mine, theirs)]
    return {**new_mine, **rest[0]}, {**new_theirs, **rest[1]}, notes


def _add_spare(path: str, *sides: tuple[Any, Leaves]) -> bool:
    """Add what a file has set aside at ``path``, if the other side has something there too."""
    spares = [(side.spare if is_tensor_map(side) else {}, found) for side, found in sides]
    if not all(path in spare or path in found for spare, found in spares):
        return False
    held = [(spare[path], found) for spare, found in spares if path in spare]
    held = [(value() if callable(value) else value, found) for value, found in held]
    if all(isinstance(value, dict) and not value for value, _ in held):  # Files without tensors.
        return False
    for value, found in held:
        found |= {p: leaf for p, leaf in leaves(value, path).items() if p not in found}
    return True


def _without(side: Leaves, objects: dict[str, str]) -> Leaves:
    """Drop what faces an object that a file only lists, unless that would hide a tensor."""
    return {p: leaf for p, leaf in side.items() if p not in objects or not isinstance(leaf, Other)}
