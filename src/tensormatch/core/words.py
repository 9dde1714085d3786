"""Counts, shares, lists and advice, as messages and reports spell them."""

import math
from collections.abc import Iterable, Sequence
from itertools import islice


def counted(count: int, noun: str) -> str:
    """A count with its noun, in the plural unless it is 1: ``"1,024 values"``."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(words: Iterable[str], conjunction: str = "and") -> str:
    """``a``, ``a and b``, or ``a, b and c``."""
    *first, last = words
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def first_few(names: Sequence[str], most: int = 1) -> str:
    """Up to ``most`` names, and a count of the others: ``a, b and 7 more``."""
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def abridged(items: Iterable[object], most: int) -> str:
    """Up to ``most`` items, and an ellipsis if there are others: ``a, b, ...``."""
    shown = [str(item) for item in islice(items, most + 1)]
    return ", ".join(shown if len(shown) <= most else [*shown[:most], "..."])


def both_spellings(flags: str, options: str) -> str:
    """Advice as the command takes it, and as Python does. The terminal highlights this form."""
    return f"{flags}  (in Python, {options})"


IGNORE_DTYPE = both_spellings("--ignore-dtype", "check_dtype=False")


def share(part: int, total: int) -> str:
    """A percentage that is 0% or 100% only when that is exact."""
    if part in (0, total):
        return "100%" if part else "0%"
    nearest_end = 100 * min(part, total - part) / total
    decimals = max(1, -math.floor(math.log10(nearest_end)))
    return f"{100 * part / total:.{decimals}f}%"
