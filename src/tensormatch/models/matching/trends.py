"""Errors that are no larger than noise, but too orderly to be noise."""

import numpy as np

from tensormatch.core.sampling import sample_points
from tensormatch.core.view import View
from tensormatch.models.matching.precision import Precision
from tensormatch.models.matching.sites import Site
from tensormatch.models.traces.samples import Sample
from tensormatch.report.entry import Entry

_SURE = 4.5
"""Independent channels reach this score with a chance of less than 1e-4, whatever their sizes."""
_ROWS = 256
"""How many values of each channel are read."""
_SHARED = 0.4
"""The share of the noise that may be one factor for all channels, as when a range is clipped."""
_SCALE_ROUNDING = 2.0**-8
"""One scale for all the weights may be stored in bfloat16."""
_INPUT_STEPS = 2 / 127
"""The rounding of one large input scales all channels alike."""
_INHERITED = 0.6
"""The same share of an error that has built up. An activation turns shared errors into a factor."""
_USUAL = 0.4
"""The usual error of a quantized layer, as a share of what its precision allows."""
_CARRIED = 0.6
"""The correlation of two errors from which one was added to the other."""


def refuse_trend(
    entry: Entry,
    site: Site,
    actual: View,
    expected: View,
    mask: View | None,
    precision: Precision,
    noise: float | None = None,
    inherits: bool = False,
) -> None:
    """Fail a trend that the limit let pass. Without a simulated ``noise``, its own stands in.

    Quantization rounds each weight by itself, and so does half precision, so neither explains one.
    """
    coded, views = precision.quantized, (actual, expected)
    is_coarse = coded or (precision.is_half and inherits)
    is_real = all(view.dtype.kind == "float" and not isinstance(view, Sample) for view in views)
    if not (is_coarse and entry.ok and entry.margin and is_real and len(site.shape) > 1):
        return
    share = 0.0 if noise is not None else _INHERITED if inherits else _SHARED
    noise = _USUAL * precision.noise if noise is None else noise
    least = max(_SHARED * noise, 2 * precision.unit(), _SCALE_ROUNDING)
    least += _INPUT_STEPS if coded and coded.inputs else 0.0
    if trend := _trend_in(actual, expected, mask, site, least, share):
        entry.agreement = None
        entry.fail("values", trend)


def carries(later: Site, site: Site, mask: View | None, may_flip: bool) -> bool:
    """Whether the error of ``site`` is most of a later one's, as when a residual dilutes it."""
    if site.shape != later.shape or not site.verdict or site.verdict.excess <= 1:
        return False
    one, other = _errors(site, mask), _errors(later, mask)
    if one is None or other is None or np.count_nonzero(one) < _ROWS:
        return False
    sizes = np.linalg.norm(one[:, one.any(0)], axis=0)
    if may_flip and np.median(sizes) ** 2 < np.mean(sizes**2) / 2:
        return False  # Only a few tokens have it, as when rounding flips a choice of expert.
    return bool(np.vdot(one, other) > _CARRIED * np.linalg.norm(one) * np.linalg.norm(other))


@np.errstate(all="ignore")
def misfit(actual: View, expected: View, mask: View | None, axis: int) -> float:
    """The relative error of a typical channel, given its best factor, offset and place."""
    own, right = (_by_channel(view, axis).astype(np.float64) for view in (actual, expected))
    if mask:
        kept = _by_channel(mask, axis).any(0)
        own, right = own[:, kept], right[:, kept]
    right = right[sample_points((len(right),), _ROWS)[0]]
    own, right = (np.where(np.isfinite(each), each, 0) for each in (own, right))
    if not len(right := right[right.any(1)]):
        return 0.0
    sizes = np.linalg.norm(right, axis=1, keepdims=True)
    own, right = (each - each.mean(1, keepdims=True) for each in (own, right / sizes))
    own = np.nan_to_num(own / np.linalg.norm(own, axis=1, keepdims=True))
    left = np.einsum("ij,ij->i", right, right) - ((right @ own.T) ** 2).max(1)
    return float(np.median(left.clip(0)) ** 0.5)


@np.errstate(all="ignore")
def _errors(site: Site, mask: View | None) -> np.ndarray | None:
    """Some of each channel, with zeros for those that do not count."""
    match, axis = site.match, site.channel_axis
    if not (match and site.view and site.shape and site.size):
        return None
    views = match.facing(site.shape), site.view
    if any(
        isinstance(v, Sample) or v.dtype.kind != "float" or v.shape != site.shape for v in views
    ):
        return None
    errors = _by_channel(views[0], axis).astype(np.float64) - _by_channel(views[1], axis)
    return np.where(np.isfinite(errors) & (_by_channel(mask, axis) if mask else True), errors, 0)


@np.errstate(all="ignore")
def _trend_in(
    actual: View, expected: View, mask: View | None, site: Site, least: float, share: float
) -> str | None:
    """What the errors of the channels have in common, in words.

    Each channel has its own rounded weights, so their errors are independent. A factor within
    ``least`` of 1, or within that ``share`` of the error, does not count.
    """
    axis, bias = site.channel_axis, site.bias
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
    if abs(factor) > max(least, share * lost**0.5) + lost and _are_positive(
        slopes * np.sign(factor) - lost
    ):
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
