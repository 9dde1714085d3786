"""How numbers, shapes and paths are spelled, in every kind of report."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensormatch.core.names import Names
from tensormatch.report.entry import Side


def printable(text: str) -> str:
    """``text`` with control characters escaped, so that a key cannot move a terminal's cursor."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def as_text(message: str | None, lines: Iterable[str]) -> str:
    """A report's lines, made `printable`, below the user's own ``message`` if there is one."""
    return "\n".join([*filter(None, [message]), *map(printable, lines)])


def number(value: Any, digits: int = 3) -> str:
    if isinstance(value, np.longdouble):
        return np.format_float_scientific(value, digits - 1, trim="-")
    return f"{value:.{digits}g}" if isinstance(value, float | complex) else repr(value)


def times(ratio: float) -> str:
    """A ratio with three digits, written out: ``1,230x``."""
    return f"{float(number(ratio)):,g}x"


def distinct(actual: Any, expected: Any) -> tuple[str, str]:
    """Two values with as many digits as it takes to tell them apart, and one more."""
    digits = next((n for n in range(3, 36) if number(actual, n) != number(expected, n)), 3)
    return number(actual, digits + 1), number(expected, digits + 1)


def labeled(values: Sequence[int], names: Names) -> str:
    """An index or a shape: ``[head=3, seq=197, 12]``."""
    names = names or (None,) * len(values)
    parts = (f"{name}={v}" if name else str(v) for name, v in zip(names, values, strict=True))
    return f"[{', '.join(parts)}]"


def described(side: Side, names: Names | None = None) -> str:
    """A side's type and shape: ``bfloat16[head=8, seq=200]``."""
    if not side.shape:
        return side.dtype
    return side.dtype + labeled(side.shape, side.names if names is None else names)
