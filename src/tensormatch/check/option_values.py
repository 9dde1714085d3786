"""Readers for the values of options.

Each takes an option's name and the user's value, and returns the value in the form that `Options`
keeps, or raises an `Error` that names the option.
"""

import math
import re
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import TYPE_CHECKING, Any

from tensormatch.core.errors import Error
from tensormatch.core.imported import is_instance
from tensormatch.core.names import Names, parse_names
from tensormatch.core.paths import Glob
from tensormatch.pairing.selection import Renames

if TYPE_CHECKING:
    from tensormatch.pairing.maps.rules import Map


def amount(name: str, value: Any) -> float:
    """A finite number, zero or more."""
    try:
        number = math.nan if isinstance(value, str | bytes | bool) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise Error(f"{name} must be a finite number, zero or more, not {value!r}")
    # Rounding a large integer up would let a wider gap pass.
    return math.nextafter(number, 0) if isinstance(value, int) and number > value else number


def share(name: str, value: Any) -> float:
    """A number from 0 to 1."""
    if (number := amount(name, value)) > 1:
        raise Error(f"{name} is a share of the values, from 0 to 1, not {value!r}")
    return number


def count(name: str, value: Any) -> int:
    """A whole number, zero or more."""
    if not amount(name, value).is_integer():
        raise Error(f"{name} must be a whole number, not {value!r}")
    return int(value)


def switch(name: str, value: Any) -> bool:
    """True or false."""
    if not (isinstance(value, int) or is_instance(value, "numpy", "bool_")) or value not in (0, 1):
        raise Error(f"{name} must be True or False, not {value!r}")
    return bool(value)


def text(name: str, value: Any) -> str:
    """Anything that prints as text. PyTorch also takes a function, which would print as noise."""
    if isinstance(value, FunctionType):
        raise Error(f"{name} is text to put before the report, not a function")
    return str(value)


def anything(name: str, value: Any) -> Any:
    """A value that is checked where it is used, such as a tensor."""
    return value


def names(name: str, value: Any) -> Names:
    """The names of axes, as one string or a sequence."""
    if not isinstance(value, Iterable):
        raise Error(f"{name} must be a string such as 'N C H W', or a sequence, not {value!r}")
    listed = value.split() if isinstance(value, str) else list(value)
    return parse_names(listed, len(listed))


def glob(name: str, value: Any) -> Glob:
    """One glob pattern for paths, or several."""
    patterns = (
        list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    )
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise Error(f"{name} takes glob patterns as strings, not {value!r}")
    return Glob(patterns)


def checkpoint_map(name: str, value: Any) -> "Map":
    """A map of a checkpoint's layout: its file, its fields, or an inferred one."""
    from tensormatch.pairing.maps.inferred import as_map  # It imports NumPy and einops.

    return as_map(value)


def renames(name: str, value: Any) -> Renames:
    """Regular expressions with their replacements, as a mapping or as pairs."""
    try:
        pairs = value.items() if isinstance(value, Mapping) else value
        compiled = tuple((re.compile(pattern), replacement) for pattern, replacement in pairs)
        for pattern, replacement in compiled:
            pattern.sub(replacement, "")  # Finds a bad group reference now.
    except (re.error, IndexError, TypeError, ValueError) as error:
        raise Error(f"{name} maps regular expressions to replacements: {error}") from error
    return compiled
