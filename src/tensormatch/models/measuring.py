"""The error of one pair of outputs."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensormatch.backends.containers import leaves
from tensormatch.check import masks
from tensormatch.check.evaluation import TensorComparison
from tensormatch.check.options import Options
from tensormatch.check.tolerances import ANY_FINITE
from tensormatch.core.boxes import Box, Shape
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.errors import Error
from tensormatch.core.view import ArrayView, View
from tensormatch.engine import scan
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.statistics import Statistics
from tensormatch.models.keys import Key
from tensormatch.models.pairing import Paired
from tensormatch.models.runs import spellings
from tensormatch.models.transformers import cache_mask, is_cache

_FILL = 9e3
"""From this size on, a value may be what a mask filled in: -1e4, -1e9, or a type's lowest."""


class Measure(NamedTuple):
    case: TensorComparison
    """Under the options for this layer, with its mask."""
    explicit: bool
    """Whether the user chose a criterion."""
    tally: Statistics | None
    """``None`` if the shapes differ."""
    rel_l2: float = math.inf
    """Infinite also where NaN or infinities differ."""

    @property
    def floats(self) -> bool:
        return all(dtype.grid for dtype in self.case.types)


class Meter:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.masked = False
        """Whether a mask has applied to any output."""
        self._known: dict[tuple[int, ...], Measure] = {}
        self._options: dict[tuple[str, ...], Options] = {}

    def distance(self, pair: Paired) -> float:
        return self.measure(pair).rel_l2

    def rows(self, key: Key, shape: Shape) -> np.ndarray | None:
        return _rows(self._options_at(key).mask, key, shape)

    def measure(self, pair: Paired) -> Measure:
        """A module that returns what its last child did shares its view, and so its scan."""
        options = self._options_at(pair.expected.key)
        views = pair.actual.view, pair.expected.view
        named = pair.actual.key if is_cache(pair.actual.key) else pair.expected.key
        rows = _rows(options.mask, named, views[1].shape)
        key = *map(id, views), id(options), -1 if rows is None else rows.ndim
        if key not in self._known:
            try:
                self._known[key] = self._measure(*views, options, rows)
            except Error as error:
                raise Error(f"{str(pair.expected.key) or 'the output'}: {error}") from error
        return self._known[key]

    def _options_at(self, key: Key) -> Options:
        """With the overrides that match any spelling of the key, and a mask that is an array."""
        names, overrides = spellings(key), self.options.overrides or ()
        globs = tuple(each.pattern for each in overrides if any(map(each.matches, names)))
        if globs not in self._options:
            options = self.options.at(*names)
            for name in ("baseline", "executor"):
                if getattr(options, name) is not None:
                    raise Error(f"a comparison of models takes no {name}")
            self._options[globs] = options._replace(mask=_mask(options.mask), overrides=None)
        return self._options[globs]

    def _measure(
        self, actual: View, expected: View, options: Options, rows: np.ndarray | None
    ) -> Measure:
        mask = None
        if rows is not None:
            spread = rows.reshape(rows.shape + (1,) * (len(expected.shape) - rows.ndim))
            mask, self.masked = ArrayView(spread, DTYPES["bool"]).broadcast(expected.shape), True
        case = TensorComparison(actual, expected, options._replace(mask=mask))
        explicit = options.has_criterion or options.outliers is not None
        if case.pair is None:
            return Measure(case, explicit, None)
        case.pair = case.pair._replace(mask=mask)  # It was checked once, for all the layers.
        sums_only = Criterion(atol=ANY_FINITE, equal_nan=options.equal_nan)
        tally = scan.measure(case.pair, sums_only)
        floats = actual.dtype.kind == expected.dtype.kind == "float"
        if floats and tally.max_abs and tally.peak >= _FILL and not tally.nonfinite_mismatched:
            rest = scan.measure(case.pair._replace(mask=_WithoutFills(case.pair)), sums_only)
            if rest.peak < tally.peak / 2:  # Otherwise the values are simply large.
                tally = replace(rest, count=tally.count)
        rel_l2 = math.inf if tally.nonfinite_mismatched else tally.rel_l2
        return Measure(case, explicit, tally, rel_l2)


def _mask(given: object) -> np.ndarray | None:
    if given is None:
        return None
    mask, *others = leaves(given).values()  # It may be a loaded file.
    if others or not isinstance(mask, View):
        raise Error(
            "the mask must be one tensor, which applies to outputs that start with its axes"
        )
    return masks.fitted(mask, mask.shape, mask.names).read()


def _rows(mask: np.ndarray | None, key: Key, shape: Shape) -> np.ndarray | None:
    """The mask over the first axes of a tensor, if it applies to that."""
    if mask is None:
        return None
    if is_cache(key) and mask.ndim == 2 and len(shape) == 4:
        mask = cache_mask(mask, key, shape)
    elif key.module and len(shape) == 2 and shape[0] == mask.size and shape != mask.shape:
        mask = mask.ravel()  # OPT and the routers of experts put all tokens on one axis.
    return mask if mask is not None and shape[: mask.ndim] == mask.shape else None


class _WithoutFills(View):
    """A pair's mask, false also at huge values that agree: beside them, any error looks tiny."""

    def __init__(self, pair: Pair) -> None:
        super().__init__(DTYPES["bool"], pair.shape)
        self.pair = pair

    def block(self, box: Box) -> np.ndarray:
        actual, expected, mask = self.pair[:3]
        grid = min(view.dtype.grid for view in (actual, expected) if view.dtype.grid)
        # Two types round one fill differently, and each has a lowest value of its own.
        of_actual, of_expected = (
            grid.round(view.values(box).astype(np.float64).clip(-grid.max, grid.max))
            for view in (actual, expected)
        )
        kept = (of_actual != of_expected) | (abs(of_expected) < _FILL)
        return np.asarray(kept & mask.read(box) if mask else kept)
