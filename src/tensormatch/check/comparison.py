"""One comparison of two whole operands: a quick verdict, or a full report."""

from collections.abc import Iterator
from typing import Any

from tensormatch.check.case import Case
from tensormatch.check.options import Options
from tensormatch.check.pairing import pair_up
from tensormatch.check.quick import arrays_match
from tensormatch.check.walk import Leaf, Other, Unreadable, leaves
from tensormatch.core.errors import Error
from tensormatch.core.view import View


class Comparison:
    def __init__(self, actual: Any, expected: Any, options: Options) -> None:
        self.options = options
        self.pairing = pair_up(actual, expected, options)
        self.paths = self.pairing.paired()
        self.unpaired = {"missing": self.pairing.missing(), "unexpected": self.pairing.unexpected()}
        if not self.paths and not self.lacks_something():
            raise Error("no path is on both sides, so there is nothing to compare")
        self.collective = False
        """Whether other ranks take part, so that all must make the same scans."""
        for path in self.paths:
            for leaf in (self.pairing.actual[path], self.pairing.expected[path]):
                if isinstance(leaf, Unreadable):
                    raise located(leaf.error, path)
                self.collective |= isinstance(leaf, View) and leaf.sharded
        if options.names is not None:
            self._check_rank(len(options.names))
        self._companions: dict[int, dict[str, Leaf]] = {}

    def ignores(self, status: str, path: str) -> bool:
        return getattr(self.options.at(path), f"ignore_{status}")

    def lacks_something(self) -> bool:
        """Whether a path is on one side only, and that is not to be ignored."""
        return any(not self.ignores(s, p) for s, paths in self.unpaired.items() for p in paths)

    def passes(self, weak: list[tuple[str, str]] | None = None) -> bool:
        """The verdict, with an early exit. Adds (path, reason) to ``weak`` for each weak check."""
        if self.lacks_something():
            return False
        plain = self.options.plain
        for path in self.paths:
            sides = self.pairing.actual[path], self.pairing.expected[path]
            if plain and arrays_match(*sides, self.options):
                continue
            try:
                case = self.case(path)
                if isinstance(case, bool):
                    if not case:
                        return False
                elif (peak := case.passes()) is None:
                    return False
                elif weak is not None and (reason := case.weakness(peak)):
                    weak.append((path, reason))
            except Error as error:
                raise located(error, path) from error.__cause__
        return True

    def case(self, path: str) -> Case | bool:
        """The case of two tensors, or the verdict on any other two leaves."""
        actual, expected = self.pairing.actual[path], self.pairing.expected[path]
        if not (isinstance(actual, View) and isinstance(expected, View)):
            return _equal(actual, expected)
        options = self.options.at(path)
        mask = baseline = None
        if options.mask is not None:
            masks = self._leaves_of(options.mask)
            mask = _tensor(masks.get(path, masks.get("")), "mask")
        if options.baseline is not None:
            baselines = self._leaves_of(options.baseline)
            lone = options.baseline is not self.options.baseline or len(self.paths) == 1
            baseline = _tensor(baselines.get(path, baselines.get("") if lone else None), "baseline")
            if baseline is None:
                raise Error("the baseline has no tensor at this path")
        return Case(actual, expected, options, mask, baseline)

    def _leaves_of(self, companion: Any) -> dict[str, Leaf]:
        if id(companion) not in self._companions:
            found = self._companions[id(companion)] = leaves(companion)
            if "" not in found and found.keys().isdisjoint(self.paths):
                raise Error(f"the mask or baseline has other paths, such as {next(iter(found))!r}")
        return self._companions[id(companion)]

    def _check_rank(self, count: int) -> None:
        sides = *self.pairing.actual.values(), *self.pairing.expected.values()
        ranks = {len(leaf.shape) for leaf in sides if isinstance(leaf, View)}
        if ranks and count not in ranks:
            found = " or ".join(map(str, sorted(ranks)))
            raise Error(f"names has {count} names, but the tensors have {found} dimensions")


def located(error: Error, path: str) -> Error:
    return Error(f"{path}: {error}") if path else error


def _tensor(leaf: Leaf | None, role: str) -> View | None:
    if isinstance(leaf, Unreadable):
        raise leaf.error
    if isinstance(leaf, Other):
        raise Error(f"the {role} must be a tensor, not a {type(leaf.value).__name__}")
    return leaf


def _equal(actual: Leaf, expected: Leaf) -> bool:
    mine, theirs = _as_object(actual), _as_object(expected)
    if isinstance(mine, View) or isinstance(theirs, View):
        return False
    if isinstance(mine, Iterator) or isinstance(theirs, Iterator):
        raise Error("an iterator cannot be compared without using it up; pass a list")
    try:
        return bool(mine == theirs)
    except (ArithmeticError, RuntimeError, TypeError, ValueError) as error:
        kinds = f"{type(mine).__name__} and {type(theirs).__name__}"
        raise Error(f"{kinds} are not tensors or containers, and == failed: {error}") from error


def _as_object(leaf: Leaf) -> Any:
    """A scalar can equal an object, such as a `Fraction` or a string. A larger tensor cannot."""
    if isinstance(leaf, View):
        return leaf if leaf.shape else leaf.item(())
    return leaf[0]
