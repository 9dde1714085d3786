"""Places a tensor as a solved neighbor is placed, as a bias follows its weight.

A short vector has too few values to locate, and a constant has none. So the neighbor's copies are
projected on the axes that both tensors have, and the values only have to agree.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from tensormatch.core.boxes import Shape
from tensormatch.pairing.inference.search.copies import Copies, Copy, Tensors, fingerprints
from tensormatch.pairing.inference.search.locating import SMALL
from tensormatch.pairing.inference.search.strides import STILL, Block, Digit, Step, merged
from tensormatch.pairing.maps.rules import Source
from tensormatch.pairing.names import module_of

Axes = tuple[int, ...]


def follow(tensors: Tensors, key: str, neighbor: str, copies: Copies, first: Source) -> Copies:
    """The copies of ``key``, if it is made as ``neighbor`` is, but starting from ``first``."""
    actual = tensors.actual[key]
    if actual.size > SMALL:
        return []
    pairs = list(_counterparts(tensors, copies, first))
    model = tensors.view(copies[0].source).shape
    inherited = [(copy, _with_arithmetic(source, copy.source)) for copy, source in pairs]
    ways = itertools.product(
        [pairs]
        if inherited == pairs or tensors.view(first).dtype.kind != "float"
        else [pairs, inherited],
        _embeddings(actual.shape, tensors.actual[neighbor].shape),
        _embeddings(tensors.view(first).shape, model),
    )
    for chosen, axes, source_axes in ways:
        projected = [_projected(tensors, copy, each, axes, source_axes) for copy, each in chosen]
        found = [copy for copy in dict.fromkeys(projected) if copy]
        if all(projected) and _fill(tensors, key, found) and tensors.holds(key, found):
            return found
    return []


def _with_arithmetic(source: Source, model: Source) -> Source:
    """``source`` scaled as ``model`` is. A scale that is folded into a layer has its bias too."""
    return model._replace(key=source.key, flip=(), reshape=None)


def _counterparts(tensors: Tensors, copies: Copies, first: Source) -> Iterator[tuple[Copy, Source]]:
    """Each copy with the source that is to it what ``first`` is to the first, if there is one."""
    names, leader = tensors.expected_names, copies[0].source.key
    wanted = names[first.key]
    for copy in copies:
        if module_of(first.key) == module_of(leader):
            key = module_of(copy.source.key) + first.key.removeprefix(module_of(leader))
        elif names[copy.source.key].stem == names[leader].stem:
            moves = np.subtract(names[copy.source.key].numbers, names[leader].numbers).tolist()
            if any(moves[len(wanted.numbers) :]):
                continue
            moves += [0] * len(wanted.numbers)
            key = wanted.stem.key([n + by for n, by in zip(wanted.numbers, moves, strict=False)])
        else:
            continue
        if key in tensors.expected:
            yield copy, first._replace(key=key)


def _embeddings(shape: Shape, larger: Shape) -> Iterator[Axes]:
    """Each choice of the axes of ``larger`` that gives ``shape``."""
    choices = itertools.combinations(range(len(larger)), len(shape))
    return (axes for axes in choices if tuple(larger[axis] for axis in axes) == shape)


def _projected(
    tensors: Tensors, copy: Copy, source: Source, axes: Axes, source_axes: Axes
) -> Copy | None:
    """``copy`` without the other axes, if it moves the remaining ones only among themselves."""
    model = tensors.view(copy.source).shape
    if len(model) <= max(source_axes, default=-1):
        return None
    if tensors.view(source).shape != tuple(model[axis] for axis in source_axes):
        return None
    digits = []
    for length, step, source_step in copy.block.digits:
        if source_step.by and (step.axis in axes) != (source_step.axis in source_axes):
            return None
        if step.axis in axes:
            moved = source_step.by and Step(source_axes.index(source_step.axis), source_step.by)
            digits.append(Digit(length, Step(axes.index(step.axis), step.by), moved or STILL))
    origin = tuple(copy.block.origin[axis] for axis in axes)
    source_origin = tuple(copy.block.source_origin[axis] for axis in source_axes)
    return Copy(source, Block(origin, source_origin, merged(digits)))


def _fill(tensors: Tensors, key: str, copies: Copies) -> bool:
    """Whether ``copies`` leave only zeros, and overlap only as replicas of one tensor do."""
    actual = tensors.actual[key]
    counts = np.zeros(actual.shape, np.int32)
    for _, block in {(tensors.expected_names[c.source.key].stem, c.block) for c in copies}:
        block.in_actual(counts)[...] += 1
    return counts.max() == 1 and not fingerprints(actual, actual.dtype)[counts == 0].any()
