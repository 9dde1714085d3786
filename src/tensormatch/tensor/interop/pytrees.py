"""Tensors as pytrees of PyTorch and JAX, whether those are imported before or after a class."""

from collections.abc import Iterable
from functools import partial
from importlib import import_module
from typing import Any

from tensormatch.core.import_hook import after_import
from tensormatch.core.names import Names, has_names
from tensormatch.tensor.base import TensorBase, assemble
from tensormatch.tensor.frameworks import LAZY, framework_of


def register(cls: type) -> None:
    """Register a class with each framework, now or as soon as the program imports it.

    This cannot wait until a Tensor holds the framework's array, since ``jax.jit`` and
    ``torch.func`` flatten a Tensor of NumPy without calling any of its methods.
    """

    def with_framework(name: str) -> None:
        import_module(f"tensormatch.tensor.interop.with_{name}").register(cls)

    for name in ("torch", "jax"):
        after_import(name, partial(with_framework, name))


def leaf(tensor: TensorBase) -> Any:
    return tensor.array if framework_of(tensor._data) is LAZY else tensor._data


def context(tensor: TensorBase) -> Names | None:
    """The pytree's static data: the names, or ``None``, so that unnamed ranks share a structure."""
    return tensor._names if has_names(tensor._names) else None


def rebuild(cls: Any, leaves: Iterable[Any], names: Names | None) -> Any:
    """A Tensor around whatever a transformation put in place of its array.

    ``vmap`` and ``scan`` add or remove a dimension without saying which, so a change of rank
    drops every name. Placeholders, which have no rank, keep them.
    """
    (data,) = leaves
    if isinstance(data, TensorBase):  # A Jacobian nests the input's tree in the output's.
        data = data._data
    names = tuple(names or ())
    rank = getattr(data, "ndim", len(names))
    return assemble(cls, data, names if rank == len(names) else (None,) * rank)
