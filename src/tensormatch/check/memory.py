"""`assert_same_memory`: two arrays describe the very same bytes in the same way."""

from typing import Any, NamedTuple

import numpy as np

from tensormatch.backends import view_of
from tensormatch.check.attributes import clash, real_strides, storage_format, stored_alike
from tensormatch.core.boxes import row_major_strides
from tensormatch.core.errors import Error
from tensormatch.core.layouts.blocked import BlockedView
from tensormatch.core.view import View
from tensormatch.report.entry import Entry, Side
from tensormatch.report.mismatch import MismatchError
from tensormatch.report.model import Report
from tensormatch.tensor.blocked import framework_array
from tensormatch.tensor.frameworks import framework_of

Strides = tuple[float, ...]


class _Memory(NamedTuple):
    view: View
    """Also keeps the memory alive, so that the other side cannot be given its address."""
    strides: Strides
    address: int
    nbytes: int
    pinned: bool
    transforms: str
    """What a framework does to the stored bits as it reads them."""

    @property
    def placement(self) -> str:
        if self.view.device == "cpu":
            return "pinned" if self.pinned else "host"
        return f"device {self.view.device}"


def assert_same_memory(actual: Any, expected: Any, *, msg: str | None = None) -> None:
    """Assert that no copy lies between two arrays, which may belong to different frameworks.

    They must agree in dtype, shape, names, storage format and shape, strides, placement, address
    and size in bytes. No value is read. Arrays with no values have no address to differ in.
    """
    __tracebackhide__ = True
    a, e = _memory_of(actual, "actual"), _memory_of(expected, "expected")
    found = _differences(a, e)
    if not found:
        return
    sides = [Side(side.view.type_name, side.view.shape, side.view.names) for side in (a, e)]
    entry = Entry("", actual=sides[0], expected=sides[1])
    for problem, line in found.items():
        entry.fail(problem, line)
    lines = [*filter(None, [msg]), "not the same memory", *(f"  {line}" for line in found.values())]
    raise MismatchError(Report([entry], msg=msg), "\n".join(lines))


def _differences(a: _Memory, e: _Memory) -> dict[str, str]:
    found = {}

    def note(problem: str, field: str, mine: Any, theirs: Any, differs: bool = True) -> None:
        if differs and mine != theirs:
            found[problem] = f"{field} {mine}, expected {theirs}"

    x, y = a.view, e.view
    note("dtype", "dtype", x.type_name + a.transforms, y.type_name + e.transforms)
    note("shape", "shape", x.shape, y.shape)
    note("names", "names", x.names, y.names, clash(x.names, y.names))
    if (x.layout or y.layout) and not (x.shape == y.shape and stored_alike(x, y)):
        found["layout"] = f"layout {storage_format(x)}, expected {storage_format(y)}"
    moves = real_strides(x.shape, a.strides) != real_strides(y.shape, e.strides)
    note("stride", "strides", a.strides or None, e.strides or None, moves)
    # NumPy cannot tell that memory is pinned, so at one address that is no difference.
    elsewhere = x.device != y.device or a.address != e.address
    note("device", "placement", a.placement, e.placement, elsewhere)
    note("address", "address", hex(a.address), hex(e.address), x.size + y.size > 0)
    note("nbytes", "nbytes", a.nbytes, e.nbytes)
    return found


def _memory_of(value: Any, role: str) -> _Memory:
    view = view_of(value)
    if view is None:
        raise Error(f"{role} is a {type(value).__name__}, which is not one array in memory")
    array: Any = framework_array(value)
    if array is None:
        array = view.flat.data if isinstance(view, BlockedView) else view.data
    framework = framework_of(array)
    try:
        address = None if array is None else framework.address(array)
        strides: Strides = () if array is None else framework.strides(array) or ()
    except (RuntimeError, ValueError):  # Sparse, or spread over several devices.
        address = None
    if address is None or (not address and view.size):
        raise Error(f"{role} is not one strided array in memory, so it has no address")

    transforms = ""
    if isinstance(array, np.ndarray):
        # A field of a structured array may have strides that are no whole number of values.
        width = array.itemsize or 1
        strides = tuple(step / width if step % width else step // width for step in array.strides)
        transforms = "" if array.dtype.isnative else " (byte-swapped)"
    elif framework.name == "torch":
        transforms = " (conjugated)" * array.is_conj() + " (negated)" * array.is_neg()
    nbytes = array.nbytes
    if isinstance(view, BlockedView):
        shape = tuple(array.shape)
        if real_strides(shape, strides) == real_strides(shape, row_major_strides(shape)):
            strides = view.strides or ()
    pinned = framework.placement(array) == "pinned"
    return _Memory(view, strides, address, nbytes, pinned, transforms)
