"""Any order of an axis's slices, found by pairing each with its nearest on the other side."""

import math
from collections.abc import Iterator

import numpy as np

from tensormatch.engine.cpu.reductions import all_true, largest
from tensormatch.explain.causes.moves.orders import LONGEST, by_blocks, by_rule, in_order
from tensormatch.explain.claims import EVIDENCE_BITS, Claim, guess
from tensormatch.explain.evidence import Check, Evidence
from tensormatch.explain.sample import finite
from tensormatch.explain.where.axes import Axis, slab
from tensormatch.report.findings import Cause

_READ = 1 << 17
"""The most values read from each side."""
_PAIRED = 1 << 26
"""The most distances between slices that are worked out."""
_ALIKE = 512
"""The most slices with the same nearest partner that are then assigned one by one."""


def any_order(evidence: Evidence) -> Iterator[Claim | Cause]:
    """The slices of one axis are in another order, or all repeat the first."""
    if not evidence.may_have_moved:
        return
    counts = evidence.region.shape
    # Any order keeps the norm, unless a mask or NaN hides values from it.
    if evidence.keeps_norm or evidence.pair.mask is not None or evidence.statistics.nonfinite:
        for axis in sorted(evidence.axes, key=lambda axis: counts[axis.number]):
            if counts[axis.number] > 1 and axis.size <= LONGEST:
                yield from _reordered(evidence, axis)
    yield from _repeated(evidence)


def _reordered(evidence: Evidence, axis: Axis) -> Iterator[Claim]:
    indices = evidence.region.extents[axis.number].indices()
    count = len(indices)
    glance = 2 if count > 4096 else 4  # A few values of each slice rule out most axes.
    if count > 64 and not _same_values(evidence, *_read(evidence, axis, indices, glance)):
        return
    width = min(64, max(16, 4096 // count), _READ // count or 1)
    a, e = _read(evidence, axis, indices, width)
    if not _same_values(evidence, a, e):
        return
    partners = _partners(a, e)
    if partners is None or all_true(partners == np.arange(count)):
        return
    order = np.arange(axis.size)
    order[indices] = indices[partners]
    if cause := by_rule(axis, order):
        yield in_order(evidence, axis, order, cause)
        return
    claim = in_order(evidence, axis, order, by_blocks(axis, order))
    claim.needed = EVIDENCE_BITS
    if count < 8 or not _far_beyond_chance(a, e, partners):
        # Noise can be sorted too, so the sample must outweigh the choice among all orders.
        seen = min(1.0, evidence.sample.size / evidence.region.size)
        choices = axis.size if count >= 8 else count  # Then which slices moved is a choice too.
        orders = math.lgamma(choices + 1) - math.lgamma(choices - count + 1)
        claim.needed += seen * orders / math.log(2)
    yield claim


def _read(
    evidence: Evidence, axis: Axis, indices: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """The real parts of some values of each slice, scaled so that their squares cannot overflow."""
    a, e = (finite(side).real for side in evidence.rows_at(axis, indices, width, moved=True))
    top = max(largest(abs(a).ravel()), largest(abs(e).ravel())) or 1.0
    return a / top, e / top


def _same_values(evidence: Evidence, a: np.ndarray, e: np.ndarray) -> bool:
    """Whether the rows may be a permutation: each column's sum and sorted values nearly agree."""
    errors, noise = a - e, evidence.rounding * abs(e).sum()
    by_chance = np.sqrt((errors * errors).sum(0)).sum()
    if abs(errors.sum(0)).sum() > 0.15 * by_chance + min(noise / 2, by_chance / 4):
        return False
    before, after = abs(errors).sum(), abs(np.sort(a, 0) - np.sort(e, 0)).sum()
    return bool(after <= before / max(3, math.sqrt(len(a))) + min(4 * noise, before / 3))


def _far_beyond_chance(a: np.ndarray, e: np.ndarray, partners: np.ndarray) -> bool:
    """Whether the pairing fits far better than chance.

    Sorting ``n`` unrelated values brings them only about ``sqrt(n)`` times closer.
    """
    before, after = abs(a - e).sum(), abs(a[partners] - e).sum()
    return bool(after * math.sqrt(len(a)) <= 0.2 * before) and len(np.unique(e)) >= 8


def _partners(a: np.ndarray, e: np.ndarray) -> np.ndarray | None:
    """For each row of ``e``, the index of a similar row of ``a``. No index is used twice."""
    count = len(a)
    # Sorting both sides by one weighted sum pairs rows that are exactly equal.
    partners = np.empty(count, np.int64)
    weights = np.sqrt(np.arange(1.0, a.shape[1] + 1))
    by_a, by_e = (np.einsum("ij,j", side, weights).argsort(kind="stable") for side in (a, e))
    partners[by_e] = by_a
    if a.shape[1] == 1 or np.array_equal(a[partners], e):
        return partners
    return _nearest(a, e) if count * count <= _PAIRED else None


def _nearest(a: np.ndarray, e: np.ndarray) -> np.ndarray | None:
    """Each row's nearest partner. Rows that want the same one then choose among those left."""
    count, center = len(a), e.mean(0)
    real = np.float64 if count <= _ALIKE else np.float32
    a, e = (a - center).astype(real), (e - center).astype(real)
    squares = (a * a).sum(1) / 2
    step = max(1, (1 << 19) // count)
    nearest = [(squares - e[i : i + step] @ a.T).argmin(1) for i in range(0, count, step)]
    partners = np.concatenate(nearest)
    claims = np.bincount(partners, minlength=count)
    disputed, free = (claims[partners] > 1).nonzero()[0], (claims != 1).nonzero()[0]
    if len(disputed) > _ALIKE:
        return None
    distances = squares[free] - e[disputed] @ a[free].T
    for row, distance in zip(disputed, distances, strict=True):
        partners[row] = free[choice := distance.argmin()]
        distances[:, choice] = np.inf
    return partners


def _repeated(evidence: Evidence) -> Iterator[Cause]:
    """A hint for an index that is ignored: every slice of actual is expected's first."""
    sample, anchors = evidence.sample, evidence.anchors
    for axis, extent in zip(evidence.axes, evidence.region.extents, strict=True):
        if (extent.start, extent.count) != (1, axis.size - 1) or len(anchors) < 8:
            continue
        first = evidence.expected.crop(slab(evidence.shape, axis.number, 0, 1))
        pair = evidence.pair._replace(expected=first.broadcast(evidence.shape))
        errors = abs(finite(sample.actual - sample.of(pair.expected)))
        near = all_true(errors <= sample.limit + sample.error / 8)
        if near and evidence.passes([Check(pair, evidence.criterion)]):
            text = f"every {axis.one} of actual repeats the first"
            text += ": a stride of 0, or an unused index?"
            yield guess("reordered", text, None, axis=axis.number, repeated=True)
