"""Puts a quick pass in front of other libraries' assertions, once the suite imports them."""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

__tracebackhide__ = True

_TARGETS = {
    "numpy.testing": ("assert_allclose", "tensormatch.pytest_plugin.numpy_calls"),
    "torch.testing": ("assert_close", "tensormatch.pytest_plugin.torch_calls"),
}
"""By module: the function, and our module whose ``passes`` and ``operands`` know its rules."""


class Patches:
    """A finder of modules, so that neither library is imported for a suite that lacks it."""

    def __init__(self, calls: Counter[str]) -> None:
        self._calls = calls
        self._replaced: list[tuple[ModuleType, str, Any]] = []
        sys.meta_path.insert(0, self)
        for name in _TARGETS.keys() & sys.modules.keys():
            self._apply(sys.modules[name])

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        for module, name, original in reversed(self._replaced):
            setattr(module, name, original)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in _TARGETS:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                    spec.loader = _Loader(spec.loader, self._apply)  # type: ignore[assignment]
                    return spec
        return None

    def _apply(self, module: ModuleType) -> None:
        name, rules = _TARGETS[module.__name__]
        original = getattr(module, name)
        patched = _in_front_of(original, rules, self._calls)
        # Pickle looks a function up where it was defined, and must find the same one there.
        for home in {module, sys.modules.get(original.__module__, module)}:
            if getattr(home, name, None) is original:
                self._replaced.append((home, name, original))
                setattr(home, name, patched)


class _Loader:
    """Loads a module with its own loader, and then calls ``after``."""

    def __init__(self, loader: Any, after: Callable[[ModuleType], None]) -> None:
        self._loader, self._after = loader, after

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._after(module)


def _in_front_of(original: Callable[..., Any], rules: str, calls: Counter[str]) -> Any:
    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        calls["all"] += 1
        try:
            passed = (sys.modules.get(rules) or import_module(rules)).passes(*args, **kwargs)
        except Exception:  # Whatever is wrong with the call, the original says it in its own way.
            passed = False
        if not passed:
            return original(*args, **kwargs)
        calls["quickly"] += 1
        return None

    return patched


def failed_call(error: BaseException) -> tuple[Any, Any, dict[str, Any]] | None:
    """The operands of the patched call that raised ``error``, and its rules as our options.

    They are read from the traceback. So a failure that the test catches is left exactly as it
    was, costs nothing, and keeps no array alive.
    """
    entry = error.__traceback__
    while entry is not None:
        frame, entry = entry.tb_frame, entry.tb_next
        if frame.f_globals is globals() and frame.f_code.co_name == "patched":
            call = frame.f_locals
            return import_module(call["rules"]).operands(*call["args"], **call["kwargs"])
    return None
