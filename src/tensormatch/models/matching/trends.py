"""Errors that are no larger than the noise of quantization, but too orderly to be that noise."""

import numpy as np

from tensormatch.core.sampling import sample_points
from tensormatch.core.view import View

_SURE = 4.5
"""Independent channels reach this score with a chance of less than 1e-4, whatever their sizes."""
_ROWS = 256
"""How many values of each channel are read."""


@np.errstate(all="ignore")
def trend_in(
    actual: View, expected: View, mask: View | None, axis: int, least: float, bias: View | None
) -> str | None:
    """What the errors of the channels along ``axis`` have in common, in words.

    Each channel has its own rounded weights, so their errors are independent. A factor within
    ``least`` of 1 does not count.
    """
    own, right = (_by_channel(view, axis).astype(np.float64) for view in (actual, expected))
    kept = np.isfinite(own - right) & (_by_channel(mask, axis) if mask else True)
    errors, right = np.where(kept, own - right, 0), np.where(kept, right, 0)
    if bias is not None and bias.shape == right.shape[:1]:
        offsets = bias.values().astype(np.float64)
        shares = np.clip(-errors.sum(1) / kept.sum(1) / offsets, 0, 1)
        if _are_positive((shares - 0.5) * np.minimum(abs(offsets), np.median(abs(offsets)))):
            return "its error is minus its bias, as if that were left out"
    squares = np.einsum("ij,ij->i", right, right)
    slopes = np.einsum("ij,ij->i", errors, right) / squares
    if not np.isfinite(slopes).any():
        return None
    factor = float(np.nanmedian(slopes))
    # The quantizer with the least error shrinks values by the share of their energy that it loses.
    lost = float(np.nanmedian(np.einsum("ij,ij->i", errors, errors) / squares))
    if abs(factor) > least + lost and _are_positive(slopes * np.sign(factor) - lost):
        return f"it is {factor + 1:.3g} times the expected value in most channels"
    return None


def _by_channel(view: View, axis: int) -> np.ndarray:
    rows = view.size // view.shape[axis]
    others = view.shape[:axis] + view.shape[axis + 1 :]
    points = [each[None] for each in sample_points(others, min(rows, _ROWS))]
    points.insert(axis, np.arange(view.shape[axis])[:, None])
    return view.dtype.decode(view.read()[tuple(points)])


def _are_positive(values: np.ndarray) -> bool:
    """Whether their sum is larger than a toss of their signs explains."""
    values = values[np.isfinite(values)]
    return bool(values.sum() > _SURE * np.linalg.norm(values))
