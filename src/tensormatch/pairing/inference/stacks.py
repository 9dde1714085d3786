"""`flaw_in`: finds the faults that hide within one rule, among the layers or ranks it takes."""

import itertools
from collections.abc import Hashable

from tensormatch.pairing.inference.copies import Copies, Copy, Tensors
from tensormatch.pairing.inference.folding import keys_reached
from tensormatch.pairing.names import Stem

Numbers = tuple[int, ...]


def flaw_in(tensors: Tensors, copies: Copies) -> str | None:
    """What looks wrong in the copies of one tensor, which are in the order of their places."""
    if copy := next((each for each in copies if _is_shuffled(tensors, each)), None):
        return f"out of order: the layers, experts or ranks that start at {copy.source.key}"
    return _reordered(tensors, copies) or _uneven(tensors, copies) or _patched(tensors, copies)


def _is_stack(tensors: Tensors, copy: Copy) -> bool:
    """Whether both sides may be stacks of layers along their first axes."""
    rank = min(len(copy.block.origin), len(copy.block.source_origin))
    return rank > 1 and tensors.expected[copy.source.key].shape[0] in tensors.depths


def _is_shuffled(tensors: Tensors, copy: Copy) -> bool:
    """Whether two digits change places within a key's number, or within a stack's first axis.

    That is what four layers look like whose middle two were exchanged.
    """
    for one, other in itertools.permutations(copy.block.digits, 2):
        axes = one.actual.axis, one.source.axis
        if axes != (other.actual.axis, other.source.axis):
            continue
        is_crossed = 0 < one.actual.by < other.actual.by and one.source.by > other.source.by > 0
        if is_crossed and (min(axes) < 0 or (_is_stack(tensors, copy) and axes == (0, 0))):
            return True
    return False


def _keys(tensors: Tensors, copy: Copy) -> list[str]:
    moves = [(length, step) for length, step in copy.block.source_moves if step.axis < 0]
    return keys_reached(tensors.expected_names[copy.source.key], moves)


def _reordered(tensors: Tensors, copies: Copies) -> str | None:
    """A copy that goes back to an earlier layer than the same part of a source before it."""
    names = tensors.expected_names
    latest: dict[Hashable, tuple[tuple[Numbers, int], str]] = {}
    for copy in copies:
        origin = copy.block.source_origin
        layer, part = (origin[0], origin[1:]) if _is_stack(tensors, copy) else (0, origin)
        first, last = (pick(_keys(tensors, copy), key=names.__getitem__) for pick in (min, max))
        reached, key = latest.get((names[first].stem, part), (((), 0), ""))
        if (names[first].numbers, layer) < reached:
            order = f"{key} before {first}" if key != first else f"the slices of {key} reordered"
            return f"out of order: it holds {order}"
        latest[names[first].stem, part] = (names[last].numbers, layer), last
    return None


def _patched(tensors: Tensors, copies: Copies) -> str | None:
    """Parts of several sources of one shape that each keep their place, as in a mixed-up stack."""
    keys = sorted({copy.source.key for copy in copies})
    stay = all(copy.block.origin == copy.block.source_origin for copy in copies)
    if stay and len(keys) > 1 and len({tensors.expected[key].shape for key in keys}) == 1:
        return f"it is {keys[0]} in some slices, and {keys[1]} in others"
    return None


def _uneven(tensors: Tensors, copies: Copies) -> str | None:
    """A layer that gives other weights to a stack than the first does, or in another way."""
    layers: dict[tuple[str, Numbers], set[tuple[Stem, Hashable]]] = {}
    keys: dict[tuple[str, Numbers], str] = {}
    for copy in copies:
        steps = {digit[1:] for digit in copy.block.digits if digit.source.axis >= 0}
        way = copy.source._replace(key=""), frozenset(steps)
        for key in _keys(tensors, copy):
            stem, numbers = tensors.expected_names[key]
            if numbers:
                layers.setdefault((stem.parts[0], numbers), set()).add((stem, way))
                keys.setdefault((stem.parts[0], numbers), key)
    for one, other in itertools.pairwise(sorted(layers)):
        if one[0] == other[0] and layers[one] != layers[other]:
            return f"its layers are not made alike: compare {keys[one]} with {keys[other]}"
    return None
