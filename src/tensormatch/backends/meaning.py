"""What an array's values mean, where ``__array__`` drops it: a unit, a palette, a scale."""

import re
import sys
from collections.abc import Callable, Sequence
from enum import Enum
from functools import lru_cache
from inspect import ismethod
from numbers import Number
from typing import Any

import numpy as np

from tensormatch.backends.members import (
    OBJECT,
    Members,
    attributes_of,
    container_members,
    extras_in,
    is_array,
    is_self_contained,
    public_attributes,
    stated_members,
)
from tensormatch.core.imported import is_instance
from tensormatch.core.quantized.torchao import OF_ACTIVATIONS, PARTS

_PROTOCOLS = ("__array__", "__array_interface__")
_PROPERTIES = ("unit", "units", "schema", "columns")
_GOVERNED = {"device", "dtype", "shape", "requires_grad", "persistent"}
"""What the options of a comparison govern, or the module that holds a tensor."""
_TRAINING = re.compile(
    r"_optimizer_(classes|kwargs)|_in_backward_optimizers|_?weight_loader"
    r"|main_(grad|param)|grad_added_to_main_grad|(tensor_model|sequence)_parallel"
    r"|partition_(dim|stride)"
)
"""What optimizers, Megatron and vLLM set on the parameters that they manage."""
_ORIGINS = {"name", "label", "path", "filename"}
"""As text, these only say where an array came from."""


def meaning_of(array: Any) -> Members | None:
    """The things besides its values that make ``array`` what it is, as extras."""
    kind: type = type(array)
    if _is_only_values(kind) or hasattr(kind, "__tensormatch_view__"):
        return None
    if is_instance(array, "torch", "Tensor"):
        return _of_tensor(array)
    if isinstance(array, Sequence) and not is_array(array):  # A list of numbers, with attributes.
        held = container_members(array)
        return held and held._replace(items=())
    if is_instance(array, "PIL.Image", "Image"):
        return array_extras(_of_image(array), "image")
    if is_instance(array, "xarray", "DataArray") or is_instance(array, "xarray", "Variable"):
        return _of_xarray(array)
    if is_instance(array, "flax.nnx", "Variable"):
        return _of_variable(array)
    if kind.__name__ == "PRNGKeyArray":
        return key_extras(sys.modules["jax"].random.key_impl(array))
    if is_self_contained(array) or isinstance(array, np.memmap):
        return stated_members(array)
    if hasattr(kind, "chunks"):
        return _of_chunked(array)
    return _of_other(array)


def array_extras(attributes: dict[str, Any], form: str) -> Members | None:
    """The members of an array of this ``form``, on which ``attributes`` are set."""
    extras = [
        (f"@{name}", held)
        for name, held in extras_in(attributes).items()
        if (bare := str(name).lstrip("_")) not in _GOVERNED
        and not _TRAINING.fullmatch(str(name))
        and not (bare in _ORIGINS and isinstance(held, str | None))
    ]
    return Members(extras=extras, form=form) if extras or form else None


def key_extras(generator: object) -> Members:
    """What tells one of JAX's random keys from another with the same bits."""
    return Members(extras=[("@generator", str(generator))])


def torchao_extras(attributes: dict[str, Any], is_tensor: Callable[[Any], bool]) -> Members | None:
    """What the view of one of torchao's weights has not taken in."""
    others = {
        name: held
        for name, held in attributes.items()
        if name.startswith(OF_ACTIVATIONS) or (is_tensor(held) and name not in PARTS)
    }
    return array_extras(others, "torchao")


@lru_cache
def _is_only_values(kind: type) -> bool:
    has_attributes = kind.__dictoffset__ or hasattr(kind, "__slots__")
    is_foreign = any(hasattr(kind, name) for name in _PROTOCOLS)
    return (
        issubclass(kind, np.generic | Enum)
        or kind is np.ndarray
        or not (has_attributes or is_foreign)
    )


def _of_tensor(tensor: Any) -> Members | None:
    """A plain tensor has no form, since every operation drops what is set on it."""
    module, attributes = type(tensor).__module__, vars(tensor)
    if module in ("torch", "torch.nn.parameter"):
        return array_extras(_without_deepspeed(attributes, tensor), "") if attributes else None
    if module.startswith("torchao."):
        return torchao_extras(attributes, is_array)
    if module.startswith("torch."):
        return None
    return array_extras(_without_deepspeed(attributes_of(tensor), tensor), OBJECT)


def _without_deepspeed(attributes: dict[str, Any], tensor: Any) -> dict[str, Any]:
    """ZeRO-3 sets methods and notes on a parameter, and moves its values to ``ds_tensor``."""
    if "ds_id" not in attributes:
        return attributes
    return {
        name: held
        for name, held in attributes.items()
        if not (name.startswith("ds_") or callable(held))
        or (name == "ds_tensor" and not tensor.numel())
    }


def _of_variable(variable: Any) -> Members | None:
    """The numbers in its metadata. The rest says how Flax stores, shards and traces it."""
    numbers = {
        name: held
        for name, held in variable.get_metadata().items()
        if is_array(held) or (isinstance(held, Number) and not isinstance(held, bool))
    }
    return array_extras(numbers, "")


def _of_chunked(array: Any) -> Members | None:
    """Its public attributes. The private ones, and its store, only lead to its values."""
    own = {
        name: held
        for name, held in public_attributes(array).items()
        if name != "chunks" and not (is_array(held) and getattr(held, "shape", ()) == array.shape)
    }
    return array_extras(own, OBJECT)


def _of_other(array: Any) -> Members | None:
    """Its attributes, without the one that holds its values, and its unit or schema."""
    given = {name: held for name in _PROPERTIES if (held := _given(array, name))}
    own = {
        name: held for name, held in attributes_of(array).items() if name.lstrip("_") not in given
    }
    if isinstance(array, np.ma.MaskedArray):
        own = {name: own[name] for name in own.keys() - vars(np.ma.array(0))}
    elif not isinstance(array, np.ndarray) and is_array(array):
        own.pop(next((name for name, held in own.items() if _is_data(held, array)), ""), None)
    return array_extras(own | given, OBJECT if hasattr(array, "__dict__") or own else "")


def _of_image(image: Any) -> dict[str, Any]:
    palette = image.getpalette("RGBA") if image.mode in ("P", "PA") else None
    return {"mode": image.mode, "palette": palette, "transparency": image.info.get("transparency")}


def _of_xarray(array: Any) -> Members:
    """The coordinates that are no index, and units. Most operations drop or add some."""
    coords = getattr(array, "coords", {})
    stated = {}
    for name, coord in coords.items():
        if name not in array.indexes:  # `View.labels` has the indexes.
            stated[f"coords.{name}"] = coord.variable
        elif "units" in coord.attrs:
            stated[f"coords.{name}@units"] = coord.attrs["units"]
    of_data = meaning_of(array.data) or Members()
    own = {f"@{name}": held for name, held in stated.items()}
    return Members(extras=(dict(stated_members(array).extras) | own | dict(of_data.extras)).items())


def _is_data(held: Any, array: Any) -> bool:
    """Whether an attribute is just where ``array`` keeps the values that are compared anyway."""
    if not (is_array(held) or isinstance(held, list | tuple)):
        return False
    try:
        as_numpy = np.asarray if hasattr(array, "__array__") else np.from_dlpack
        one, other = np.asarray(held), as_numpy(array)
    except (BufferError, TypeError, ValueError, RuntimeError):  # Ragged, or on a GPU.
        return getattr(held, "shape", None) == getattr(array, "shape", ())
    return np.may_share_memory(one, other) or np.array_equal(one, other, one.dtype.kind in "fc")


def _given(array: Any, name: str) -> str | None:
    held = getattr(array, name, None)
    return None if held is None or ismethod(held) else str(held) or "dimensionless"
