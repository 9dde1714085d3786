"""Fits a rule to the sizes of one axis that fail: the ``size`` clue."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tensormatch.core.words import listed
from tensormatch.kernels.cases import Case, next_power_of_two
from tensormatch.kernels.clues.size_line import SizeLine
from tensormatch.kernels.specification import Sizes
from tensormatch.kernels.trials import Harness, Trial
from tensormatch.report.kernels import Clue

_CLEAR_FAILURE = 1.5
"""Errors that never get further beyond their limit pass or fail by chance, not by size."""
_FEW = 3
_SHOWN = 5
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


def rules(harness: Harness, survey: list[Trial], telling: Trial) -> list[Rule]:
    """A rule for each axis that has one, starting with that of the telling case."""
    specification = harness.specification
    if (base := _start(specification.typical, survey, telling.case)) is None:
        return []
    names = sorted(base.sizes, key=lambda name: telling.case.sizes[name] == base.sizes[name])
    found = []
    for name in names:
        line, typical = SizeLine(harness, base, name), specification.typical[name]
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
    failed = (trial.case for trial in survey if trial.failed and trial.case.dtype is telling.dtype)
    if any(case.is_plain and len(case.resized_axes(typical)) <= 1 for case in failed):
        return Case(telling.dtype, typical)
    return None if telling.sizes == typical else replace(telling, attempt=0)


def _fitted(line: SizeLine, typical: int) -> str | None:
    if line.right == {1}:
        line.attempt([2])
    if not line.is_split:
        # Tiles are powers of two, so each of those and its successor tell most rules apart.
        powers = [1 << bits for bits in range(1, min(typical.bit_length(), 9) + 1)]
        line.attempt(size + more for size in powers for more in (0, 1))
    while line.is_split:
        line.bisect()
        twice = 2 * max(line.right)
        known = (size for size in line.wrong if twice <= size <= twice * 9 // 8)
        line.attempt([min(known, default=twice), next_power_of_two(max(line.wrong)) // 2])
        seemed_right = set(line.right)
        if line.is_split and line.decides(line.wrong):
            return _threshold(line)
        if line.right == seemed_right and line.is_split:
            return None
    if not line.right:
        return None
    return _periodic(line) or _trend(line) or (_enumerated(line) if len(line.wrong) > 1 else None)


def _threshold(line: SizeLine) -> str:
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


def _periodic(line: SizeLine) -> str | None:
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


def _trend(line: SizeLine) -> str | None:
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


def _enumerated(line: SizeLine) -> str | None:
    """The sizes as they are, unless luck decides."""
    if not (line.right and line.decides(line.wrong)):
        return None
    return f"wrong at {line.name} = {_some(line.wrong)}; right at {_some(line.right)}"


def _some(sizes: set[int]) -> str:
    shown = [str(size) for size in sorted(sizes)]
    if len(shown) > _SHOWN:
        shown[_SHOWN - 1 :] = [f"{len(shown) - _SHOWN + 1} more up to {shown[-1]}"]
    return listed(shown)
