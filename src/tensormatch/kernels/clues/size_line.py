"""`SizeLine`: runs the kernel at sizes of one axis, and tells whether the size decides."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from itertools import product

from tensormatch.kernels.cases import Case, next_power_of_two
from tensormatch.kernels.trials import Harness, Trial

_RESERVE, _LEAST_RESERVE = 70, 50
"""Runs that are left to the other experiments by the search for a rule, and by its test."""
_REDRAWS, _MOST_REDRAWS = 3, 20
"""How many times a size runs with other random values."""
_PER_MULTIPLE = 4
"""A right size runs this many times more for each time that it fits into a wrong one."""


class SizeLine:
    """The sizes of one axis that were tried, with all else as in one case."""

    def __init__(self, harness: Harness, base: Case, name: str) -> None:
        self._harness, self._base, self.name = harness, base, name
        self.right: set[int] = set()
        self.wrong: set[int] = set()
        self.excess = 0.0
        self._revealing = 0
        """The random values that last showed a size to be wrong. New sizes get those."""
        for trial in harness.trials:
            if trial.case.repeats(base.resized(name, trial.case.sizes[name])):
                self._add(trial)

    @property
    def is_split(self) -> bool:
        """Whether some sizes are right, and all those lie on one side of all wrong ones."""
        right, wrong = self.right, self.wrong
        return bool(right) and (max(right) < min(wrong) or max(wrong) < min(right))

    def obeys(self, is_right: Callable[[int], bool]) -> bool:
        return all(map(is_right, self.right)) and not any(map(is_right, self.wrong))

    def attempt(self, sizes: Iterable[int]) -> None:
        for size in sizes:
            is_new = size not in self.right and size not in self.wrong
            if size > 0 and is_new and self._harness.runs_left > _RESERVE:
                self._add(self._outcome(size, self._revealing))

    def bisect(self) -> None:
        """Narrow the gap between the two sides, at powers of two first."""
        while self.is_split:
            low, high = sorted([self.right, self.wrong], key=min)
            start, stop = max(low), min(high)
            power, middle = next_power_of_two(start + 1), (start + stop) // 2
            if start.bit_count() == 1 and start + 1 < stop:
                middle = start + 1
            elif power < stop:
                middle = max(power, next_power_of_two(middle + 1) // 2)
            elif stop.bit_count() == 1:
                middle = stop - 1
            tried = len(self.right) + len(self.wrong)
            self.attempt([middle])
            if len(self.right) + len(self.wrong) == tried:
                return

    def decides(self, wrong: Collection[int]) -> bool:
        """Whether the size decides, between these and the right size that is nearest to them.

        A fault that needs a rare value also starts at some size, since more values hold one more
        often. So a wrong size must fail for most other values, and the right one must pass for
        more values in all. A fault may be faint where it starts, so twice that size counts too.
        """
        right, first = min(product(self.right, wrong), key=lambda pair: _ratio(*pair))
        further = min((size for size in wrong if size >= 2 * right), default=first)
        for size in dict.fromkeys([first, further]):
            times = int(_ratio(size, right)) if size >= 2 * right else int(size < right)
            redraws = min(_REDRAWS + _PER_MULTIPLE * times, _MOST_REDRAWS)
            is_affordable = redraws <= self._harness.runs_left - _LEAST_RESERVE
            if is_affordable and self.failing_share(size) > 1 / 2:
                return self._stays_right(right, redraws)
        return False

    def failing_share(self, size: int) -> float:
        """How often a size fails for other random values."""
        return sum(self._outcome(size, n + 1).failed for n in range(_REDRAWS)) / _REDRAWS

    def _stays_right(self, size: int, redraws: int) -> bool:
        for redraw in range(1, redraws + 1):
            self._add(self._outcome(size, redraw))
            if size in self.wrong:
                self._reconsider(size, redraw)
                return False
        return True

    def _reconsider(self, refuted: int, redraw: int) -> None:
        """Values that showed one size to be wrong may do so for the right ones nearest to it."""
        self._revealing = redraw
        for size in sorted(self.right, key=lambda size: _ratio(size, refuted)):
            self._add(self._outcome(size, redraw))
            if size in self.right:
                return

    def _outcome(self, size: int, redraw: int) -> Trial:
        return self._harness.outcome(replace(self._base.resized(self.name, size), redraw=redraw))

    def _add(self, trial: Trial) -> None:
        size = trial.case.sizes[self.name]
        if trial.passed and size not in self.wrong:
            self.right.add(size)
        elif trial.failed and not trial.biased:  # A bias shows only among many values.
            self.right.discard(size)
            self.wrong.add(size)
            self.excess = max(self.excess, trial.excess)


def _ratio(one: int, other: int) -> float:
    return max(one, other) / max(min(one, other), 1)
