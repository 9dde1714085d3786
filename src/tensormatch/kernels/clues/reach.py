"""Changes one slice of an input, and sees which results follow: ``ignored`` and ``leaked``."""

from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensormatch.kernels.cases import Case, Probe
from tensormatch.kernels.outputs import Results, in_words, numeric_view, on_host, root_mean_square
from tensormatch.kernels.runners.runner import is_computable
from tensormatch.kernels.specification import Drawn
from tensormatch.kernels.trials import Evidence, Harness
from tensormatch.report.kernels import Clue, ClueKind

_MOST_PROBES, _MOST_CLUES = 36, 4
_CLEAR = 8
"""A change counts if it is this many roundings, so that no right kernel can miss it or cause it."""
_FINEST = 2**-14
"""The least rounding that is assumed, since a long sum in float32 is not far below it."""
_LEAST_VALUES = 4


class _Response(NamedTuple):
    """Which values of one result follow a probe."""

    due: np.ndarray
    """Where the reference clearly changes."""
    free: np.ndarray
    """Where the reference does not change at all."""
    ignored: np.ndarray
    """Where a change is due, and the kernel's value stays the same."""
    leaked: np.ndarray
    """Where no change is due, and the kernel's value clearly changes."""


class _Finding(NamedTuple):
    share: float
    """How much of the probe's effect is wrong. It is highest for the slice nearest the fault."""
    clue: Clue


def clues(harness: Harness, telling: Evidence) -> list[Clue]:
    trial = telling.trial
    if not trial.wrong or trial.biased or not trial.case.is_plain:
        return []  # What an overflow or a wrong stride reaches is a side effect.
    if (before := harness.observe(trial.case)) is None:
        return []
    found: defaultdict[tuple[str, str, str | None], dict[Probe, _Finding]] = defaultdict(dict)
    for probe, label, name in list(_probes(harness, trial.case))[:_MOST_PROBES]:
        if (after := harness.observe(replace(trial.case, probe=probe))) is None:
            continue
        for path in trial.wrong:
            response = _response(before, after, path, trial.case)
            for kind, share, effect in _effects(response, path) if response else ():
                clue = Clue(kind, label, name, f"{_slice(probe, name)} {effect} (at {trial.case})")
                found[kind, label, name].setdefault(probe, _Finding(share, clue))
    return _ranked([list(each.values()) for each in found.values()], harness.specification.drawn)


def _ranked(axes: list[list[_Finding]], drawn: Container[str | None]) -> list[Clue]:
    """The best finding of each axis, without those that are only side effects of another.

    What several slices show is more general than what one does. Where a drawn input shows as
    much, a table or another input with structure is seldom where the fault lies.
    """
    scored = []
    for findings in axes:
        share, clue = max(findings, key=lambda finding: finding.share)
        scored.append((share * len(findings) ** 1.5, clue))
    scored.sort(key=lambda pair: -round(pair[0], 1))
    kept = [clue for score, clue in scored if score >= scored[0][0] / 8]
    return sorted(kept, key=lambda clue: clue.input not in drawn)[:_MOST_CLUES]


def _probes(harness: Harness, case: Case) -> Iterator[tuple[Probe, str, str | None]]:
    """The last slice of each axis of each float input, then the middle ones, then the first."""
    inputs, axes = harness.inputs(case), []
    for path, array in inputs.arrays.items():
        label = inputs.labels[path]
        described = harness.specification.inputs[label]
        if not is_computable(harness.runner.dtype_of(array)):
            continue
        for axis, length in enumerate(array.shape):
            if isinstance(described, Drawn):
                names = described.axes[axis].names[:1]
            else:
                names = [name for name in described.names if case.sizes.get(name) == length]
            if length > (0 if isinstance(described, Drawn) else 1):
                axes.append((path, axis, length, label, names[0] if len(names) == 1 else None))
    for turn in range(3):
        for path, axis, length, label, name in axes:
            positions = list(dict.fromkeys([length - 1, length // 2, 0]))
            if turn < len(positions):
                yield Probe(path, axis, positions[turn]), label, name


def _response(
    before: tuple[Results, Results], after: tuple[Results, Results], path: str, case: Case
) -> _Response | None:
    found = [on_host(results.get(path)) for results in (*before, *after)]
    arrays = [array for array in found if array is not None]
    view = numeric_view(before[0].get(path))
    if view is None or len(arrays) < len(found) or len({array.shape for array in arrays}) > 1:
        return None
    actual, exact, new_actual, new_exact = arrays
    if view.dtype.grid is None:  # A tie can move any one index, so only no effect at all counts.
        due, nowhere = exact != new_exact, np.zeros(exact.shape, bool)
        return _Response(due, ~due, due if np.array_equal(actual, new_actual) else nowhere, nowhere)
    assert case.dtype.grid is not None
    rounding = max(view.dtype.grid.rounding, case.dtype.grid.rounding, _FINEST)
    size = np.max(np.abs(arrays), axis=0) + root_mean_square(exact)  # Any NaN ends up in here.
    clear = _CLEAR * (rounding * size + view.dtype.grid.step)
    moved, should_move = np.abs(new_actual - actual), np.abs(new_exact - exact)
    due, free = should_move > clear, ~(should_move > 1e-12 * size)
    return _Response(due, free, due & (moved == 0), free & (moved > clear))


def _effects(response: _Response, path: str) -> Iterator[tuple[ClueKind, float, str]]:
    """Each kind of fault that a response shows, with its share of the effect, and its words."""
    name, due = in_words(path), int(response.due.sum())
    ignored = _in_slices(response.ignored, response.due & ~response.ignored)
    if due >= min(_LEAST_VALUES, response.due.size) and response.ignored.sum() == due > 0:
        yield "ignored", 1, f"has no effect on {name}, but has in the reference"
    elif ignored is not None:
        text = f"does not reach {name}{_box(ignored)}, as it does in the reference"
        yield "ignored", ignored.sum() / due, text
    if (leaked := _in_slices(response.leaked, ~response.free)) is not None:
        text = f"changes {name}{_box(leaked)}, where the reference does not depend on it"
        yield "leaked", leaked.sum() / (leaked.sum() + due), text


def _in_slices(found: np.ndarray, against: np.ndarray) -> np.ndarray | None:
    """The values in ``found`` that fill slices with none in ``against``. Others may be chance."""
    found, against = np.atleast_1d(found), np.atleast_1d(against)
    kept = np.zeros_like(found)
    for axis, length in enumerate(found.shape):
        others = tuple(each for each in range(found.ndim) if each != axis)
        enough = found.sum(others, keepdims=True) >= min(_LEAST_VALUES, found.size // (length or 1))
        kept |= found & enough & ~against.any(others, keepdims=True)
    return kept if kept.any() else None


def _slice(probe: Probe, name: str | None) -> str:
    index = ", ".join([":"] * probe.axis + [str(probe.position)])
    return f"{probe.path}[{index}]" + (f", a slice along {name}," if name else "")


def _box(mask: np.ndarray) -> str:
    """The smallest box around the true values, as an index."""
    parts = []
    for size, indices in zip(mask.shape, np.nonzero(np.atleast_1d(mask)), strict=False):
        start, stop = int(indices.min()), int(indices.max()) + 1
        if stop - start == size:
            parts.append(":")
        else:
            parts.append(f"{start}:{stop}" if stop > start + 1 else str(start))
    return f" within [{', '.join(parts)}]" if set(parts) - {":"} else " in places"
