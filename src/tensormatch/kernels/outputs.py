"""Lays out what a call returned, overwrote and differentiated as one dict, for a comparison."""

from typing import Any, NamedTuple

import numpy as np

from tensormatch.backends import tensor_of
from tensormatch.backends.numbers import Numbers
from tensormatch.check.assertions import same_bits
from tensormatch.check.criteria.tolerances import sum_rounding
from tensormatch.core.dtypes import DType
from tensormatch.core.paths import joined
from tensormatch.core.view import ArrayView, View
from tensormatch.kernels.runners.runner import Outputs

Results = dict[str, Any]
"""Everything that is compared, by the path that the report and the options use for it."""

LONE_OUTPUT = "output"
"""The path of a tensor that is returned by itself, if there are other results."""
GRADIENT = "grad."
"""What the path of a gradient starts with."""
SAMPLE = 1 << 16
"""About how many values of a result a statistic needs."""
LEAST_FILL, _FILL_GAP = 1000, 100
"""A mask's fill is at least so large, and so many times the other values."""
_MOST_FILLS = 3
"""Masks that are added leave multiples of their fill."""


class Sides(NamedTuple):
    """The results of one case, by path."""

    actual: Results
    expected: Results
    """Those in float64, with the kernel's choices wherever the reference could make them too."""
    baseline: Results
    """The reference's own, in the case's type."""
    nudged: Results
    """Expected, off by as much as nudged inputs move it. It is empty until that is needed."""
    in_place: bool


def results_of(outputs: Outputs, in_place: bool) -> Results:
    """The results of one call.

    ``in_place`` says that the kernel or the reference returned nothing. The other may then return
    the inputs that it overwrote, as PyTorch's in-place operations do.
    """
    results = dict(outputs.returned)
    if in_place:
        for path, value in outputs.returned.items():
            if any(same_bits(value, each) for each in outputs.mutated.values()):
                del results[path]
    if "" in results and (outputs.mutated or outputs.gradients):
        results = {LONE_OUTPUT: results[""]}
    for path, value in outputs.mutated.items():
        results[joined("input", path) if path in results else path] = value
    return results | {GRADIENT + path: value for path, value in outputs.gradients.items()}


def unreturned(outputs: Outputs) -> list[str]:
    """The paths that a call overwrote, if it returned other values than theirs."""
    returned = outputs.returned.values()
    return [
        path
        for path, value in outputs.mutated.items()
        if returned and not any(same_bits(each, value) for each in returned)
    ]


def with_names_of(outputs: Outputs, reference: Outputs) -> Outputs:
    """Give each parameter that the reference lacks the name of one with the same values there."""
    spare = [name for name in reference.weights if name not in outputs.weights]
    gradients = dict(outputs.gradients)
    for name, weight in outputs.weights.items():
        if name in reference.weights or name not in gradients:
            continue
        equal = (n for n in spare if same_bits(weight, reference.weights[n]))
        if (partner := next(equal, None)) is not None:
            spare.remove(partner)
            gradients[partner] = gradients.pop(name)
    return outputs._replace(gradients=gradients)


def with_shared_gradients(*sides: Outputs) -> list[Outputs]:
    """Drop the gradient of each parameter that a function does not take from the module."""
    parameters = {name for each in sides for name in each.weights}
    lone = {n for each in sides if not each.weights for n in parameters - each.gradients.keys()}
    return [
        each._replace(gradients={p: x for p, x in each.gradients.items() if p not in lone})
        for each in sides
    ]


def in_words(path: str) -> str:
    """A result's path for a sentence. That of a tuple's item is a bare number."""
    if path in ("", LONE_OUTPUT):
        return "the output"
    return f"output {path}" if path[0].isdigit() else path


def numeric_view(value: Any) -> View | None:
    """A view of a result, if it is a dense tensor of numbers."""
    view = tensor_of(value)
    return None if view is None or view.dtype.kind == "other" or view.sparse else view


def on_host(value: Any) -> np.ndarray | None:
    """A numeric result in NumPy's widest type of its kind."""
    if (view := numeric_view(value)) is None:
        return None
    wide = {"float": np.float64, "complex": np.complex128}.get(view.dtype.kind, np.int64)
    return np.asarray(view.values()).astype(wide)


def thinned(view: View) -> np.ndarray:
    return np.asarray(view.values()).reshape(-1)[:: view.size // SAMPLE | 1]


def root_mean_square(values: np.ndarray) -> float:
    """The size of the finite values. A mask's fill, such as -1e9, does not decide it."""
    sizes = np.abs(values[np.isfinite(values)] * 1.0)  # The least integer has no absolute value.
    if not sizes.any():
        return 0.0
    sizes = _without_fills(sizes)
    sizes = np.minimum(sizes, 1000 * np.quantile(sizes[sizes > 0], 0.25))
    return float(sizes.max() * np.sqrt(np.mean((sizes / sizes.max()) ** 2)))


def _without_fills(sizes: np.ndarray) -> np.ndarray:
    """Drop the sizes far above all others, if they are large and nearly equal, however many."""
    rest = sizes
    for _ in range(_MOST_FILLS):
        top = rest.max()
        rest = rest[rest < 0.9 * top]
        if top < LEAST_FILL or not rest.any():
            break
        if rest.max() < top / _FILL_GAP:
            sizes = rest
    return sizes


def typed_like(values: np.ndarray, model: Any) -> View:
    """NumPy's values in the type of another result."""
    view = numeric_view(model)
    assert view is not None
    with np.errstate(all="ignore"):
        typed = np.asarray(values).astype(view.dtype.to_numpy())
    return ArrayView(typed.view(view.dtype.carrier), view.dtype)


def unit_of(result: Any, dtype: DType) -> float:
    """The relative error that a value of this result may have; 0 if it is no float."""
    view = numeric_view(result)
    if view is None or view.dtype.grid is None:
        return 0.0
    return max(rounding_of(dtype if isinstance(view, Numbers) else view.dtype), sum_rounding(dtype))


def rounding_of(dtype: DType) -> float:
    assert dtype.grid is not None
    return dtype.grid.rounding
