"""`Case`, which says all that goes into one run of a kernel, and the cases of every check."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tensormatch.core.dtypes import DType
from tensormatch.kernels.constants import Constant
from tensormatch.kernels.memory.guarded import STRIDINGS, Filler, Striding
from tensormatch.kernels.specification import Built, Sizes, Specification
from tensormatch.report.kernels import case_in_words

MOST_CASES = 60
UPSTREAM = "the upstream gradient"
"""Stands in place of an input's path for the gradients that are fed to the outputs."""
ALLOCATIONS = "its allocations"
"""Stands in place of an input's path for the memory that the kernel allocates."""


class Values(NamedTuple):
    """A change to the standard normal values of the inputs that are given by their axes."""

    text: str
    scale: float = 1.0
    shift: float = 0.0
    only: str | None = None
    """The one input that changes, if not all do."""


class Strides(NamedTuple):
    """How one input is stored, if not in row-major order."""

    path: str
    striding: Striding


class Probe(NamedTuple):
    """One slice of an input, whose values are replaced to see which outputs follow."""

    path: str
    axis: int
    position: int


@dataclass(frozen=True)
class Case:
    """One run of the kernel. The fields after `redraw` serve only to investigate a failure."""

    dtype: DType
    sizes: Sizes
    values: Values | None = None
    strides: Strides | None = None
    constants: tuple[Constant, ...] = ()
    """The modules' constant weights that get random values."""
    filler: Filler = "nan"
    """What lies around the inputs."""
    attempt: int = 0
    """Tells reruns of the same inputs apart."""
    redraw: int = 0
    """If not 0, the seed of other random values altogether."""
    cleared: frozenset[str] = frozenset()
    """The inputs that have zeros around them instead, and `ALLOCATIONS` if those start as zeros."""
    probe: Probe | None = None
    jitter: int = 0
    """If not 0, the seed of a change of about 1% to every drawn value."""
    signs: int = 0
    """If not 0, the seed of other signs for the upstream gradients."""

    @property
    def content(self) -> tuple[Any, ...]:
        """What decides the values of the inputs, and so the right result."""
        experiment = self.probe, self.jitter, self.redraw, self.signs
        return self.dtype, self.sizes, self.values, self.constants, experiment

    @property
    def is_plain(self) -> bool:
        return self.values is None and self.strides is None and not self.constants

    @property
    def has_large_values(self) -> bool:
        return self.values is not None and (self.values.scale > 1 or self.values.shift != 0)

    @property
    def variation(self) -> tuple[str | None, dict[str, str]]:
        """The values and the strides, as a report has them."""
        strides = {} if self.strides is None else {self.strides.path: str(self.strides.striding)}
        if self.constants:
            return "with random weights", strides
        if self.values is None:
            return "drawn again" if self.redraw else None, strides
        return self.values.text, strides

    def __str__(self) -> str:
        return case_in_words(self.sizes, self.dtype.name, *self.variation)

    def resized_axes(self, typical: Sizes) -> list[str]:
        return [name for name, size in self.sizes.items() if size != typical[name]]

    def repeats(self, other: "Case") -> bool:
        """Whether the two differ at most in what lies around the inputs."""
        return replace(self, filler=other.filler) == other

    def resized(self, name: str, size: int) -> "Case":
        return replace(self, sizes={**self.sizes, name: size})


_TINY = Values("times 2^-10", 2**-10)
_LARGE = Values("times 32", 32)
_SHIFTED = Values("minus 8", shift=-8)
# Every exponential of these underflows or overflows float32, and their squares fit float16.
_FAR_BELOW = Values("times 16 minus 160", 16, -160)
_FAR_ABOVE = Values("times 16 plus 160", 16, 160)


def value_changes(dtype: DType) -> list[Values]:
    """Tiny, large and shifted values that ``dtype`` holds well, the most revealing first."""
    if dtype.bits == 8:
        return [Values("times 1/4", 0.25), Values("times 2", 2)]
    if dtype.name == "float16":  # Times 32 often overflows rightly, and then shows little.
        tiny, large = Values("times 2^-6", 2**-6), Values("times 4", 4)
        return [tiny, large, _SHIFTED, _FAR_ABOVE, _FAR_BELOW, _LARGE, Values("times 2^-8", 2**-8)]
    # A mean this far beyond the spread cancels a variance that is taken in one pass.
    above = _FAR_ABOVE if dtype.bits == 16 else Values("plus 256", shift=256)
    return [_TINY, _LARGE, _SHIFTED, above, _FAR_BELOW]


def next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def alignment_of(size: int) -> int:
    """The largest power of two that divides a size."""
    return size & -size


def planned(
    specification: Specification, ranks: Mapping[str, int], constants: tuple[Constant, ...]
) -> tuple[list[Case], int]:
    """The cases to try, in running order, and how many more did not fit into `MOST_CASES`.

    Most differ from a dtype's typical case in one thing. ``ranks`` has the number of axes of each
    input whose strides may vary. Cases with the same values are adjacent, to share a reference.
    """
    ranked: list[tuple[int, Case]] = []
    for index, dtype in enumerate(specification.dtypes):
        typical = Case(dtype, specification.typical)
        later = 2 if index else 0  # Few faults of indexing depend on the dtype.
        ranked.append((0, typical))
        for rank, case in _same_values(typical, ranks):
            ranked.append((rank + later, case))
        if any(isinstance(each, Built) for each in specification.inputs.values()):
            # No other case gives such an input new values, which a stale cache would miss.
            ranked.append((1 + later, replace(typical, redraw=1)))
        for at, values in enumerate(value_changes(dtype) if specification.drawn else ()):
            ranked.append((1 + at // 3 + later // 2, replace(typical, values=values)))
        if constants:
            ranked.append((0, replace(typical, constants=constants)))
        for rank, case in _other_sizes(typical, specification):
            ranked.append((rank + later, case))
        for rank, case in _ragged(typical, specification, ranks):
            ranked.append((rank if case.is_plain else rank + later, case))
    kept = sorted(range(len(ranked)), key=lambda at: ranked[at][0])[:MOST_CASES]
    return [ranked[at][1] for at in sorted(kept)], len(ranked) - len(kept)


def _same_values(typical: Case, ranks: Mapping[str, int]) -> Iterator[tuple[int, Case]]:
    """Reruns and other strides, each with its rank. A lower rank is kept longer."""
    yield 1, replace(typical, attempt=1, filler="inf")
    yield 4, replace(typical, attempt=2)
    yield 5, replace(typical, attempt=3)
    for path, axes in ranks.items():
        possible = [striding for striding, least in STRIDINGS.items() if axes >= least]
        for rank, striding in enumerate(possible, start=2 if path == UPSTREAM else 1):
            yield rank, replace(typical, strides=Strides(path, striding))


def _other_sizes(typical: Case, specification: Specification) -> Iterator[tuple[int, Case]]:
    """Sizes around the boundaries of tiles, each with its rank. Small ones come first."""
    for name, size in specification.typical.items():
        power = next_power_of_two(size)
        if name in specification.listed:
            ranks = {n: 1 + at // 8 for at, n in enumerate(specification.listed[name])}
        else:
            # One beside a boundary shows the most. Of equal sizes, the later rank holds.
            ranks = {3: 3, power: 2, 2 * power + 1: 2, 1: 2, power + 1: 1, size - 1: 1}
            ranks.pop(0, None)
        for other in sorted(ranks.keys() - {size}):
            # A maximum can skip NaN, but not infinity. A sum shows either.
            filler: Filler = "inf" if other in (3, power + 1) else "nan"
            yield ranks[other], replace(typical.resized(name, other), filler=filler)


def _ragged(
    typical: Case, specification: Specification, ranks: Mapping[str, int]
) -> Iterator[tuple[int, Case]]:
    """Cases that end in a partial tile along every axis, as typical sizes seldom do.

    Padding with zeros harms a maximum only if all values are negative, and a kernel's slow path
    for strided inputs has a last tile of its own.
    """
    sizes, choices = dict(typical.sizes), sum(len(x) > 1 for x in specification.listed.values())
    growth = 2 ** (1 / max(choices, 1))  # The listed sizes together may double a tensor.
    for name, size in typical.sizes.items():
        allowed = specification.listed.get(name, [size, size - 1])
        near = (other for other in allowed if 1 < other <= growth * size)
        sizes[name] = min(near, key=alignment_of) if alignment_of(size) >= 4 else size
    ragged = replace(typical, sizes=sizes)
    if not (axes := ragged.resized_axes(typical.sizes)):
        return
    if len(axes) > 1:  # Otherwise it is among the other sizes.
        yield 1, ragged
    for path in (path for path, rank in ranks.items() if rank >= STRIDINGS["strided"]):
        yield 5, replace(ragged, strides=Strides(path, "strided"))
    if specification.drawn and typical.dtype.bits > 8:
        yield 2, replace(ragged, values=_FAR_BELOW)
