"""What ``check_layout`` compares: how two tensors are stored, and every stored value."""

from tensormatch.check.attributes import clash
from tensormatch.core.boxes import row_major_strides, storage_order
from tensormatch.core.derived import Permuted
from tensormatch.core.layouts.blocked import BlockedView
from tensormatch.core.layouts.tiling import Tiling
from tensormatch.core.view import View


def layout_difference(actual: View, expected: View) -> str | None:
    """One line on what differs in origin shape and format, or else in storage shape and format."""
    if actual.shape != expected.shape:
        return f"origin shape {list(actual.shape)}, expected {list(expected.shape)}"
    if clash(actual.names, expected.names):
        return f"origin format {actual.names}, expected {expected.names}"
    if stored_alike(actual, expected):
        return None
    return f"stored as {storage_format(actual)}, expected {storage_format(expected)}"


def stored_views(actual: View, expected: View) -> tuple[View, View] | None:
    """Every stored value of both sides, padding too, if either has a layout and they agree."""
    if not (_blocked(actual) or _blocked(expected)) or layout_difference(actual, expected):
        return None
    return _flat(actual), _flat(expected)


def stored_alike(a: View, b: View) -> bool:
    """Whether two views have one storage format, however it is spelled."""
    if _blocked(a) and _blocked(b):
        return _tiling(a).terms == _tiling(b).terms
    # Strides cannot tell where an axis of size 1 belongs, nor any axis of an empty tensor.
    first, second = (
        [(axis, block) for axis, block in _tiling(view).terms if block or _spreads(view, axis)]
        for view in (a, b)
    )
    return first == second


def storage_format(view: View) -> str:
    """Such as ``NC1HWC0 [2, 2, 5, 5, 16]``."""
    if blocked := _blocked(view):
        return f"{blocked.layout} {list(blocked.storage_shape)}"
    tiling = _tiling(view)
    order = tuple(axis for axis, _ in tiling.terms)
    plain = "ND" if list(order) == sorted(order) else f"dim order {order}"
    return f"{plain} {list(tiling.storage_shape)}"


def _spreads(view: View, axis: int) -> bool:
    return view.shape[axis] > 1 and view.size > 0


def _blocked(view: View) -> BlockedView | None:
    """The view with a layout that this is, perhaps with its axes aligned to the other side's."""
    source = view.source if isinstance(view, Permuted) else view
    return source if isinstance(source, BlockedView) else None


def _tiling(view: View) -> Tiling:
    if blocked := _blocked(view):
        axes = view.inverse if isinstance(view, Permuted) else range(len(view.shape))
        return Tiling(view.shape, [(axes[axis], block) for axis, block in blocked.tiling.terms])
    order = storage_order(view.strides or row_major_strides(view.shape))
    return Tiling(view.shape, [(axis, 0) for axis in order])


def _flat(view: View) -> View:
    if blocked := _blocked(view):
        return blocked.flat
    return view.permute([axis for axis, _ in _tiling(view).terms]).reshape((view.size,))
