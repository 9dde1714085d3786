"""Tells the errors of rounding from those of a wrong formula: the ``precision`` clue.

A change of 1% to the inputs draws new rounding errors, but leaves a systematic error nearly as it
was, however small that is.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.kernels.leaning import is_truncated
from tensormatch.kernels.outputs import Results, in_words, numeric_view, on_host
from tensormatch.kernels.trials import Evidence, Harness
from tensormatch.report.kernels import Clue
from tensormatch.report.words import number

_LARGEST_ERROR = 0.15
_LEAST_SHARE = 0.25
"""Rounding affects most values. A flipped choice is as erratic, but affects few."""
_FEW_VALUES, _MORE_DRAWS = 64, 4
_TRUNCATION = "truncation instead of rounding to nearest"
_NARROW_TYPES = {"bfloat16": "bfloat16", "float16": "float16 or TF32", "float32": "float32"}


def clues(harness: Harness, telling: Evidence) -> Iterator[Clue]:
    trial, verdict = telling.trial, telling.verdict
    if verdict is None or not trial.wrong:
        return
    path, sides = trial.wrong[0], verdict.sides
    if trial.biased and (lean := verdict.differences.get(path, {}).get("values")):
        yield Clue("precision", None, None, f"in {in_words(path)}, {lean}")
    if verdict.differences:
        return
    view, exact = numeric_view(sides.actual.get(path)), on_host(sides.expected.get(path))
    errors = _errors(sides.actual, sides.expected, path)
    if view is None or view.dtype.grid is None or exact is None or errors is None:
        return
    exact, rounding = np.where(np.isfinite(exact), exact, 0), view.dtype.grid.rounding
    if not exact.any():
        return
    name, relative = in_words(path), float(np.linalg.norm(errors) / np.linalg.norm(exact))
    if trial.biased:
        guess = _TRUNCATION if is_truncated(sides, path) else "a slightly wrong factor or epsilon"
        yield Clue("precision", None, None, f"{_bias(name, errors, exact, rounding)}: {guess}?")
        return
    is_noise = relative <= _LARGEST_ERROR and _is_widespread(errors, exact, rounding)
    if is_noise and _is_erratic(harness, telling, path, errors):
        is_shifted = trial.case.values is not None and trial.case.values.shift != 0
        guess = "do large terms cancel?" if is_shifted else _suspect(relative, view.dtype)
        text = (
            f"the error of {name} ({number(relative, 2)} in relative L2) changes at random "
            f"with the inputs, as rounding does: {guess}"
        )
        yield Clue("precision", None, None, text)


def _errors(actual: Results, exact: Results, path: str) -> np.ndarray | None:
    """The errors at a path, if all are finite. Equal infinities count as no error."""
    one, other = on_host(actual.get(path)), on_host(exact.get(path))
    if one is None or other is None or one.shape != other.shape:
        return None
    same = (one == other) | (np.isnan(one) & np.isnan(other))
    errors = np.where(same, 0, one - other)
    return errors if np.isfinite(errors).all() else None


def _bias(name: str, errors: np.ndarray, exact: np.ndarray, rounding: float) -> str:
    lean = float(np.vdot(exact, errors).real / np.vdot(exact, exact).real) / rounding
    direction = "toward zero" if lean < 0 else "away from zero"
    return (
        f"the errors of {name} are small but biased {direction}, "
        f"by {number(abs(lean), 2)} roundings on average"
    )


def _is_widespread(errors: np.ndarray, exact: np.ndarray, rounding: float) -> bool:
    beyond = np.count_nonzero(np.abs(errors) > rounding * np.abs(exact))
    return bool(beyond >= _LEAST_SHARE * np.count_nonzero(exact))


def _is_erratic(harness: Harness, telling: Evidence, path: str, errors: np.ndarray) -> bool:
    changes = []
    for jitter in range(1, 1 + (_MORE_DRAWS if errors.size < _FEW_VALUES else 1)):
        observed = harness.observe(replace(telling.trial.case, jitter=jitter))
        if observed is None or (other := _errors(*observed, path)) is None:
            return False
        if other.shape != errors.shape:
            return False
        changes.append(np.linalg.norm(other - errors) / np.linalg.norm(errors))
    return bool(np.median(changes) > 0.7)  # Independent errors give 1.4.


def _suspect(relative: float, dtype: DType) -> str:
    """The narrowest type whose rounding could leave an error of this size."""
    assert dtype.grid is not None
    # A sum in a 16-bit type is as far off as one step in a narrower type, and more common.
    for name, words in _NARROW_TYPES.items() if dtype.bits > 16 else ():
        grid = DTYPES[name].grid
        if grid and dtype.grid.rounding < grid.rounding <= 8 * relative <= 64 * grid.rounding:
            return f"is a step computed in {words}?"
    return f"is a sum kept in {dtype} or narrower, or do large terms cancel?"
