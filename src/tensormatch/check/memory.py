"""`assert_same_memory`: two arrays describe the very same bytes in the same way."""

from typing import Any, NamedTuple

import numpy as np

from tensormatch.backends import view_of
from tensormatch.check.attributes import clash, real_strides, storage_format, stored_alike
from tensormatch.check.entries import side_of
from tensormatch.core.boxes import row_major_strides
from tensormatch.core.errors import Error
from tensormatch.core.layouts.blocked import BlockedView
from tensormatch.core.view import View
from tensormatch.report.entry import Entry
from tensormatch.report.mismatch import MismatchError
from tensormatch.report.model import Report
from tensormatch.tensor.blocked import framework_array
from tensormatch.tensor.frameworks import framework_of

Strides = tuple[float, ...]


class _Memory(NamedTuple):
    """Where and how one array's values are stored."""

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
    """Assert that two arrays, perhaps of different frameworks, are the same memory and not a copy.

    They must agree in dtype, shape, names, storage format and shape, strides, placement, address
    and size in bytes. No value is read. Arrays with no values have no address to differ in.

    Args:
        actual: An array of any framework, or a `Tensor`.
        expected: The array whose memory it should be.
        msg: Text to put before the report.

    Raises:
        MismatchError: The arrays differ in any of those respects.
        Error: A side is not one strided array in memory.

    >>> import numpy as np, tensormatch as tm
    >>> weights = np.ones((2, 3))
    >>> tm.assert_same_memory(weights.T.T, weights)
    >>> try:
    ...     tm.assert_same_memory(weights.copy(), weights)
    ... except tm.MismatchError as error:
    ...     print(error.report.entries[0].problems)
    ['address']
    """
    __tracebackhide__ = True
    memories = _memory_of(actual, "actual"), _memory_of(expected, "expected")
    found = _differences(*memories)
    if not found:
        return
    actual_side, expected_side = (side_of(memory.view) for memory in memories)
    entry = Entry("", actual=actual_side, expected=expected_side)
    for problem, line in found.items():
        entry.fail(problem, line)
    lines = [*filter(None, [msg]), "not the same memory", *(f"  {line}" for line in found.values())]
    raise MismatchError(Report([entry], msg=msg), "\n".join(lines))


def _differences(actual: _Memory, expected: _Memory) -> dict[str, str]:
    """A line of text for each respect in which the two differ, by the name of the problem."""
    found = {}

    def note(problem: str, field: str, got: Any, wanted: Any, matters: bool = True) -> None:
        if matters and got != wanted:
            found[problem] = f"{field} {got}, expected {wanted}"

    a, e = actual.view, expected.view
    note("dtype", "dtype", a.type_name + actual.transforms, e.type_name + expected.transforms)
    note("shape", "shape", a.shape, e.shape)
    note("names", "names", a.names, e.names, clash(a.names, e.names))
    if (a.layout or e.layout) and not (a.shape == e.shape and stored_alike(a, e)):
        found["layout"] = f"layout {storage_format(a)}, expected {storage_format(e)}"
    moves = real_strides(a.shape, actual.strides) != real_strides(e.shape, expected.strides)
    note("stride", "strides", actual.strides or None, expected.strides or None, moves)
    # NumPy cannot tell that memory is pinned, so at one address that is no difference.
    elsewhere = a.device != e.device or actual.address != expected.address
    note("device", "placement", actual.placement, expected.placement, elsewhere)
    note("address", "address", hex(actual.address), hex(expected.address), a.size + e.size > 0)
    note("nbytes", "nbytes", actual.nbytes, expected.nbytes)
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
        lazy = {"conjugated": array.is_conj(), "negated": array.is_neg()}
        transforms = "".join(f" ({name})" for name, applies in lazy.items() if applies)
    nbytes = array.nbytes
    if isinstance(view, BlockedView):
        shape = tuple(array.shape)
        if real_strides(shape, strides) == real_strides(shape, row_major_strides(shape)):
            strides = view.strides or ()
    pinned = framework.placement(array) == "pinned"
    return _Memory(view, strides, address, nbytes, pinned, transforms)
