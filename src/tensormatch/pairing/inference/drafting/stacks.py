"""`flaw_in`: finds the faults that hide within one rule, among the layers or ranks it takes."""

import itertools
from collections.abc import Hashable

from tensormatch.pairing.inference.drafting.folding import keys_reached
from tensormatch.pairing.inference.search.copies import Copies, Copy, Tensors
from tensormatch.pairing.inference.search.strides import Step, on_key
from tensormatch.pairing.names import Stem

Numbers = tuple[int, ...]


def flaw_in(tensors: Tensors, copies: Copies) -> str | None:
    """What looks wrong in the copies of one tensor, which are in the order of their places."""
    if copy := next((each for each in copies if _is_shuffled(tensors, each)), None):
        return f"out of order: the layers, experts or ranks that start at {copy.source.key}"
    return _uneven(tensors, copies) or _reordered(tensors, copies) or _patched(tensors, copies)


def _is_stack(tensors: Tensors, copy: Copy) -> bool:
    """Whether both sides may be stacks of layers along their first axes."""
    rank = min(len(copy.block.origin), len(copy.block.source_origin))
    return rank > 1 and tensors.expected[copy.source.key].shape[0] in tensors.depths


def _is_shuffled(tensors: Tensors, copy: Copy) -> bool:
    """Whether two digits that count layers, experts or ranks together change places.

    That is what four layers look like whose middle two were exchanged.
    """
    # The numbers in keys, which are the axes below 0, count such things. So does a stack's axis 0.
    from_stack = _is_stack(tensors, copy)
    to_stack = from_stack and len(copy.block.origin) == len(copy.block.source_origin)
    moving = [digit for digit in copy.block.digits if digit.actual.by and digit.source.by]
    for one, other in itertools.permutations(moving, 2):
        if not (_is_outer(one.actual, other.actual) and _is_outer(other.source, one.source)):
            continue
        axes = {one.actual.axis, other.actual.axis}
        source_axes = {one.source.axis, other.source.axis}
        if len(axes) == len(source_axes) == 1 and min(*axes, *source_axes) < 0:
            return True
        counts = max(axes) < 0 or (max(axes) == 0 and (to_stack or max(source_axes) < 0))
        source_counts = max(source_axes) < 0 or (max(source_axes) == 0 and from_stack)
        if 1 in (len(axes), len(source_axes)) and counts and source_counts:
            return True
    return False


def _is_outer(one: Step, other: Step) -> bool:
    """Whether ``one`` is the slower digit. A key's numbers come first, and then the axes."""
    places = [(axis >= 0, max(axis, ~axis), -by) for axis, by in (one, other)]
    return places[0] < places[1]


def _keys(tensors: Tensors, copy: Copy) -> list[str]:
    moves = on_key(copy.block.source_moves)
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
