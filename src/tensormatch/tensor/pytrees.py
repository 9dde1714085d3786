"""Tensors as pytrees of PyTorch and JAX, whether those are imported before or after a class."""

import sys
from collections.abc import Iterable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tensormatch.core.names import Names
from tensormatch.tensor.base import TensorBase, assemble
from tensormatch.tensor.frameworks import LAZY, framework_of

_waiting: dict[str, list[type]] = {"torch": [], "jax": []}


def register(cls: type) -> None:
    for framework, classes in _waiting.items():
        classes.append(cls)
        if sys.modules.get(framework) is not None:
            _catch_up(framework)
        elif _AfterImport not in sys.meta_path:
            sys.meta_path.insert(0, _AfterImport)


def leaf(tensor: TensorBase) -> Any:
    return tensor.array if framework_of(tensor._data) is LAZY else tensor._data


def rebuild(cls: Any, leaves: Iterable[Any], names: Names) -> Any:
    """A Tensor around whatever a transformation put in place of its array.

    ``vmap`` and ``scan`` add or remove a dimension without saying which, so a change of rank
    drops every name. Placeholders, which have no rank, keep them.
    """
    (data,) = leaves
    if isinstance(data, TensorBase):  # A Jacobian nests the input's tree in the output's.
        if not names:
            return data
        data = data._data
    rank = getattr(data, "ndim", len(names))
    return assemble(cls, data, names if rank == len(names) else (None,) * rank)


def _catch_up(framework: str) -> None:
    support = import_module(f"tensormatch.tensor.with_{framework}")
    while _waiting[framework]:
        support.register(_waiting[framework].pop())


class _AfterImport:
    """An import hook that finds nothing itself, and catches up once a framework has loaded."""

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not _waiting.get(name):
            return None
        later = sys.meta_path[sys.meta_path.index(cls) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.origin is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_catch_up(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # A loader may serve other modules too.
                    _catch_up(name)

            spec.loader.exec_module = execute_and_catch_up  # type: ignore[method-assign]
        return spec
