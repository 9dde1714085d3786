"""What an array's values mean, where ``__array__`` drops it: a unit, a palette, coordinates."""

from datetime import date, timedelta
from functools import lru_cache
from inspect import ismethod
from numbers import Number
from typing import Any

import numpy as np

from tensormatch.backends.members import (
    attributes_of,
    children,
    holds_arrays,
    is_array,
    is_numeric,
    is_wrapper,
    number_attributes,
)
from tensormatch.core.imported import is_instance
from tensormatch.core.quantized.torchao import OF_ACTIVATIONS

_PROTOCOLS = ("__array__", "__array_interface__")
_XARRAY_ATTRS = ("units", "calendar", "scale_factor", "add_offset")
_PROPERTIES = ("unit", "units", "schema", "columns")
_NOT_MEANING = {"name", "label", "path", "filename", "device", "dtype", "shape", "requires_grad"}
"""Attributes that say where an array came from, or that the options of a comparison govern."""


def meaning_of(array: Any) -> dict[str, Any]:
    """The things besides its values that make ``array`` what it is, by name."""
    kind: type = type(array)
    if _is_only_values(kind):
        return number_attributes(array)
    if is_instance(array, "torch", "Tensor"):
        return _of_tensor(array)
    if is_instance(array, "PIL.Image", "Image"):
        return _of_image(array)
    if is_instance(array, "xarray", "DataArray") or is_instance(array, "xarray", "Variable"):
        return _of_xarray(array)
    if _has_no_other_meaning(array):
        return {}
    public = {
        name.lstrip("_"): held
        for name, held in attributes_of(array).items()
        if name.lstrip("_") not in _NOT_MEANING and _is_public(array, name, held)
    }
    public.pop(next((name for name, held in public.items() if _is_data(held, array)), ""), None)
    return public | {name: held for name in _PROPERTIES if (held := _given(array, name))}


@lru_cache
def _is_only_values(kind: type) -> bool:
    if kind is np.ndarray:
        return True
    return not any(hasattr(kind, name) for name in _PROTOCOLS)


def _is_public(array: Any, name: str, held: Any) -> bool:
    """Numbers in a private attribute are public too if a property of that name shows them."""
    if not name.startswith("_"):
        return True
    is_shown = isinstance(getattr(type(array), name.lstrip("_"), None), property)
    return is_shown and not is_instance(array, "numpy.ma", "MaskedArray") and is_numeric(held)


def _has_no_other_meaning(array: Any) -> bool:
    """Whether an adapter has taken all there is, or the attributes only say where values lie."""
    return (
        hasattr(type(array), "__tensormatch_view__")
        or hasattr(type(array), "chunks")
        or isinstance(array, np.memmap)
        or type(array).__module__.partition(".")[0] in ("jax", "jaxlib", "pandas", "scipy")
    )


def _of_tensor(tensor: Any) -> dict[str, Any]:
    """A subclass's own tensors and public numbers, or the public arrays set on a plain tensor."""
    if type(tensor).__module__ in ("torch", "torch.nn.parameter"):
        given = vars(tensor).items()
        return {name: held for name, held in given if not name.startswith("_") and is_array(held)}
    if type(tensor).__module__.startswith("torchao."):
        attributes = vars(tensor).items()
        return {name: held for name, held in attributes if name.startswith(OF_ACTIVATIONS)}
    if type(tensor).__module__.partition(".")[0] == "torch" or is_wrapper(tensor):
        return {}
    return {
        name: held
        for name, held in attributes_of(tensor).items()
        if (holds_arrays(held) if name.startswith("_") else _holds_numbers(held))
    }


def _holds_numbers(held: Any, depth: int = 4) -> bool:
    """Whether ``held`` is a number, date or array, or a container with one in its top levels."""
    if isinstance(held, Number | date | timedelta | range | slice | bytes) or is_numeric(held):
        return True
    items = enumerate(held) if isinstance(held, set | frozenset) else children(held)
    return depth > 0 and any(_holds_numbers(item, depth - 1) for _, item in items or ())


def _of_image(image: Any) -> dict[str, Any]:
    palette = image.getpalette("RGBA") if image.mode in ("P", "PA") else None
    return {"mode": image.mode, "palette": palette, "transparency": image.info.get("transparency")}


def _of_xarray(array: Any) -> dict[str, Any]:
    """The coordinates that are no index, and units. `View.labels` has the indexes."""
    coords = getattr(array, "coords", {})
    others = {
        f"coords.{name}": coord.variable
        for name, coord in coords.items()
        if name not in array.indexes
    }
    units = {f"coords.{name}@units": coords[name].attrs.get("units") for name in coords}
    stated = {name: held for name, held in array.attrs.items() if is_array(held)}
    stated |= {name: array.attrs.get(name) for name in _XARRAY_ATTRS} | units
    given = {name: held for name, held in stated.items() if held is not None}
    return others | given | meaning_of(array.data)


def _is_data(held: Any, array: Any) -> bool:
    """Whether an attribute is just where ``array`` keeps the values that are compared anyway."""
    if not (is_array(held) or isinstance(held, list | tuple)):
        return False
    try:
        one, other = np.asarray(held), np.asarray(array)
    except (TypeError, ValueError, RuntimeError):  # Ragged, or on a GPU.
        return getattr(held, "shape", None) == getattr(array, "shape", ())
    return np.may_share_memory(one, other) or np.array_equal(one, other, one.dtype.kind in "fc")


def _given(array: Any, name: str) -> str | None:
    held = getattr(array, name, None)
    return None if held is None or ismethod(held) else str(held) or "dimensionless"
