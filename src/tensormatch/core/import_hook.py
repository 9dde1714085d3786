"""The project's one import hook, which runs a callback once the program imports a module."""

import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[], object]

_waiting: dict[str, list[Callback]] = {}


def after_import(module: str, callback: Callback) -> None:
    """Call ``callback`` now if ``module`` is imported, and otherwise as soon as it is.

    An exception in the callback becomes a warning, so that the import itself still succeeds.
    """
    if sys.modules.get(module) is not None:
        _call(module, callback)
        return
    _waiting.setdefault(module, []).append(callback)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def cancel(module: str, callback: Callback) -> None:
    """Withdraw a callback that has not run yet, and remove the hook if it was the last one."""
    if callback in _waiting.get(module, ()):
        _waiting[module].remove(callback)
    if not any(_waiting.values()) and _Finder in sys.meta_path:
        sys.meta_path.remove(_Finder)


def _call(module: str, callback: Callback) -> None:
    try:
        callback()
    except Exception as error:
        warnings.warn(f"tensormatch may not work with this {module}: {error!r}", stacklevel=1)


class _Finder:
    """Wraps the loader that the other finders choose for an awaited module."""

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not _waiting.get(name):
            return None
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """Runs a module with its own loader, and then the callbacks that wait for it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for callback in _waiting.pop(module.__name__, []):
            _call(module.__name__, callback)
