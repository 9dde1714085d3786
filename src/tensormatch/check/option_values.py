"""One reader for each kind of option: takes its name and a user's value, or refuses that."""

import math
import re
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any

import numpy as np

from tensormatch.core.errors import Error
from tensormatch.core.paths import Glob


def amount(name: str, value: Any, most: float = math.inf) -> float:
    try:
        number = math.nan if isinstance(value, str | bytes | bool) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise Error(f"{name} must be a finite number, zero or more, not {value!r}")
    if number > most:
        raise Error(f"{name} is a share of the values, from 0 to {most:g}, not {value!r}")
    # Rounding a large integer up would let a wider gap pass.
    return math.nextafter(number, 0) if isinstance(value, int) and number > value else number


def count(name: str, value: Any) -> int:
    if not amount(name, value).is_integer():
        raise Error(f"{name} must be a whole number, not {value!r}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (True, False):
        raise Error(f"{name} must be True or False, not {value!r}")
    return bool(value)


def text(name: str, value: Any) -> str:
    if isinstance(value, FunctionType):  # As PyTorch takes; its address would help nobody.
        raise Error(f"{name} is text to put before the report, not a function")
    return str(value)


def names(name: str, value: Any) -> tuple[str | None, ...]:
    from tensormatch.core.names import parse_names

    if not isinstance(value, Iterable):
        raise Error(f"{name} must be a string such as 'N C H W', or a sequence, not {value!r}")
    listed = value.split() if isinstance(value, str) else list(value)
    return parse_names(listed, len(listed))


def glob(name: str, value: Any) -> Glob:
    patterns = (
        list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    )
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise Error(f"{name} takes glob patterns as strings, not {value!r}")
    return Glob(patterns)


def renames(name: str, value: Any) -> tuple[tuple[re.Pattern[str], str], ...]:
    try:
        pairs = value.items() if isinstance(value, Mapping) else value
        compiled = tuple((re.compile(pattern), replacement) for pattern, replacement in pairs)
        for pattern, replacement in compiled:
            pattern.sub(replacement, "")  # Finds a bad group reference now.
    except (re.error, IndexError, TypeError, ValueError) as error:
        raise Error(f"{name} maps regular expressions to replacements: {error}") from error
    return compiled
