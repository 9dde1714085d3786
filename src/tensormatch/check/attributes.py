"""Compares everything about two tensors but their values: shape, names, dtype and storage."""

from collections.abc import Sequence
from typing import Any

from tensormatch.backends.numbers import Listed, Numbers
from tensormatch.backends.sparse import SparseView
from tensormatch.check.options import Options
from tensormatch.core.boxes import Shape, row_major_strides, storage_order
from tensormatch.core.layouts.blocked import BlockedView
from tensormatch.core.layouts.tiling import Tiling
from tensormatch.core.names import Names
from tensormatch.core.view import Permuted, View


def named(actual: View, expected: View, options: Options) -> tuple[View, View]:
    """Both sides, labeled and permuted by the options ``names`` and ``align``."""
    if options.names is not None:
        actual, expected = labeled(actual, options.names), labeled(expected, options.names)
    return aligned(actual, expected.names) if options.align else actual, expected


def differences(actual: View, expected: View, options: Options) -> dict[str, str]:
    """A line of text for each attribute that differs, by the name of the problem."""
    for role, view in (("actual", actual), ("expected", expected)):
        if view.quantization and view.quantization.undecodable:
            return {"encoding": f"{role} {view.quantization.undecodable}"}
    found = {}
    if actual.quantization or expected.quantization:
        one, other = (view.quantization and view.quantization.flaw() for view in (actual, expected))
        if one != other:
            found["quantization"] = f"actual {one}" if one else f"expected {other}"
    if options.flatten:
        if actual.size != expected.size:
            found["shape"] = f"{actual.size:,} values, expected {expected.size:,}"
    elif actual.shape != expected.shape:
        found["shape"] = f"shape {actual.shape}, expected {expected.shape}"
    if not options.flatten and clash(actual.names, expected.names):
        found["names"] = f"names {actual.names}, expected {expected.names}"
    if actual.type_name != expected.type_name:
        untyped = isinstance(actual, Numbers) or isinstance(expected, Numbers)
        checked = options.check_dtype and not untyped and options.baseline is None
        if checked or not comparable(actual, expected):
            found["dtype"] = f"dtype {actual.type_name}, expected {expected.type_name}"
    if not options.flatten and (axis := mislabeled(actual, expected)):
        found.setdefault("names", f"the labels of {axis} differ")
    if options.check_device or options.check_stride or options.check_layout:
        found |= _storage_differences(actual, expected, options)
    return found


def mislabeled(view: View, other: View) -> str | None:
    """An axis of ``other`` that has other labels in ``view``, or gives them other names."""
    if not (view.labels and other.labels):
        return None
    for axis, labels in other.labels.items():
        own = view.labels.get(axis)
        if own is None:  # Between xarray and pandas, which names an axis only in its index.
            name = getattr(labels, "name", None)
            alike = (x for x in view.labels.values() if name and getattr(x, "name", None) == name)
            own = next(alike, labels)
        if not labels.equals(own) or clash(level_names(own), level_names(labels)):
            return str(axis)
    return None


def level_names(labels: Any) -> Names:
    """What a pandas index calls each of its levels. Its ``equals`` ignores that."""
    return tuple(None if name is None else str(name) for name in labels.names)


def comparable(actual: View, expected: View) -> bool:
    """Whether the values can be compared. Strings and dates compare only with their own kind."""
    if actual.dtype.kind != "other" and expected.dtype.kind != "other":
        return True
    kinds = {view.dtype.carrier.kind for view in (actual, expected)}
    return len(kinds) == 1 or kinds == set("UT") or kinds <= set("biufcOV") or not actual.size


def _storage_differences(actual: View, expected: View, options: Options) -> dict[str, str]:
    """The optional checks of device, strides and layout. Python's lists have none of these."""
    found: dict[str, str] = {}
    if isinstance(actual, Listed) or isinstance(expected, Listed):
        return found
    if options.check_device and actual.device != expected.device:
        found["device"] = f"device {actual.device}, expected {expected.device}"
    if options.check_stride:
        strides, wanted = (v.strides or row_major_strides(v.shape) for v in (actual, expected))
        if real_strides(actual.shape, strides) != real_strides(expected.shape, wanted):
            found["stride"] = f"strides {strides}, expected {wanted}"
    if options.check_layout and (kind := _sparsity(actual)) != (other := _sparsity(expected)):
        found["layout"] = f"{kind}, expected {other}"
    elif options.check_layout and (difference := _layout_difference(actual, expected)):
        found["layout"] = difference
    return found


def _sparsity(view: View) -> str:
    return f"sparse {view.stored_as}" if isinstance(view, SparseView) else "dense"


def real_strides(shape: Shape, strides: Sequence[float]) -> list[float]:
    """The strides that lead to another value. Each framework makes up the rest in its own way."""
    return [step for step, size in zip(strides, shape, strict=False) if size > 1 and all(shape)]


def clash(actual: Names, expected: Names) -> bool:
    """Whether one position has two names, or one name two positions."""
    return (
        actual != expected
        and len(actual) == len(expected)
        and any(
            a != e and ((a and e) or (a or e) in (expected if a else actual))
            for a, e in zip(actual, expected, strict=True)
        )
    )


def merged(actual: Names, expected: Names) -> Names:
    """Expected's names, with actual's for the axes that expected leaves unnamed."""
    return tuple([e or a for a, e in zip(actual, expected, strict=True)])


def labeled(view: View, names: Names) -> View:
    """``view`` with ``names`` on its unnamed axes, if it has that many axes."""
    if len(names) != len(view.shape):
        return view
    fresh = tuple([None if name in view.names else name for name in names])
    return view.replace(names=merged(fresh, view.names))


def aligned(view: View, names: Names) -> View:
    """``view`` with its axes in the order of ``names``. Other axes fill the gaps, in order."""
    if len(names) != len(view.names):
        return view
    others = (axis for axis, name in enumerate(view.names) if not name or name not in names)
    order = [view.names.index(n) if n and n in view.names else next(others) for n in names]
    return view if order == sorted(order) else view.rearranged(lambda v: v.permute(order))


def _layout_difference(actual: View, expected: View) -> str | None:
    """One line on what differs in origin shape and format, or else in storage shape and format."""
    if actual.shape != expected.shape:
        return f"origin shape {list(actual.shape)}, expected {list(expected.shape)}"
    if clash(actual.names, expected.names):
        return f"origin format {actual.names}, expected {expected.names}"
    if stored_alike(actual, expected):
        return None
    return f"stored as {storage_format(actual)}, expected {storage_format(expected)}"


def stored_views(actual: View, expected: View) -> tuple[View, View] | None:
    """Flat views of all that both sides store, padding too, if they share a blocked layout."""
    if not (_blocked(actual) or _blocked(expected)) or _layout_difference(actual, expected):
        return None
    return _flat(actual), _flat(expected)


def stored_alike(a: View, b: View) -> bool:
    """Whether two views have one storage format, however it is spelled."""
    if _blocked(a) and _blocked(b):
        return _tiling(a).terms == _tiling(b).terms
    # Strides cannot tell where an axis of size 1 belongs, nor any axis of an empty tensor.
    first, second = (
        [(axis, block) for axis, block in _tiling(view).terms if block or _has_stride(view, axis)]
        for view in (a, b)
    )
    return first == second


def storage_format(view: View) -> str:
    """The storage format and shape in words, such as ``NC1HWC0 [2, 2, 5, 5, 16]``."""
    if blocked := _blocked(view):
        return f"{blocked.layout} {list(blocked.storage_shape)}"
    tiling = _tiling(view)
    order = tuple(axis for axis, _ in tiling.terms)
    plain = "ND" if list(order) == sorted(order) else f"dim order {order}"
    return f"{plain} {list(tiling.storage_shape)}"


def _has_stride(view: View, axis: int) -> bool:
    return view.shape[axis] > 1 and view.size > 0


def _blocked(view: View) -> BlockedView | None:
    """The blocked view behind ``view``, whose axes ``align`` may have permuted, or ``None``."""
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
