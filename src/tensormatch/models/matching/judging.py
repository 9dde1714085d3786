"""The verdict on one pair of values, under the user's options or else the rounding criterion."""

import math
from functools import partial

import numpy as np

from tensormatch.backends.containers import leaves
from tensormatch.check import masks
from tensormatch.check.comparison import Result, located
from tensormatch.check.criteria.baseline import Rounding
from tensormatch.check.entries import entry_of, side_of
from tensormatch.check.evaluation import TensorComparison
from tensormatch.check.options import Options
from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.errors import Error
from tensormatch.core.view import ArrayView, View
from tensormatch.core.words import counted
from tensormatch.engine.cpu.reductions import same_bytes
from tensormatch.models.matching.sites import Place, Verdict
from tensormatch.models.matching.transformers import cache_mask, is_cache
from tensormatch.models.traces.keys import Key
from tensormatch.models.traces.samples import Sample, sampled
from tensormatch.report.entry import Entry


class Judge:
    """Applies the options that concern layers: filters, overrides and the mask."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.masked = False
        """Whether the mask has applied to any value."""
        self._options: dict[tuple[str, ...], Options] = {}
        self._options_at(Key(""))

    def selects(self, key: Key) -> bool:
        options = self.options
        if options.include is None and options.exclude is None:
            return True
        return options.selection.selects(*key.spellings)

    @property
    def is_automatic(self) -> bool:
        """Whether the user chose no criterion for any layer."""
        return not any(map(is_explicit, self._options.values()))

    def is_explicit(self, key: Key) -> bool:
        """Whether the user chose the criterion for this layer."""
        return is_explicit(self._options_at(key))

    def mask(self, key: Key, shape: Shape) -> View | None:
        """The mask over a value of this shape, if the value starts with the mask's axes."""
        rows = self._options_at(key).mask
        if rows is None:
            return None
        if is_cache(key) and rows.ndim == 2 and len(shape) == 4:
            rows = cache_mask(rows, key, shape)
        elif key.module and shape[:1] == (rows.size,) and shape[: rows.ndim] != rows.shape:
            rows = rows.ravel()  # Routers of experts, for one, put all tokens on one axis.
        if rows is None or shape[: rows.ndim] != rows.shape:
            return None
        self.masked = True
        spread = rows.reshape(rows.shape + (1,) * (len(shape) - rows.ndim))
        return ArrayView(spread, DTYPES["bool"]).broadcast(shape)

    def verdict(
        self, place: Place, actual: View, expected: View, mask: View | None, rounding: Rounding
    ) -> Verdict:
        """``rounding`` applies to floats, unless the user gave a criterion."""
        options = self._options_at(place.key)._replace(mask=None)
        if samples := [view for view in (actual, expected) if isinstance(view, Sample)]:
            few = partial(sampled, count=min(len(sample.carriers) for sample in samples))
            actual, expected, mask = few(actual), few(expected), mask and few(mask)
            mask = mask if mask and mask.read().any() else None
            rounding = rounding._replace(nudged=list(map(few, rounding.nudged)))
        try:
            is_copy = are_identical(actual, expected)
            if is_copy and (same := _identical(place, expected, mask, options)):
                return same
            rounded = not is_explicit(options) and actual.dtype.grid and expected.dtype.grid
            comparison = TensorComparison(
                actual, expected, options, mask, rounding if rounded else None
            )
            outcome = comparison.evaluate(statistics=True)
            entry, failure = entry_of(Result(str(place), comparison, outcome, None))
        except Error as error:
            raise located(error, str(place) or "the output") from error.__cause__
        if rounded and entry.ok and (overflows := _overflows(actual, expected, mask)):
            entry.agreement, entry.nonfinite_mismatched = None, overflows
            entry.fail("values", f"{counted(overflows, 'value')} overflowed {actual.dtype}")
            return Verdict(entry, math.inf)
        entry.weak = None
        entry.passes_with = entry.passes_with if is_explicit(options) else None
        if outcome.margin is not None:
            return Verdict(entry, outcome.margin.ratio, failure)
        return Verdict(entry, 0.0 if entry.ok else 1 + (entry.rel_l2 or math.inf), failure)

    def _options_at(self, key: Key) -> Options:
        """With the overrides that match any spelling of the key, and a mask that is an array."""
        overrides = self.options.overrides or ()
        names = key.spellings if overrides else []
        globs = tuple(each.pattern for each in overrides if any(map(each.matches, names)))
        if globs not in self._options:
            options = self.options.at(*names)
            for name in ("baseline", "executor", "map"):
                if getattr(options, name) is not None:
                    raise Error(f"a comparison of models takes no {name}")
            self._options[globs] = options._replace(mask=_rows(options.mask), overrides=None)
        return self._options[globs]


def is_explicit(options: Options) -> bool:
    return options.has_criterion or options.outliers is not None


def are_identical(actual: View, expected: View) -> bool:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    one, other = actual.read(), expected.read()
    starts_alike = one.flat[:16].tobytes() == other.flat[:16].tobytes()
    return starts_alike and same_bytes(one.ravel(), other.ravel())


def _identical(place: Place, view: View, mask: View | None, options: Options) -> Verdict | None:
    """The verdict on a tensor and its copy, unless it holds a NaN that the options refuse."""
    exact = Options(rtol=0.0, atol=0.0, equal_nan=options.equal_nan)
    if not TensorComparison(view, view, exact).evaluate(statistics=False).passed:
        return None
    side = side_of(view)
    entry = Entry(str(place), agreement="identical", actual=side, expected=side)
    entry.count = int(np.count_nonzero(mask.read())) if mask else view.size
    entry.max_abs = entry.rel_l2 = 0.0
    return Verdict(entry, 0.0)


def _overflows(actual: View, expected: View, mask: View | None) -> int:
    """Rounding explains them, but no later layer can use them. Minus infinity may be a mask's."""
    if actual.dtype.name != "float16":
        return 0
    found = np.isposinf(actual.values()) & np.isfinite(expected.values())
    return int(np.count_nonzero(found & mask.read() if mask else found))


def _rows(given: object) -> np.ndarray | None:
    if given is None:
        return None
    mask, *others = leaves(given).values()  # It may be a loaded file.
    if others or not isinstance(mask, View):
        raise Error(
            "the mask must be one tensor, which applies to outputs that start with its axes"
        )
    return masks.fitted(mask, mask.shape, mask.names).read()
