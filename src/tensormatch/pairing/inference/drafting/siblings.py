"""Finds a step that a tensor lacks, though the tensors beside it show that it needs one.

A step that only one tensor has is no fault in itself: converters scale an embedding, and in some
models the final norm is of another kind than the layers', or only the MLP is stored transposed.
"""

from collections.abc import Hashable, Iterable, Iterator
from typing import Literal

from tensormatch.core.boxes import leading
from tensormatch.core.grouping import grouped
from tensormatch.core.view import View
from tensormatch.pairing.inference.drafting.drafts import Draft, Suspect
from tensormatch.pairing.inference.search.copies import Tensors
from tensormatch.pairing.names import leaf_of, module_of, module_roles

_CROSSED = frozenset({(0, 1), (1, 0)})
_KERNEL = "kernel"
"""Flax's and Keras' name for a weight, which is (in, out) in every module."""


def unlike_siblings(tensors: Tensors, singles: list[Draft]) -> Iterator[Suspect]:
    """The drafts that lack such a step. Any step may fit a constant, so it is never suspect."""
    makers = {source: single for single in singles for source in single.evidence.sources}
    for keys in _queries_and_keys(tensors, makers):
        for key, reason in (*_unpermuted(makers, keys), *_unscaled(tensors, makers, keys)):
            if tensors.varies(key):
                yield makers[key], reason
    whole = [each for each in singles if _is_whole_matrix(tensors, each)]
    for matrices in grouped(whole, _family).values():
        yield from _untransposed(tensors, matrices)


def _queries_and_keys(tensors: Tensors, sources: Iterable[str]) -> Iterator[list[str]]:
    """The weights and biases of these two projections, for each attention module."""
    projections = [key for key in sources if module_roles(key) in (["query"], ["key"])]
    for keys in grouped(projections, _parent).values():
        matrices = [key for key in keys if len(tensors.expected[key].shape) > 1]
        # Latent attention has more, and rotates only some of them.
        if sorted(module_roles(key)[0] for key in matrices) == ["key", "query"]:
            yield [key for key in keys if module_of(key) in map(module_of, matrices)]


def _unpermuted(makers: dict[str, Draft], keys: list[str]) -> Iterator[tuple[str, str]]:
    """A rotary permutation that one of these tensors lacks, and another has."""
    shuffled = [key for key in keys if key in makers[key].evidence.shuffled]
    for key in (key for key in keys if shuffled and key not in shuffled):
        yield key, f"the rows of {shuffled[0]} are permuted, but not those of {key}"


def _unscaled(
    tensors: Tensors, makers: dict[str, Draft], keys: list[str]
) -> Iterator[tuple[str, str]]:
    """A factor that only the query's weight or its bias has. If the keys have one too, it may
    belong to their common input, which leaves the biases as they are.
    """
    keys = [key for key in keys if len(tensors.expected[key].shape) > 1 or leaf_of(key) == "bias"]
    queries = [key for key in keys if module_roles(key) == ["query"]]
    scaled = [key for key in keys if key in makers[key].evidence.scaled]
    if scaled and set(scaled) < set(queries):
        (key, *_) = (key for key in queries if key not in scaled)
        yield key, f"{scaled[0]} is scaled, but not {key}"


def _untransposed(tensors: Tensors, matrices: list[Draft]) -> Iterator[Suspect]:
    """Matrices that only have the right shape: square ones, and those that were reshaped."""
    ways = grouped(matrices, _way)
    transposed, kept = ways.get("transposed", []), ways.get("kept", [])
    if not transposed:
        return
    example = f"{transposed[0].evidence.actual[0]} is transposed"
    for single in ways.get("reshaped", []):
        yield single, f"it is only reshaped, but {example}"
    if len(transposed) > 1 and not any(map(_is_square, transposed)) and all(map(_is_square, kept)):
        for single in kept:
            if not _is_symmetric(tensors.expected[single.evidence.sources[0]]):
                yield single, f"it is square and left as it is, but {example}"


def _is_whole_matrix(tensors: Tensors, single: Draft) -> bool:
    """Whether this is one matrix of a layer, in its own shape or the reverse."""
    (source, *others), (shape, source_shape) = single.evidence.sources, single.evidence.shapes
    is_matrix = len(shape) == 2 and min(shape) > 1 and sorted(shape) == sorted(source_shape)
    return is_matrix and not others and bool(single.stems[1].widths) and tensors.varies(source)


def _family(single: Draft) -> Hashable:
    """What the matrices have in common that must all be stored one way round."""
    keys = single.evidence.actual[0], single.evidence.sources[0]
    leaves = tuple(map(leaf_of, keys))
    has_one_kernel = leaves.count(_KERNEL) == 1
    return leaves, single.constants if has_one_kernel else tuple(map(_parent, keys))


def _way(single: Draft) -> Literal["transposed", "tiled", "kept", "reshaped"]:
    if single.evidence.axes >= _CROSSED:
        return "transposed" if single.evidence.axes == _CROSSED else "tiled"
    shape, source_shape = single.evidence.shapes
    return "kept" if shape == source_shape else "reshaped"


def _is_square(single: Draft) -> bool:
    return len(set(single.evidence.shapes[0])) == 1


def _is_symmetric(square: View) -> bool:
    corner = square.values(leading(square.shape, 64))
    return bool((corner == corner.T).all())


def _parent(key: str) -> str:
    """The module that holds the module of ``key``."""
    return module_of(module_of(key)[:-1])
