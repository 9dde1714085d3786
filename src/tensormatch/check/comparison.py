"""One comparison of two whole operands: a quick verdict, or a full report."""

import copy
from collections.abc import Collection, Iterator
from types import NoneType
from typing import Any

from tensormatch.backends.containers import Leaf, Leaves, Other, Unreadable, leaves
from tensormatch.check import quick
from tensormatch.check.copies import copies
from tensormatch.check.evaluation import TensorComparison
from tensormatch.check.options import Options
from tensormatch.check.weakness import Weak
from tensormatch.core.errors import Error
from tensormatch.core.view import View
from tensormatch.pairing.pairs import pair_up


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
        self._companions: dict[int, Leaves] = {}

    def ignores(self, status: str, path: str) -> bool:
        return getattr(self.options.at(path), f"ignore_{status}")

    def lacks_something(self) -> bool:
        """Whether a path is on one side only, and that is not to be ignored."""
        return any(not self.ignores(s, p) for s, paths in self.unpaired.items() for p in paths)

    def passes(self, weak: Weak | None = None) -> bool:
        """The verdict, with an early exit. Adds each weak check to ``weak``."""
        if self.lacks_something():
            return False
        options, (mine, theirs, *_) = self.options, self.pairing
        alike = options.mask is options.baseline is options.overrides is None
        for path in self.paths:
            try:
                found = quick.verdict(mine[path], theirs[path], None, options) if alike else None
                if found is None:
                    case = self.case(path)
                    found = case if isinstance(case, bool) else case.passes_noting(weak, path)
            except Error as error:
                raise located(error, path) from error.__cause__
            if not found:
                return False
        return True

    def cases(self) -> Iterator[tuple[str, TensorComparison | bool]]:
        for path in self.paths:
            try:
                case = self.case(path)
            except Error as error:
                raise located(error, path) from error.__cause__
            yield path, case

    def copied(self) -> "Comparison | None":
        """The same over `copies` of its tensors, if those can be made and all else is fixed."""
        sides = _copied([self.pairing.actual, self.pairing.expected], self.options)
        # Building each case now leaves a later report no error to raise.
        if sides is None or any(case is False for _, case in self.cases()):
            return None
        if (companions := _copied(self._companions.values(), self.options)) is None:
            return None
        twin = copy.copy(self)
        twin.pairing = self.pairing._replace(actual=sides[0], expected=sides[1])
        twin._companions = dict(zip(self._companions, companions, strict=True))
        return twin

    def case(self, path: str) -> TensorComparison | bool:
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
        return TensorComparison(actual, expected, options, mask, baseline)

    def _leaves_of(self, companion: Any) -> Leaves:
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


def _copied(sides: Collection[Leaves], options: Options) -> list[Leaves] | None:
    def fixed(leaf: Leaf) -> bool:
        return isinstance(leaf, Other) and type(leaf.value) in (str, bytes, NoneType)

    made = copies([leaf for side in sides for leaf in side.values() if not fixed(leaf)], options)
    if made is None:
        return None
    fresh = iter(made)
    return [{p: leaf if fixed(leaf) else next(fresh) for p, leaf in side.items()} for side in sides]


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
