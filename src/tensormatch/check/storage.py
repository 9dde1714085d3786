"""What ``check_layout`` compares: how two tensors are stored, and every stored value."""

from tensormatch.check.attributes import clash
from tensormatch.core.blocked import BlockedView
from tensormatch.core.boxes import row_major_strides, storage_order
from tensormatch.core.layout_tiling import Tiling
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
    if actual.layout is None and expected.layout is None:
        return None
    if layout_difference(actual, expected):
        return None
    return _flat(actual), _flat(expected)


def stored_alike(a: View, b: View) -> bool:
    """Whether two views have one storage format, however it is spelled."""
    if isinstance(a, BlockedView) and isinstance(b, BlockedView):
        return a.tiling.terms == b.tiling.terms
    # Strides cannot tell where an axis of size 1 belongs, nor any axis of an empty tensor.
    first, second = (
        [(axis, block) for axis, block in _tiling(view).terms if block or _spreads(view, axis)]
        for view in (a, b)
    )
    return first == second


def storage_format(view: View) -> str:
    """Such as ``NC1HWC0 [2, 2, 5, 5, 16]``."""
    tiling = _tiling(view)
    order = tuple(axis for axis, _ in tiling.terms)
    plain = "ND" if list(order) == sorted(order) else f"dim order {order}"
    return f"{view.layout or plain} {list(tiling.storage_shape)}"


def _spreads(view: View, axis: int) -> bool:
    return view.shape[axis] > 1 and view.size > 0


def _tiling(view: View) -> Tiling:
    if isinstance(view, BlockedView):
        return view.tiling
    order = storage_order(view.strides or row_major_strides(view.shape))
    return Tiling(view.shape, [(axis, 0) for axis in order])


def _flat(view: View) -> View:
    if isinstance(view, BlockedView):
        return view.flat
    return view.permute([axis for axis, _ in _tiling(view).terms]).reshape((view.size,))
