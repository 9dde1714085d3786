"""Objects that equal whatever matches: ``assert out == tm.close_to(reference)``."""

import sys
from typing import Any, Unpack

from tensormatch.check.assertions import full_report, matches
from tensormatch.check.options import INEXACT, Keywords, Options, parse, parse_exact
from tensormatch.check.signatures import takes_options
from tensormatch.core.errors import Error
from tensormatch.report.model import Report

__tracebackhide__ = True


class Matcher:
    """An expected value with options, which ``==`` and ``!=`` compare any operand with."""

    # Without these, NumPy and pandas would compare each element with the matcher.
    __array_ufunc__ = None
    __array_priority__ = __pandas_priority__ = 1_000_000
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, name: str, expected: Any, options: Options) -> None:
        self.name = name
        self.expected = expected
        self.options = options

    def __eq__(self, actual: object) -> bool:
        _refuse_if_unwrapped()
        return matches(actual, self.expected, self.options)

    def __ne__(self, actual: object) -> bool:
        _refuse_if_unwrapped()
        return not matches(actual, self.expected, self.options, warn=False)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        """Answer ``tensor == matcher``. PyTorch would defer anyway, but slowly."""
        name = getattr(function, "__qualname__", "").removeprefix("TensorBase.")
        if name not in ("eq", "ne") or kwargs or not isinstance(args[-1], Matcher):
            return NotImplemented
        return args[1] == args[0] if name == "eq" else args[1] != args[0]

    def __bool__(self) -> bool:
        raise TypeError(f"compare a value with it: assert actual == {self.name}(expected)")

    def __repr__(self) -> str:
        shape = getattr(self.expected, "shape", None)
        kind = type(self.expected).__name__
        return f"{self.name}({kind}{'' if shape is None else list(shape)})"

    def report(self, actual: Any) -> Report:
        """The full report on ``actual``, as `compare` gives it."""
        return full_report(actual, self.expected, self.options)


def _refuse_if_unwrapped() -> None:
    """Refuse a call from an array type whose ``==`` strips its labels or mask before it defers."""
    caller = sys._getframe(2).f_globals.get("__name__", "")
    if caller.startswith(("xarray.", "numpy.ma.", "scipy.sparse.", "dask.")):
        raise Error(
            "for this type the matcher must stand on the left: close_to(expected) == actual"
        )


@takes_options()
def close_to(expected: Any, **options: Unpack[Keywords]) -> Matcher:
    """Return an object that equals whatever `assert_close` accepts for ``expected``.

    Under pytest, a failed ``assert actual == close_to(expected)`` prints the full report.

    Args:
        expected: The reference, in any form that `assert_close` takes.

    >>> import tensormatch as tm
    >>> {"loss": 0.1 + 0.2} == tm.close_to({"loss": 0.3})
    True
    """
    return Matcher("close_to", expected, parse(options))


@takes_options(without=INEXACT)
def equal_to(expected: Any, **options: Unpack[Keywords]) -> Matcher:
    """Return an object that equals whatever `assert_equal` accepts for ``expected``.

    Args:
        expected: The reference, in any form that `assert_close` takes.

    >>> import numpy as np, tensormatch as tm
    >>> np.arange(3) == tm.equal_to([0, 1, 2])
    True
    """
    return Matcher("equal_to", expected, parse_exact(options))
