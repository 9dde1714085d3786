"""`Growth`: keeps every tensor of a varied case within about four times its typical size."""

import math

from tensormatch.kernels.specification import Sizes, Specification

_MOST = 4.25


class Growth:
    """Knows how drawn inputs grow, and learns from the cases run how other tensors do."""

    def __init__(self, specification: Specification) -> None:
        self._specification = specification
        self._counts: dict[tuple[int, ...], dict[str, int]] = {}
        """At each of the sizes that were run, the number of values in each tensor."""

    def note(self, sizes: Sizes, counts: dict[str, int]) -> None:
        self._counts.setdefault(tuple(sizes.values()), counts)

    def allows(self, sizes: Sizes) -> bool:
        """Whether a case may have these sizes. One that the user lists may be empty, or large."""
        typical, listed = self._specification.typical, self._specification.listed
        free = [name for name in sizes if sizes[name] != typical[name] and name not in listed]
        growths = [self._predicted(name, sizes[name]) for name in free]
        for drawn in self._specification.drawn.values():
            shape = drawn.shape(sizes)
            if min(shape, default=1) < (1 if free else 0):
                return False
            growths.append(math.prod(shape) / math.prod(drawn.shape(typical)))
        return all(sizes[name] < typical[name] for name in free) or max(growths) <= _MOST

    def _predicted(self, name: str, size: int) -> float:
        """How much the fastest-growing tensor grows, if it goes with a power of this size."""
        typical = self._specification.typical
        usual, powers = self._counts.get(tuple(typical.values()), {}), [1]
        # Rounding up to whole blocks would make a near size look steep, so take the smallest.
        known = (n for n in (1, 3, typical[name] - 1) if 0 < n < typical[name])
        for other in known:
            if counts := self._counts.get(tuple({**typical, name: other}.values())):
                shares = (counts.get(path, count) / count for path, count in usual.items() if count)
                powers += [round(math.log(x, other / typical[name])) for x in shares if x]
                break
        return float((size / typical[name]) ** max(powers))
