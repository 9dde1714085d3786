"""`Layout`: a storage format, and how its letters find a tensor's axes."""

import re
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import TypeAlias, Union

from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DType
from tensormatch.core.errors import Error
from tensormatch.core.layouts.notation import (
    ALIASES,
    C0,
    MAX_BLOCK,
    Notation,
    Term,
    parse,
    spells_positions,
)
from tensormatch.core.layouts.tiling import Tiling
from tensormatch.core.names import Names

LayoutLike: TypeAlias = Union["Layout", str, Sequence[int]]

_USUAL_ORDERS = ("NCDHW", "NCL", "GOIDHW", "BMK", "BMN")
_WORDS = {"BATCH": "N", "CHANNEL": "C", "CHANNELS": "C", "DEPTH": "D", "HEIGHT": "H", "WIDTH": "W"}
_DIM_ORDER = re.compile(r"[(\[]?\s*[0-9]{1,2}((\s*,\s*|\s+)[0-9]{1,2})*[\s,]*[)\]]?")


class Layout:
    """How a tensor's values are ordered, blocked and padded in storage.

    Args:
        spec: Another `Layout`, or one of:

            - Axes from outermost to innermost, with inner blocks: ``"NCHW16c"``,
              ``"OIHW4i16o4i"``. Axes that it leaves out come first, unchanged.
            - A name from Ascend, TensorRT or oneDNN: ``"FRACTAL_NZ"``, ``"kCHW32"``, ``"nChw8c"``.
            - A dim order: ``(0, 2, 3, 1)``.

            Letters refer to a tensor's names, or else to the usual order: NCDHW, OIHW, MK.
        c0: Ascend's block size C0. The default is 16, or 32 bytes' worth of a type narrower than
            16 bits. ``"NC1HWC0:8"`` says the same as ``c0=8``.

    Two layouts are equal if they store values alike, however they are spelled:

    >>> import tensormatch as tm
    >>> tm.Layout("nChw8c") == tm.Layout("NCHW8c")
    True
    >>> tm.Layout("NC1HWC0", c0=8)
    Layout('NC1HWC0:8')
    """

    __module__ = "tensormatch"
    _notation: Notation

    def __init__(self, spec: LayoutLike, *, c0: int | None = None) -> None:
        self._notation = spec._notation if isinstance(spec, Layout) else _notation_of(spec)
        if c0 is not None:
            self._notation = _with_c0(self._notation, c0)

    def __str__(self) -> str:
        return self._notation.name

    def __repr__(self) -> str:
        return f"Layout({str(self)!r})"

    def __hash__(self) -> int:
        return hash(self._notation.terms)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout | str | tuple | list):
            return NotImplemented
        try:
            return self._notation.terms == Layout(other)._notation.terms
        except Error:
            return False

    def tiling(self, shape: Shape, dtype: DType, names: Names | None = None) -> Tiling:
        """This layout applied to one tensor. Raises `Error` if it does not suit the axes."""
        notation = self._notation
        axes = _bind(notation, names or (None,) * len(shape))
        c0 = max(16, 256 >> (dtype.bits - 1).bit_length())
        leading = [(axis, 0) for axis in range(len(shape) - len(axes))]
        terms = [(axes[letter], c0 if block == C0 else block) for letter, block in notation.terms]
        merged = range(notation.merged.start + len(leading), notation.merged.stop + len(leading))
        return Tiling(shape, leading + terms, merged)


def known_layouts(shape: Shape, dtype: DType, names: Names | None = None) -> Iterator[Layout]:
    """The vendors' layouts that suit such a tensor, starting with the plain ``ND``.

    Of several that would store it alike, only the best known is given.
    """
    candidates = [Layout(name) for name in ALIASES]
    if dtype.bits == 32:  # Some Ascend operators block these types by 32 bytes too.
        candidates += [Layout(name, c0=8) for name, spelling in ALIASES.items() if "#" in spelling]
    seen = set()
    for layout in candidates:
        try:
            signature = layout.tiling(shape, dtype, names).signature
        except Error:
            continue
        if signature not in seen:
            seen.add(signature)
            yield layout


def _notation_of(spec: str | Sequence[int]) -> Notation:
    if not isinstance(spec, str):
        return _dim_order(spec)
    text = spec.strip()
    if _DIM_ORDER.fullmatch(text):
        return _dim_order([int(axis) for axis in re.findall("[0-9]+", text)])
    if match := re.fullmatch(r"(\w+):([0-9]{1,9})", text):
        return _with_c0(parse(match[1]), int(match[2]))
    return parse(text)


def _dim_order(spec: Sequence[int]) -> Notation:
    if not isinstance(spec, Sequence) or not all(isinstance(axis, Integral) for axis in spec):
        raise Error(f"a layout is a string such as 'NCHW16c', or a dim order, not {spec!r}")
    order = tuple(map(int, spec))
    if sorted(order) != list(range(len(order))):
        raise Error(f"bad layout: the dim order {order} must hold 0 to {len(order) - 1}, once each")
    terms = tuple(Term(chr(ord("A") + axis), 0) for axis in order)
    return Notation(str(order), terms, leading=False, by_position=True)


def _with_c0(notation: Notation, c0: int) -> Notation:
    name = notation.name.partition(":")[0]
    if "#" not in ALIASES.get(name, ""):
        raise Error(f"the layout {name} has no C0 to set")
    if not isinstance(c0, Integral) or not 0 < c0 <= MAX_BLOCK // 16:
        raise Error(f"C0 must be a whole number from 1 to {MAX_BLOCK // 16:,}, not {c0!r}")
    terms = [Term(t.letter, int(c0)) if t.block == C0 else t for t in parse(name).terms]
    return notation._replace(name=f"{name}:{c0}", terms=tuple(terms))


def _bind(notation: Notation, names: Names) -> dict[str, int]:
    """The axis that each letter stands for. Together they are always the last axes."""
    letters = sorted({term.letter for term in notation.terms})
    first = len(names) - len(letters)
    if first < 0 or (first > 0 and not notation.leading):
        needed = f"at least {len(letters)}" if notation.leading else len(letters)
        raise Error(f"the layout {notation.name} needs {needed} axes, not {len(names)}")
    labels = [name and _WORDS.get(name.upper(), name.upper()) for name in names]
    found = {letter: labels.index(letter) for letter in letters if labels.count(letter) == 1}
    complete = len(found) == len(letters)
    if notation.by_position or (spells_positions(notation.terms) and not complete):
        return {letter: axis for axis, letter in enumerate(letters, first)}
    if min(found.values(), default=first) < first:
        raise Error(
            f"the layout {notation.name} leaves out an axis of {names}; "
            "only leading axes can be left out"
        )
    if complete:
        return found

    missing = [letter for letter in letters if letter not in found]
    if order := _usual_order(letters):
        usual = {letter: axis for axis, letter in enumerate(order, first)}
        if found.items() <= usual.items():
            return usual
        if len(missing) == 1:
            (rest,) = set(usual.values()) - set(found.values())
            return {**found, missing[0]: rest}
    raise Error(
        f"cannot tell which axis the layout {notation.name} means by {' or '.join(missing)}: "
        f"the tensor's names are {names}. Name its axes with the layout's letters."
    )


def _usual_order(letters: list[str]) -> list[str] | None:
    for order in _USUAL_ORDERS:
        if set(letters) <= set(order):
            return sorted(letters, key=order.index)
    return letters if len(letters) == 1 else None
