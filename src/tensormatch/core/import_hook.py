"""Running code once a framework is imported, without importing it."""

import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_waiting: dict[str, list[Callable[[], object]]] = {}


def after_import(module: str, callback: Callable[[], object]) -> None:
    """Call ``callback`` now if ``module`` is imported, and otherwise as soon as it is."""
    if sys.modules.get(module) is not None:
        _call(module, callback)
        return
    _waiting.setdefault(module, []).append(callback)
    if _Watcher not in sys.meta_path:
        sys.meta_path.insert(0, _Watcher)


def _call(module: str, callback: Callable[[], object]) -> None:
    try:
        callback()
    except Exception as error:  # No program may lose a framework to a feature that it never uses.
        warnings.warn(f"tensormatch.Tensor may not work in this {module}: {error!r}", stacklevel=1)


class _Watcher:
    """An import hook that finds nothing itself, and leaves every other module alone."""

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        later = [
            f for f in sys.meta_path[sys.meta_path.index(cls) + 1 :] if hasattr(f, "find_spec")
        ]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.origin is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                for callback in _waiting.pop(module.__name__, []):
                    _call(module.__name__, callback)

            spec.loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec
