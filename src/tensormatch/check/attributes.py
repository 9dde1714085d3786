"""Everything but the values: whether two views agree in it, and how their axes line up."""

from tensormatch.backends.numbers import Listed, Numbers
from tensormatch.check.options import Options
from tensormatch.core.boxes import row_major_strides
from tensormatch.core.names import Names
from tensormatch.core.view import View


def named(actual: View, expected: View, options: Options) -> tuple[View, View]:
    """Both sides under the options ``names`` and ``align``."""
    if options.names is not None:
        actual, expected = labeled(actual, options.names), labeled(expected, options.names)
    return aligned(actual, expected.names) if options.align else actual, expected


def differences(actual: View, expected: View, options: Options) -> dict[str, str]:
    """One line for each problem, by its name."""
    found = {}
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
    if actual.labels and expected.labels and not options.flatten:
        for axis, labels in expected.labels.items():
            if not labels.equals(actual.labels.get(axis, labels)):
                found.setdefault("names", f"the labels of {axis} differ")
    if options.check_device or options.check_stride or options.check_layout:
        found |= _storage_differences(actual, expected, options)
    return found


def comparable(actual: View, expected: View) -> bool:
    """Strings and dates compare only with their own kind."""
    if actual.dtype.kind != "other" and expected.dtype.kind != "other":
        return True
    kinds = {view.dtype.carrier.kind for view in (actual, expected)}
    return len(kinds) == 1 or kinds == set("UT") or kinds <= set("biufcOV") or not actual.size


def _storage_differences(actual: View, expected: View, options: Options) -> dict[str, str]:
    """The same for the optional checks of how values are stored. Lists are not stored."""
    found: dict[str, str] = {}
    if isinstance(actual, Listed) or isinstance(expected, Listed):
        return found
    if options.check_device and actual.device != expected.device:
        found["device"] = f"device {actual.device}, expected {expected.device}"
    if options.check_stride:
        mine, theirs = (v.strides or row_major_strides(v.shape) for v in (actual, expected))
        if _steps(actual, mine) != _steps(expected, theirs):
            found["stride"] = f"strides {mine}, expected {theirs}"
    if options.check_layout and actual.sparse != expected.sparse:
        found["layout"] = "sparse, expected dense" if actual.sparse else "dense, expected sparse"
    elif options.check_layout:
        from tensormatch.check.storage import layout_difference

        if difference := layout_difference(actual, expected):
            found["layout"] = difference
    return found


def _steps(view: View, strides: tuple[int, ...]) -> list[int]:
    """The strides that matter: frameworks make up the rest, each in its own way."""
    return [step for step, size in zip(strides, view.shape, strict=True) if size > 1 and view.size]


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
    return tuple([e or a for a, e in zip(actual, expected, strict=True)])


def labeled(view: View, names: Names) -> View:
    """With ``names`` on its unnamed axes, if it has that many."""
    if len(names) != len(view.shape):
        return view
    fresh = tuple([None if name in view.names else name for name in names])
    return view.replace(names=merged(fresh, view.names))


def aligned(view: View, names: Names) -> View:
    """With the axes that ``names`` has in its places, and the others between them in order."""
    if len(names) != len(view.names):
        return view
    others = (axis for axis, name in enumerate(view.names) if not name or name not in names)
    order = [view.names.index(n) if n and n in view.names else next(others) for n in names]
    return view if order == sorted(order) else view.rearranged(lambda v: v.permute(order))
