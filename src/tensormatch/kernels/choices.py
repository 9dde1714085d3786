"""Finds what else the reference could rightly have given, by running it on nudged inputs.

A smooth result moves a little, which shows how ill-conditioned it is. A choice, such as an index
at a tie or a code at a midpoint, jumps to another value. The kernel may have any value that the
reference was seen to jump to, and gets no room for it anywhere else.
"""

from collections.abc import Callable, Mapping

import numpy as np

from tensormatch.kernels.outputs import Results, on_host, root_mean_square

_SMOOTH_PAIRS = 2
"""Pairs of opposite nudges that suffice where nothing jumps."""
_PATIENCE, _MOST_PAIRS = 16, 128
"""Where values jump, nudging stops after so many pairs that explain nothing new, or in all."""
_FEW = 8
"""With so few values left to explain, a rare choice is likelier than a fault."""
_GAIN = 0.95
"""A pair explains something new if it leaves less than this share of what was unexplained."""
_JUMP = 8
"""A move is a jump if it is this many times the move under the opposite nudge."""
_BALANCED, _UNBALANCED = 1e-3, 0.25
"""The sum of some jumps, as a share of their sizes, up to which they cancel, and from which not."""
_SAME = 1e-4
"""Two nudges led to one result if they differ by less than this share of the jump."""


class _Totals:
    """The lines, along any axis, whose sum no jump has changed, as in a mask of the top k.

    Each tied value may be the chosen one there, but not all of them at once.
    """

    def __init__(self, axes: int) -> None:
        self._kept: list[np.ndarray | bool] = [True] * axes

    def add(self, jumps: np.ndarray) -> None:
        for axis, kept in enumerate(self._kept):
            self._kept[axis] = kept & _cancel(jumps, axis, _BALANCED)

    def allow(self, jumps: np.ndarray) -> np.ndarray:
        """Where these jumps keep the sums too."""
        allowed = np.ones(jumps.shape, bool)
        for axis, kept in enumerate(self._kept):
            allowed &= np.logical_not(kept) | _cancel(jumps, axis, _UNBALANCED)
        return allowed


def _cancel(jumps: np.ndarray, axis: int, share: float) -> np.ndarray:
    total, size = (each.sum(axis, keepdims=True) for each in (jumps, np.abs(jumps)))
    return np.asarray(~(np.abs(total) > share * size))


class _Splits:
    """Values that nudges swap between two results, as they do a maximum's gradient at a tie.

    Rounding may share such a sum out in another way, but cannot change it.
    """

    def __init__(self, exact: np.ndarray, step: np.ndarray) -> None:
        self._exact, self._step, self._totals = exact, step, _Totals(exact.ndim)
        self._first: tuple[np.ndarray, np.ndarray] | None = None
        self._swaps: np.ndarray | None = None
        """Where every later nudge gave one of the first two results, which lie far apart."""
        self._keeps_size = True
        """Whether the sum of all magnitudes stays, as it does for a tie of any signs or axes."""
        self._moved = np.zeros(exact.shape, bool)

    def add(self, one: np.ndarray, other: np.ndarray) -> None:
        for result in (one, other):
            moves = result - self._exact
            moved = np.abs(moves) > self._step
            self._totals.add(np.where(moved, moves, 0))
            self._moved |= moved
            self._keeps_size &= bool(_cancel(self._growth(result, moved), 0, _BALANCED))
        if self._first is None:
            self._first = one, other
            return
        gap = np.abs(self._first[0] - self._first[1])
        swaps = gap > _JUMP * self._step if self._swaps is None else self._swaps
        for result in (one, other):
            swaps = swaps & (np.minimum(*(np.abs(result - x) for x in self._first)) < _SAME * gap)
        self._swaps = swaps

    @property
    def seen(self) -> bool:
        return self._swaps is not None and bool(self._swaps.any())

    def miscounted(self, actual: np.ndarray) -> np.ndarray | bool:
        """The tied values whose sum the kernel has changed."""
        if self._swaps is None or not self.seen:
            return False
        growth = self._growth(actual, self._moved)
        least = _UNBALANCED * np.abs(growth).sum()
        is_beyond_rounding = least > self._step[self._moved].sum()
        if self._keeps_size and is_beyond_rounding and growth.sum() > least:
            return self._moved
        changed = ~self._totals.allow(actual - self._exact)
        return np.asarray(changed & self._moved) if np.any(changed & self._swaps) else False

    def _growth(self, result: np.ndarray, where: np.ndarray) -> np.ndarray:
        return np.asarray(np.abs(result[where]) - np.abs(self._exact[where]))


class Choices:
    """The right values for one output that lie nearest to the kernel's."""

    def __init__(self, actual: np.ndarray, exact: np.ndarray, unit: float, floor: float) -> None:
        """Any value may have the relative error ``unit``, or the absolute error ``floor``."""
        self.actual, self.exact = actual, exact
        self.nearest = self._offered = exact.copy()
        self._totals = _Totals(exact.ndim)
        self.jumps = False
        """Whether the output is known to hold choices."""
        self._unit = unit
        # What cancels in float64 leaves one of a few remainders, which is no choice.
        self._step = np.maximum(unit * (np.abs(exact) + root_mean_square(exact)), floor)
        self._squares, self._pairs = np.zeros(exact.shape), 0
        self._errors = np.zeros(())
        self.splits = _Splits(exact, self._step)
        self._barred: np.ndarray | bool = False
        """The values that get no room."""

    @property
    def spread(self) -> np.ndarray:
        """How far each value may be off: by what nudges move it, or the reference errs there."""
        moves = np.sqrt(self._squares / max(self._pairs, 1))
        # Room that the kernel does not use at one value must not excuse it at others.
        room = np.fmin(np.fmax(moves, self._errors), np.abs(self.actual - self.nearest))
        return np.where(self._barred, 0, room)

    def unexplained(self) -> int:
        error = np.abs(self.actual - self.nearest)
        return int(np.count_nonzero(error > 4 * self._step + 2 * self.spread))

    def add_fine(self, one: np.ndarray, other: np.ndarray) -> None:
        """Take in the results for two opposite nudges of a few float32 roundings."""
        self.splits.add(one, other)
        self._barred = self.splits.miscounted(self.actual)
        moves = np.abs(one - self.exact), np.abs(other - self.exact)
        # Two nudges that lead to one place, as a test for equality does, show no sensitivity.
        smooth = np.minimum(np.minimum(*moves), np.abs(one - other))
        smooth = np.where(np.isfinite(smooth), smooth, 0)
        self._squares, self._pairs = self._squares + smooth**2, self._pairs + 1
        for result, move in zip((one, other), moves, strict=True):
            jumped = move > _JUMP * smooth + self._unit * np.abs(self.exact)
            # A shared gradient jumps both ways. That shows where the kernel has the same result.
            jumped |= (move > _JUMP * self._step) & (np.abs(result - self.actual) < self._step)
            self._totals.add(np.where(jumped, result - self.exact, 0))
            self._offer(self._toward(result), jumped)
            self.jumps |= bool(np.any(move > _JUMP * smooth + 4 * self._step))

    def add_coarse(self, one: np.ndarray, other: np.ndarray) -> None:
        """Take in the results for two opposite nudges of a few of the kernel's own roundings."""
        jump = np.abs(one + other - 2 * self.exact)  # The smooth parts cancel.
        error = self.actual - self.exact
        reached = self.exact + error * np.minimum(jump / np.abs(error), 1)
        self._totals = _Totals(0)  # These jumps have no sign.
        self._offer(reached, jump > self._step)
        self.jumps |= bool(np.any(jump > 4 * self._step))

    def allow(self, errors: np.ndarray | float) -> None:
        """Take in the size of the errors that a right kernel may make."""
        self._errors = np.fmax(self._errors, errors)

    def _toward(self, result: np.ndarray) -> np.ndarray:
        """The value nearest to the kernel's that a jump to ``result`` shows to be right."""
        return result

    def _offer(self, values: np.ndarray, where: np.ndarray) -> None:
        nearer = np.abs(self.actual - values) < np.abs(self.actual - self._offered)
        self._offered = np.where(where & nearer, values, self._offered)
        self._choose(self._offered)

    def _choose(self, values: np.ndarray) -> None:
        allowed = self._totals.allow(values - self.exact) & np.logical_not(self._barred)
        self.nearest = np.where(allowed, values, self.exact)


class GradientChoices(Choices):
    """The same for a gradient, which tied values may share in any proportions."""

    def _toward(self, result: np.ndarray) -> np.ndarray:
        jump = result - self.exact
        share = np.clip(np.real((self.actual - self.exact) / jump), 0, 1)
        return np.asarray(self.exact + share * jump)


class IntegerChoices(Choices):
    """The same for indices, codes and flags, which are right only if they are equal."""

    def __init__(self, actual: np.ndarray, exact: np.ndarray) -> None:
        super().__init__(actual, exact, 0.0, 0.0)
        self.jumps = True
        self._seen = actual == exact
        self._distinct = not _repeats(exact).any()
        """Whether no row has ever held a value twice, as with the indices of a sort."""

    def unexplained(self) -> int:
        return int(np.count_nonzero(self.actual != self.nearest))

    def add_fine(self, one: np.ndarray, other: np.ndarray) -> None:
        self.add_coarse(one, other)

    def add_coarse(self, one: np.ndarray, other: np.ndarray) -> None:
        actual = self.actual
        for result in (one, other):
            self._seen = self._seen | (actual == result)
            self._totals.add(result - self.exact)
            self._distinct = self._distinct and not _repeats(result).any()
        right = self._seen & ~_repeats(actual) if self._distinct else self._seen
        self._choose(np.where(right, actual, self.exact))


def add(choices: Mapping[str, Choices], pair: list[Results], coarse: bool = False) -> None:
    """Add the results of two opposite nudges to ``choices``."""
    for path, each in choices.items():
        one, other = (on_host(results.get(path)) for results in pair)
        if one is not None and other is not None and one.shape == other.shape == each.exact.shape:
            (each.add_coarse if coarse else each.add_fine)(one, other)


def explore(
    choices: Mapping[str, Choices], draw: Callable[[int], Results], coarse: bool = False
) -> None:
    """Add pairs of nudged results to ``choices``, for as long as they may explain more."""
    fewest, last_gain = unexplained(choices), 0
    for pair in range(1, _MOST_PAIRS + 1):
        add(choices, [draw(2 * pair - 2), draw(2 * pair - 1)], coarse)
        if (left := unexplained(choices)) < _GAIN * fewest:
            fewest, last_gain = left, pair
        hopeful = any(each.jumps and each.unexplained() for each in choices.values())
        patience = _PATIENCE * (4 if left <= _FEW else 1)
        # Among thousands of smooth values, a few repeat their first moves by chance.
        is_doubtful = coarse or any(each.splits.seen for each in choices.values())
        least_pairs = 2 * _SMOOTH_PAIRS if is_doubtful else _SMOOTH_PAIRS
        if pair >= least_pairs and (not hopeful or pair >= last_gain + patience):
            return


def unexplained(choices: Mapping[str, Choices]) -> int:
    return sum(each.unexplained() for each in choices.values())


def _repeats(values: np.ndarray) -> np.ndarray:
    """For each row along the last axis, whether it holds some value twice."""
    if not values.ndim:
        return np.zeros((), bool)
    return np.asarray((np.diff(np.sort(values), axis=-1) == 0).any(-1, keepdims=True))
