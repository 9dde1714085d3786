"""Puts a quick pass in front of other libraries' assertions, once the suite imports them."""

import functools
import sys
from collections import Counter
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from tensormatch.core import import_hook

__tracebackhide__ = True

_TARGETS = {
    "numpy.testing": ("assert_allclose", "tensormatch.pytest_plugin.numpy_calls"),
    "torch.testing": ("assert_close", "tensormatch.pytest_plugin.torch_calls"),
}
"""By module: the function, and our module whose ``passes`` and ``operands`` know its rules."""


class Patches:
    """Patches each target once the suite imports it, so that no library is imported for this."""

    def __init__(self, calls: Counter[str]) -> None:
        self._calls = calls
        self._replaced: list[tuple[ModuleType, str, Any]] = []
        self._callbacks = {target: functools.partial(self._apply, target) for target in _TARGETS}
        for target, callback in self._callbacks.items():
            import_hook.after_import(target, callback)

    def remove(self) -> None:
        """Restore the original assertions, and stop waiting for imports."""
        for target, callback in self._callbacks.items():
            import_hook.cancel(target, callback)
        for module, name, original in reversed(self._replaced):
            setattr(module, name, original)

    def _apply(self, target: str) -> None:
        module = sys.modules[target]
        name, rules = _TARGETS[target]
        original = getattr(module, name)
        patched = _in_front_of(original, rules, self._calls)
        # Pickle looks a function up where it was defined, and must find the same one there.
        for home in {module, sys.modules.get(original.__module__, module)}:
            if getattr(home, name, None) is original:
                self._replaced.append((home, name, original))
                setattr(home, name, patched)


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
