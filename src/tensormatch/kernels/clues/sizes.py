"""Tries sizes along one axis, and fits a rule to those that fail: the ``size`` clue."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

from tensormatch.core.words import listed
from tensormatch.kernels.cases import Case, next_power_of_two
from tensormatch.kernels.specification import Sizes
from tensormatch.kernels.trials import Harness, Trial
from tensormatch.report.kernels import Clue

_RESERVE, _LEAST_RESERVE = 70, 50
"""Runs that are left to the other experiments by the search for a rule, and by its test."""
_CLEAR_FAILURE = 1.5
"""Errors that never get further beyond their limit pass or fail by chance, not by size."""
_FEW = 3
_SHOWN = 5
_REDRAWS, _PER_MULTIPLE, _MOST_REDRAWS = 3, 4, 20
"""How many other random values a size gets, and how many more for each time it fits a wrong one."""
_PERIODIC: dict[str, Callable[[int, int], bool]] = {
    "right only when {name} is a multiple of {tile}: is the last, partial tile mishandled?": (
        lambda tile, size: size % tile == 0
    ),
    "right only when {name} is a multiple of {tile} or below it: is a later, partial tile "
    "mishandled?": (lambda tile, size: size % tile == 0 or size < tile),
    "wrong only when {name} is a multiple of {tile}: is a whole last tile mishandled?": (
        lambda tile, size: size % tile != 0
    ),
    "wrong only when {name} is one more than a multiple of {tile}": (
        lambda tile, size: size % tile != 1
    ),
}
"""The words for each rule, and its test of whether a size is right."""


class Rule(NamedTuple):
    clue: Clue
    strong: bool
    """False if only tiny sizes are right, as they are for most faults that mix up positions."""


class _Line:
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

    def attempt(self, sizes: Iterable[int]) -> None:
        for size in sizes:
            is_new = size not in self.right and size not in self.wrong
            if size > 0 and is_new and self._harness.runs_left > _RESERVE:
                self._add(self._outcome(size, self._revealing))

    def decides(self, wrong: Collection[int]) -> bool:
        """Whether the size decides, between these and the right size that is nearest to them.

        A fault that needs a rare value also starts at some size, since more values hold one more
        often. So a wrong size must fail for most other values, and the right one must pass for
        more values in all. A fault may be faint where it starts, so twice that size counts too.
        """
        right, first = min(product(self.right, wrong), key=lambda pair: max(pair) / min(pair))
        further = min((size for size in wrong if size >= 2 * right), default=first)
        for size in dict.fromkeys([first, further]):
            redraws = _REDRAWS + (_PER_MULTIPLE * (size // right) if size >= 2 * right else 0)
            is_affordable = redraws <= min(_MOST_REDRAWS, self._harness.runs_left - _LEAST_RESERVE)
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
                self._revealing = redraw
                return False
        return True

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

    def obeys(self, is_right: Callable[[int], bool]) -> bool:
        return all(map(is_right, self.right)) and not any(map(is_right, self.wrong))


def rules(harness: Harness, survey: list[Trial], telling: Trial) -> list[Rule]:
    """A rule for each axis that has one, starting with that of the telling case."""
    specification = harness.specification
    if (base := _start(specification.typical, survey, telling.case)) is None:
        return []
    names = sorted(base.sizes, key=lambda name: telling.case.sizes[name] == base.sizes[name])
    found = []
    for name in names:
        line, typical = _Line(harness, base, name), specification.typical[name]
        if name not in specification.listed and line.wrong and not line.right:
            power = next_power_of_two(typical)
            line.attempt([1, power // 2, power // 8, power])
        if not (line.right and line.wrong) or line.excess < _CLEAR_FAILURE:
            continue
        if text := _enumerated(line) if name in specification.listed else _fitted(line, typical):
            text += "" if base.sizes == specification.typical else f" (at {base})"
            strong = max(line.right) > min(_FEW, min(line.wrong))
            found.append((Rule(Clue("size", None, name, text), strong), line.excess))
    return [rule for rule, _ in sorted(found, key=lambda pair: pair[1] < 4 * _CLEAR_FAILURE)]


def _start(typical: Sizes, survey: list[Trial], telling: Case) -> Case | None:
    """The case whose sizes to vary: the typical one, unless a fault needs more than one change."""
    plain = (
        t.case for t in survey if t.failed and t.case.is_plain and t.case.dtype is telling.dtype
    )
    if any(len(case.resized_axes(typical)) <= 1 for case in plain):
        return Case(telling.dtype, typical)
    return None if telling.sizes == typical else replace(telling, attempt=0)


def _fitted(line: _Line, typical: int) -> str | None:
    if line.right == {1}:
        line.attempt([2])
    if not _is_split(line):
        # Tiles are powers of two, so each of those and its successor tell most rules apart.
        powers = [1 << bits for bits in range(1, min(typical.bit_length(), 9) + 1)]
        line.attempt(size + more for size in powers for more in (0, 1))
    while _is_split(line):
        _bisect(line)
        line.attempt([2 * max(line.right), next_power_of_two(max(line.wrong)) // 2])
        seemed_right = set(line.right)
        if _is_split(line) and line.decides(line.wrong):
            return _threshold(line)
        if line.right == seemed_right and _is_split(line):
            return None
    if not line.right:
        return None
    return _periodic(line) or _trend(line) or (_enumerated(line) if len(line.wrong) > 1 else None)


def _is_split(line: _Line) -> bool:
    """Whether some sizes are right, and all those lie on one side of all wrong ones."""
    right, wrong = line.right, line.wrong
    return bool(right) and (max(right) < min(wrong) or max(wrong) < min(right))


def _bisect(line: _Line) -> None:
    """Narrow the gap between the two sides, at powers of two first."""
    while _is_split(line):
        low, high = sorted([line.right, line.wrong], key=min)
        start, stop = max(low), min(high)
        power, middle = next_power_of_two(start + 1), (start + stop) // 2
        if start.bit_count() == 1 and start + 1 < stop:
            middle = start + 1
        elif power < stop:
            middle = max(power, next_power_of_two(middle + 1) // 2)
        elif stop.bit_count() == 1:
            middle = stop - 1
        tried = len(line.right) + len(line.wrong)
        line.attempt([middle])
        if len(line.right) + len(line.wrong) == tried:
            return


def _threshold(line: _Line) -> str:
    name, right, wrong = line.name, line.right, line.wrong
    if max(right) < min(wrong):
        last, first = max(right), min(wrong)
        text = f"right for {name} {'=' if last == 1 else '<='} {last}, wrong from {first}"
        tile = next_power_of_two(first) // 2
        near = tile * 9 // 8
        if tile >= 8 and tile <= last < first <= near and line.failing_share(near) == 1:
            text += f": does the fault start with the second tile of {tile} along {name}?"
        return text
    last = max(wrong)
    return f"wrong for {name} {'=' if last == 1 else '<='} {last}, right from {min(right)}"


def _periodic(line: _Line) -> str | None:
    """A rule about multiples of a tile, which further sizes have to confirm."""
    for tile in (1 << bits for bits in range(1, max(line.right | line.wrong).bit_length())):
        for text, rule in _PERIODIC.items():
            if line.obeys(is_right := partial(rule, tile)):
                line.attempt([3 * tile, 3 * tile // 2, 2 * tile - 1])
                if line.obeys(is_right):
                    if tile == 2:
                        parity = "odd" if is_right(2) else "even"
                        return f"wrong only when {line.name} is {parity}"
                    return text.format(name=line.name, tile=tile)
    if len(line.right) > 2 and line.obeys(lambda size: size.bit_count() == 1):
        return f"right only when {line.name} is a power of two: does the padding up to one count?"
    return None


def _trend(line: _Line) -> str | None:
    """A rule that holds one way only, as when a fault fades into rounding at large sizes."""
    name = line.name
    for tile in (1 << bits for bits in range(1, max(line.right).bit_length())):
        if not any(size % tile == 0 for size in line.wrong):
            line.attempt([tile, 3 * tile])
        multiples = [size for size in line.right if size % tile == 0]
        others = [size for size in line.right if size % tile and size < max(line.wrong)]
        if len(multiples) < 2 or any(size % tile == 0 for size in line.wrong):
            continue
        beyond = [size for size in line.wrong if size > min(multiples)]
        is_usual = len(line.wrong) >= max(3, 2 * len(others))
        if beyond and is_usual and line.decides(beyond):
            return (
                f"right whenever {name} is a multiple of {tile}, "
                f"wrong at {name} = {_some(line.wrong)}"
            )
    return None


def _enumerated(line: _Line) -> str | None:
    """The sizes as they are, unless luck decides."""
    if not (line.right and line.decides(line.wrong)):
        return None
    return f"wrong at {line.name} = {_some(line.wrong)}; right at {_some(line.right)}"


def _some(sizes: set[int]) -> str:
    shown = [str(size) for size in sorted(sizes)]
    if len(shown) > _SHOWN:
        shown[_SHOWN - 1 :] = [f"{len(shown) - _SHOWN + 1} more up to {shown[-1]}"]
    return listed(shown)
