"""The notation for storage layouts, and the vendors' names for some of them."""

import math
import re
import string
from typing import NamedTuple

from tensormatch.core.errors import Error

C0 = -1
"""Stands for a block size that follows the dtype."""

MAX_BLOCK = 1 << 20
"""The most values in one inner block, which is the least that can be unpacked at a time."""

# Best-known names first. "..." allows leading axes, "#" is C0, and brackets merge axes in the
# storage shape, as the vendor reports it.
ALIASES = {
    "ND": "...",
    "NHWC": "NHWC",
    "HWCN": "HWCN",
    "NDHWC": "NDHWC",
    "DHWCN": "DHWCN",
    "NC1HWC0": "NCHW#c",
    "NDC1HWC0": "NDCHW#c",
    "FRACTAL_Z": "(CHW)N16n#c",
    "FRACTAL_Z_3D": "(DCHW)N16n#c",
    "FRACTAL_NZ": "...BA16a#b",
    "nChw8c": "NCHW8c",
    "nChw16c": "NCHW16c",
    "nCdhw8c": "NCDHW8c",
    "nCdhw16c": "NCDHW16c",
    "kLINEAR": "...",
    "kCDHW32": "...CDHW32c",
    "kDHWC": "...DHWC",
    "kDHWC8": "...DHW(C8c)",
    "kCHW2": "...CHW2c",
    "kCHW4": "...CHW4c",
    "kCHW16": "...CHW16c",
    "kCHW32": "...CHW32c",
    "kHWC": "...HWC",
    "kHWC8": "...HW(C8c)",
    "kHWC16": "...HW(C16c)",
    "OIhw8i8o": "OIHW8i8o",
    "OIhw16i16o": "OIHW16i16o",
    "OIhw4i16o4i": "OIHW4i16o4i",
}
_ALIASES_BY_CAPITALS = {name.upper(): name for name in ALIASES}
_TERM = re.compile(r"([0-9]{1,9}|#|)([A-Za-z])")


class Term(NamedTuple):
    """One axis of the storage."""

    letter: str
    """The logical axis that it indexes, as a capital."""
    block: int
    """The size of an inner block, or `C0`; 0 for what is left of the axis outside its blocks."""


class Notation(NamedTuple):
    name: str
    terms: tuple[Term, ...]
    leading: bool
    """Whether further axes may come first."""
    by_position: bool
    """Whether A, B, C... are positions, whatever the axes are called."""
    merged: range = range(0)
    """The terms that count as one axis of the storage shape."""


def parse(text: str) -> Notation:
    """Read a vendor's name, a spelling such as ``NCHW16c``, or a tag in oneDNN's style."""
    for name in (text, text.upper()):
        if name in ALIASES:
            return _parse_alias(name)
    start = 3 if text.startswith("...") else int(text.startswith("…"))
    matches: list[re.Match[str]] = []
    while start < len(text) or not matches:
        match = _TERM.match(text, start)
        if match is None and text[start:].isdigit():
            raise _fault(text, start, "a block needs its axis's small letter after it, as in 16c")
        if match is None or match[1] == "#":
            raise _fault(text, start, "expected an axis such as C, or a block such as 16c")
        matches.append(match)
        start = match.end()
    _check(text, matches)
    terms = tuple(Term(match[2].upper(), int(match[1] or 0)) for match in matches)
    is_tag = any(match[0].islower() and not match[1] for match in matches)
    return Notation(text, terms, True, is_tag and spells_positions(terms))


def spells_positions(terms: tuple[Term, ...]) -> bool:
    """Whether the letters are the first of the alphabet."""
    letters = {term.letter for term in terms}
    return letters == set(string.ascii_uppercase[: len(letters)])


def _parse_alias(name: str) -> Notation:
    spelling = ALIASES[name]
    terms = tuple(
        Term(letter.upper(), C0 if size == "#" else int(size or 0))
        for size, letter in _TERM.findall(spelling)
    )
    merged = range(0)
    if "(" in spelling:
        merged = range(*(len(_TERM.findall(spelling.partition(end)[0])) for end in "()"))
    return Notation(name, terms, spelling.startswith("..."), spells_positions(terms), merged)


def _check(text: str, matches: list[re.Match[str]]) -> None:
    axes = [match for match in matches if not match[1]]
    letters = [match[2].upper() for match in axes]
    blocks = [match for match in matches if match[1]]
    for count, match in enumerate(blocks, 1):
        size, letter = match.groups()
        if letter.isupper():
            raise _fault(text, match.start(2), f"a block's letter is small: {size}{letter.lower()}")
        if letter.upper() not in letters:
            raise _fault(text, match.start(2), f"there is no axis {letter.upper()} to block")
        if not 0 < math.prod(int(block[1]) for block in blocks[:count]) <= MAX_BLOCK:
            raise _fault(text, match.start(), f"blocks hold 1 to {MAX_BLOCK:,} values in all")
    # oneDNN's tags have small letters for axes too, and capitals for just the blocked ones.
    is_tag = {m[2].lower() for m in axes if m[2].isupper()} == {block[2] for block in blocks}
    for place, match in enumerate(axes):
        letter = match[2]
        if letter.islower() and not is_tag:
            problem = f"write {letter.upper()} for an axis, or a size for a block, as in 16{letter}"
            raise _fault(text, match.start(), problem)
        if letter.upper() in letters[:place]:
            raise _fault(text, match.start(), f"the axis {letter.upper()} comes twice")


def _fault(text: str, position: int, problem: str) -> Error:
    from difflib import get_close_matches  # Only an error pays for this import.

    if "_" in text and text.replace("_", "").isalnum():  # Only vendors' names have one.
        position, problem = 0, "no vendor's layout has this name"
    lines = [f"bad layout: {problem}", f"    {text!r}", f"   {' ' * len(repr(text[:position]))}^"]
    if near := get_close_matches(text.upper(), _ALIASES_BY_CAPITALS, 3, cutoff=0.8):
        lines.append(f"Similar names: {', '.join(_ALIASES_BY_CAPITALS[name] for name in near)}")
    return Error("\n".join(lines))
