"""Values that are stored in one of the vendors' layouts."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DType
from tensormatch.core.layouts.blocked import BlockedView
from tensormatch.core.layouts.layout import Layout, known_layouts
from tensormatch.core.layouts.tiling import Tiling
from tensormatch.core.names import Names
from tensormatch.core.view import View
from tensormatch.explain.causes.moves.anchors import Moves, likeliest, undone_by
from tensormatch.explain.claims import Claim, guess
from tensormatch.explain.evidence import Evidence, without_pair
from tensormatch.report.findings import Cause

_BLOCKED_FROM = 256
"""A smaller tensor is not tested for a layout of its own shape, since it fills too few blocks."""


@lru_cache(maxsize=64)
def _tilings(shape: Shape, dtype: DType, names: Names) -> list[tuple[Layout, Tiling]]:
    found = known_layouts(shape, dtype, names)
    return [(layout, layout.tiling(shape, dtype, names)) for layout in found]


def _storage(view: View) -> View:
    """The flat storage behind a view, since a layout that the user stated may be the wrong one."""
    return view.flat if isinstance(view, BlockedView) else view


def _fitting(stored: View, shape: Shape, names: Names) -> list[tuple[Layout, Tiling]]:
    """The layouts, other than row-major, in which ``stored`` could hold a tensor of ``shape``."""
    storage = _storage(stored)
    if storage.size < math.prod(shape) or (storage.size < _BLOCKED_FROM and storage.shape == shape):
        return []
    return [
        (layout, tiling)
        for layout, tiling in _tilings(shape, storage.dtype, names)
        if tiling.size == storage.size and (storage is not stored or not _is_plain(tiling))
    ]


def _is_plain(tiling: Tiling) -> bool:
    axes = [digit.axis for digit in tiling.signature]
    return tiling.size == math.prod(tiling.shape) and axes == sorted(set(axes))


def of_actual(evidence: Evidence, side: str = "actual") -> Iterator[Claim]:
    """Actual is the storage of expected in some layout."""
    if not evidence.scrambled:
        return
    fitting = _fitting(evidence.stored, evidence.shape, evidence.names)
    storage = _storage(evidence.stored)

    def claims(row: int) -> Iterator[Claim]:
        layout, _ = fitting[row]

        def unpacked(view: View) -> View:
            flat = _storage(view).reshape((storage.size,))
            return BlockedView(flat, evidence.shape, layout, evidence.names)

        yield undone_by(evidence, _in_layout(evidence, layout, side), unpacked)

    offsets = np.array([tiling.offsets(evidence.anchor_points) for _, tiling in fitting])
    yield from likeliest(evidence, storage, [Moves(offsets, claims)])


def of_expected(evidence: Evidence) -> Iterator[Claim]:
    """Expected is the storage of actual in some layout."""
    actual, expected = evidence.stored, evidence.expected
    if not evidence.scrambled or evidence.pair.mask is not None or evidence.quantized:
        return
    # Without padding, the same values give the same norm.
    squares = evidence.statistics.actual_squares, evidence.statistics.expected_squares
    if expected.layout is None and not math.isclose(*squares, rel_tol=1e-4 + 4 * evidence.rounding):
        return
    if _fitting(expected, actual.shape, actual.names):
        # With the sides swapped there are no errors to improve on, so hints would mean nothing.
        for claim in of_actual(without_pair(expected, actual, evidence.criterion), "expected"):
            yield replace(claim, worth_a_hint=False)


def named_order(evidence: Evidence, order: tuple[int, ...]) -> Iterator[Cause]:
    """A transpose as a layout, if a vendor has a name for that order of the axes."""
    dtype = evidence.stored.dtype
    signature = Layout(order).tiling(evidence.shape, dtype).signature
    for layout, tiling in _tilings(evidence.shape, dtype, evidence.names):
        if tiling.signature == signature and not _is_plain(tiling):
            yield _in_layout(evidence, layout, "actual")
            return


def _in_layout(evidence: Evidence, layout: Layout, side: str) -> Cause:
    whose = "these values" if side == "actual" else "the expected values"
    text, fix = f"{whose} are in {layout}", None
    stored = evidence.stored
    tiling = layout.tiling(evidence.shape, stored.dtype, evidence.names)
    if stored.layout is not None:
        text += f", not {stored.layout}"
    else:
        as_stored = len(stored.shape) <= 1 or stored.shape == tiling.storage_shape
        raw = side if as_stored else f"{side}.ravel()"
        fix = f"Tensor.from_storage({raw}, shape={evidence.shape}, layout={str(layout)!r})"
    if str(layout).startswith("FRACTAL_NZ") and stored.shape == evidence.shape:
        text += f" (or heads of {tiling.block_shape[-1]} were split off without their transpose)"
    return guess("layout", text, fix, layout=str(layout), side=side)
