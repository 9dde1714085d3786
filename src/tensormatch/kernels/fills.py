"""`Fills`: gives a wide run of the reference the fill values that it has in the case's type.

A mask's fill often depends on the type, as ``finfo(x.dtype).min`` does. The difference would count
as the reference's rounding error, and excuse anything.
"""

from typing import Any

import numpy as np

from tensormatch.core.dtypes import DType
from tensormatch.kernels.outputs import LEAST_FILL, numeric_view, on_host, thinned
from tensormatch.kernels.runners.runner import Outputs

_SAME = 2**-7
"""Values within this share of each other are one fill, with what was added to it."""


class Fills:
    def __init__(self) -> None:
        self._known: dict[tuple[DType, DType], dict[str, tuple[float, float]]] = {}
        """For a case's type and a wide one, each path's wide fill and the one that is meant."""

    def restored(
        self, outputs: Outputs, types: tuple[DType, DType], baseline: Outputs | None = None
    ) -> Outputs:
        """The first ``baseline`` that comes with these types shows the fills."""
        if baseline is not None and types not in self._known:
            own = baseline.mutated | baseline.returned
            wide = outputs.mutated | outputs.returned
            found = {path: _fills(result, own.get(path)) for path, result in wide.items()}
            self._known[types] = {path: fills for path, fills in found.items() if fills}
        known = self._known.get(types, {})
        returned, mutated = (
            {p: _refilled(x, *known[p]) if p in known else x for p, x in results.items()}
            for results in (outputs.returned, outputs.mutated)
        )
        return outputs._replace(returned=returned, mutated=mutated)


@np.errstate(all="ignore")
def _fills(wide: Any, own: Any) -> tuple[float, float] | None:
    """The two values, if large ones differ in size by far, and are the same wherever they do."""
    views = [v for v in map(numeric_view, (wide, own)) if v and v.dtype.kind == "float"]
    if len(views) < 2 or views[0].shape != views[1].shape:
        return None
    values = np.stack([thinned(view).astype(np.float64) for view in views])
    low, high = np.abs(values).min(0), np.abs(values).max(0)
    values = values[:, (low >= LEAST_FILL) & (high > 2 * low) & np.isfinite(high)]
    if values.shape[1] < 2 or not np.all(np.abs(values / values[:, :1] - 1) < _SAME):
        return None
    return float(values[0, 0]), float(values[1, 0])


@np.errstate(all="ignore")
def _refilled(result: Any, wide: float, meant: float) -> Any:
    if (values := on_host(result)) is None:
        return result
    return np.where(np.abs(values / wide - 1) < _SAME, meant, values)
