"""Do these tensors match, and if not, where and why?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Each public name loads on first use, so that a small check, or pytest's start, pays for no more.
_HOMES = {
    "check.assertions": (
        "all_close",
        "all_equal",
        "assert_close",
        "assert_equal",
        "assert_not_close",
        "assert_not_equal",
        "compare",
    ),
    "check.collector": ("collect",),
    "check.matchers": ("close_to", "equal_to"),
    "check.memory": ("assert_same_memory",),
    "core.errors": ("Error", "WeakCheckWarning"),
    "core.layout": ("Layout",),
    "formats": ("load", "save"),
    "models": ("compare_models", "record"),
    "report.model": ("MismatchError", "Report"),
    "tensor.allocator": ("Allocator",),
    "tensor.factory": ("Factory",),
    "tensor.tensor": ("Tensor",),
    "tensor.tensor_map": ("TensorMap",),
}
__all__ = ["named", *(name for names in _HOMES.values() for name in names)]

if TYPE_CHECKING:
    pass
else:

    def __getattr__(name: str) -> Any:
        if name == "named":
            return import_module(f"{__name__}.named")
        for home, names in _HOMES.items():
            if name in names:
                value = globals()[name] = getattr(import_module(f"{__name__}.{home}"), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted(__all__)
