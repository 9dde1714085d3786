"""Do these tensors match, and if not, where and why?

PYTEST_DONT_REWRITE: there is no assert here for pytest to rewrite, or to warn that it could not.
"""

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
    "check.inferring": ("infer_map",),
    "check.matchers": ("close_to", "equal_to"),
    "check.memory": ("assert_same_memory",),
    "core.errors": ("Error", "WeakCheckWarning"),
    "core.layouts.layout": ("Layout",),
    "formats": ("load", "save"),
    "models": ("compare_models", "record"),
    "report.mismatch": ("MismatchError",),
    "report.model": ("Report",),
    "kernels.memory.allocator": ("Allocator",),
    "kernels.checking": ("check_kernel",),
    "kernels.factory": ("Factory",),
    "tensor.tensor": ("Tensor",),
    "tensor.tensor_map": ("TensorMap",),
}
__all__ = ["named", *(name for names in _HOMES.values() for name in names)]

if TYPE_CHECKING:
    from tensormatch import named as named
    from tensormatch.check.assertions import all_close as all_close
    from tensormatch.check.assertions import all_equal as all_equal
    from tensormatch.check.assertions import assert_close as assert_close
    from tensormatch.check.assertions import assert_equal as assert_equal
    from tensormatch.check.assertions import assert_not_close as assert_not_close
    from tensormatch.check.assertions import assert_not_equal as assert_not_equal
    from tensormatch.check.assertions import compare as compare
    from tensormatch.check.collector import collect as collect
    from tensormatch.check.inferring import infer_map as infer_map
    from tensormatch.check.matchers import close_to as close_to
    from tensormatch.check.matchers import equal_to as equal_to
    from tensormatch.check.memory import assert_same_memory as assert_same_memory
    from tensormatch.core.errors import Error as Error
    from tensormatch.core.errors import WeakCheckWarning as WeakCheckWarning
    from tensormatch.core.layouts.layout import Layout as Layout
    from tensormatch.formats import load as load
    from tensormatch.formats import save as save
    from tensormatch.kernels.checking import check_kernel as check_kernel
    from tensormatch.kernels.factory import Factory as Factory
    from tensormatch.kernels.memory.allocator import Allocator as Allocator
    from tensormatch.models import compare_models as compare_models
    from tensormatch.models import record as record
    from tensormatch.report.mismatch import MismatchError as MismatchError
    from tensormatch.report.model import Report as Report
    from tensormatch.tensor.tensor import Tensor as Tensor
    from tensormatch.tensor.tensor_map import TensorMap as TensorMap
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
