"""The steps of a rule, each from lazy views to a lazy view."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from einops import EinopsError
from einops.array_api import repeat

from tensormatch.core.assembled import Assembled, Piece, concatenate, filled
from tensormatch.core.boxes import Shape, whole, with_item, with_range
from tensormatch.core.dtypes import DTYPES, DType, dtype_of
from tensormatch.core.errors import Error
from tensormatch.core.view import View
from tensormatch.pairing.maps.rules import Source, Take, Zeros

MAX_VALUES = 1 << 44
"""The most values that a step may give. A repeat or a padding costs the map's author nothing."""


def prepared(view: View, source: Source) -> View:
    """``view`` after the steps that come before the pattern."""
    if source.take:
        view = _taken(view, source.take)
    for axis in source.flip:
        _require_axis(view, axis, "flip")
        backward = np.arange(view.shape[axis])[::-1]
        view = view.rearranged(partial(View.select, axis=axis, indices=backward))
    if source.pad:
        if len(source.pad) != len(view.shape):
            raise Error(f"pad needs a number for each axis of the shape {view.shape}")
        shape = _bounded(tuple(map(sum, zip(view.shape, source.pad, strict=True))))
        view = view.rearranged(partial(_padded, shape))
    if source.reshape is not None:
        if math.prod(source.reshape) != view.size:
            raise Error(f"reshape cannot turn the shape {view.shape} into {source.reshape}")
        view = reshaped(view, _bounded(source.reshape))
    return view


def _padded(shape: Shape, view: View) -> View:
    return Assembled(view.dtype, shape, [Piece((0,) * len(shape), view)])


def _taken(view: View, take: Take) -> View:
    _require_axis(view, take.axis, "take")
    axis, length = take.axis, view.shape[take.axis]
    every = take.every or length
    if take.stop > every:
        raise Error(f"take stops at {take.stop}, beyond the {every} slices that there are")
    if length % every:
        raise Error(f"take has every = {every}, which does not divide {length}")
    runs = _split(view, axis, length // every)
    box = with_range(whole(runs.shape), axis + 1, take.start, take.stop)
    return _merged(runs.rearranged(lambda each: each.crop(box)), axis)


def reshaped(view: View, shape: Shape) -> View:
    return view if view.shape == shape else view.rearranged(lambda each: each.reshape(shape))


def _split(view: View, axis: int, groups: int) -> View:
    shape = view.shape
    return reshaped(view, (*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :]))


def _merged(view: View, axis: int) -> View:
    shape = view.shape
    return reshaped(view, (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))


def stacked(views: Sequence[View], counts: Shape) -> View:
    """``views`` of one shape along new leading axes, which have these lengths."""
    if not counts:
        return views[0]
    if odd := [view.shape for view in views if view.shape != views[0].shape]:
        raise Error(f"shapes {views[0].shape} and {odd[0]} cannot be stacked")
    joined = concatenate([reshaped(view, (1, *view.shape)) for view in views], 0)
    return reshaped(joined, (*counts, *views[0].shape))


def unstacked(view: View, index: Sequence[int]) -> View:
    """The tensor at ``index`` of the leading axes."""
    if not index:
        return view
    inner = view.shape[len(index) :]
    box = (*(slice(at, at + 1) for at in index), *whole(inner))
    return reshaped(view.rearranged(lambda each: each.crop(box)), inner)


def fused(parts: Sequence[View | Zeros], axis: int, groups: int) -> View:
    """``parts`` concatenated along ``axis``, taking turns ``groups`` times."""
    first = next(part for part in parts if isinstance(part, View))
    if len(parts) == 1:
        return first
    views = []
    for part in parts:
        _require_axis(first if isinstance(part, Zeros) else part, axis, "concat")
        if isinstance(part, Zeros):
            shape = with_item(first.shape, axis, part.length)
            part = Assembled(first.dtype, _bounded(shape), [])
        if part.shape[axis] % groups:
            raise Error(f"groups = {groups} does not divide axis {axis} of the shape {part.shape}")
        views.append(part)
    plain = concatenate(views, axis)  # Its errors name the shapes as the user knows them.
    if groups == 1:
        return plain
    return _merged(concatenate([_split(view, axis, groups) for view in views], axis + 1), axis)


def axis_names(pattern: str) -> set[str]:
    return set(re.findall(r"[^\W\d]\w*", pattern))


def rearranged(view: View, pattern: str, sizes: Mapping[str, int]) -> View:
    """``view`` after a pattern of einops. Sizes of axes that the pattern lacks are ignored."""
    names = axis_names(pattern)
    lengths = {name: size for name, size in sizes.items() if name in names}
    if pattern.count("->") != 1:
        raise Error("rearrange needs one '->' between the axes before and after")
    if reserved := lengths.keys() & {"tensor", "pattern", "reduction"}:
        raise Error(f"einops takes no size for an axis that is named {min(reserved)!r}")
    try:
        return repeat(_Array(view), pattern, **lengths).view
    except (EinopsError, ArithmeticError, ValueError) as error:
        cause = " ".join(str(error).rpartition("}.\n")[2].split())
        raise Error(f"rearrange does not fit the shape {view.shape}: {cause}") from None


class _Array(NamedTuple):
    """A view as an array of the array API standard, with as much of it as einops calls."""

    view: View

    @property
    def shape(self) -> Shape:
        return self.view.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __array_namespace__(self) -> type["_Array"]:
        return _Array

    def reshape(self, shape: Sequence[int]) -> "_Array":
        return _Array(reshaped(self.view, tuple(shape)))

    def permute_dims(self, order: Sequence[int]) -> "_Array":
        return _Array(self.view.rearranged(lambda each: each.permute(order)))

    def expand_dims(self, axis: int) -> "_Array":
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def broadcast_to(self, shape: Sequence[int]) -> "_Array":
        bounded = _bounded(tuple(shape))
        return _Array(self.view.rearranged(lambda each: View.broadcast(each, bounded)))


def computed(view: View, source: Source) -> View:
    """``view`` after the steps that change values."""
    dtype = dtype_of(source.dtype or view.dtype)
    changes = (source.multiply, source.divide, source.add, source.function) != (1, 1, 0, None)
    if not changes and dtype is view.dtype:
        return view
    if view.dtype.kind != "float" or dtype.kind != "float" or view.quantization:
        raise Error(f"only floats can be scaled, shifted or cast, not {view.type_name} to {dtype}")
    return view.map(partial(compute, source, view.dtype), dtype)


def compute(source: Source, stored: DType, carried: np.ndarray) -> np.ndarray:
    """The carriers that the arithmetic of ``source`` gives for these of the type ``stored``."""
    working = DTYPES["float64" if stored.bits > 32 else source.compute].carrier
    with np.errstate(all="ignore"):
        values = stored.decode(carried).astype(working, copy=False)
        if source.multiply != 1:
            values = values * working.type(source.multiply)
        if source.divide != 1:
            values = values / working.type(source.divide)
        if source.add:
            values = values + working.type(source.add)
        if source.function:
            values = source.function(values)
    return dtype_of(source.dtype or stored).encode(np.asarray(values))


def numbered(shape: Shape, number: int) -> View:
    """A stand-in for a tensor that holds ``number`` everywhere, to trace where its values go."""
    return filled(DTYPES["int64"], shape, number)


def _require_axis(view: View, axis: int, step: str) -> None:
    if axis >= len(view.shape):
        raise Error(f"{step} names axis {axis}, which the shape {view.shape} lacks")


def _bounded(shape: Shape) -> Shape:
    if math.prod(size or 1 for size in shape) > MAX_VALUES:
        raise Error(f"the shape {shape} has more than 2**44 values")
    return shape
