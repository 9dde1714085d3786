"""Suggests why a path is on one side only, and which option would pair or accept it.

Nothing here changes a verdict: if two weights were swapped, each would still have its equal.
So no rename is suggested that would pair two tensors which look swapped.
"""

import glob
import re
import shlex
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from tensormatch.backends.containers import Leaves
from tensormatch.core.paths import Glob
from tensormatch.core.view import View
from tensormatch.core.words import both_spellings, counted
from tensormatch.engine.fingerprints import FingerprintIndex, IsCast
from tensormatch.pairing.names import interleaved, shared_start
from tensormatch.pairing.pairs import Pairing
from tensormatch.pairing.selection import Selection
from tensormatch.pairing.swaps import Renaming, review
from tensormatch.report.entry import Entry

Flag = tuple[str, str]
"""An option as the command takes it, and as Python does."""

_SEPARATOR = re.compile(r"([./])")
_NUMBER = re.compile(r"\d+")
_RULES = 8
"""The most renames of each kind that are tried. Each try goes through every path."""
_SAMPLED = 8
"""The most tensors whose values are read to choose between prefixes."""
_LINES = 8
"""The most lines of advice under a report. Further advice goes into the entries' notes."""


class Rename(NamedTuple):
    """A regular expression and its replacement, as ``rename_keys`` takes them."""

    pattern: str
    replacement: str

    @classmethod
    def literal(cls, old: str, new: str, before: str = "^", after: str = "") -> "Rename":
        return cls(before + re.escape(old) + after, _replacement(new))

    @classmethod
    def around_numbers(
        cls, olds: Sequence[str], news: Sequence[str], before: str = "^", after: str = "$"
    ) -> "Rename":
        """The rename of the parts between a path's numbers, which stay whatever they are."""
        count = len(olds) - 1
        old = interleaved([re.escape(part) for part in olds], [r"(\d+)"] * count)
        groups = [rf"\g<{group + 1}>" for group in range(count)]
        return cls(before + old + after, interleaved([_replacement(part) for part in news], groups))

    @classmethod
    def of_layers(cls, renaming: Renaming) -> "Rename":
        """The rename of one weight in every layer, which keeps the numbers."""
        return cls.around_numbers(renaming.actual.parts, renaming.expected.parts)

    def as_flag(self) -> Flag:
        return _flag("rename_keys", "=".join(self), dict([self]))


def suggest(
    pairing: Pairing, entries: list[Entry], is_cast: IsCast, check_dtype: bool
) -> list[str]:
    """Add notes to the ``entries`` of unpaired paths, and return advice to follow in order.

    ``check_dtype`` is the comparison's option: if it is set, the advice may have to lift it.
    """
    search = _Search(pairing, entries, is_cast, check_dtype)
    search.pair_by_prefix()
    search.pair_by_wrapper()
    search.pair_by_content()
    search.pair_lone_tensor()
    search.find_tied_weights()
    if search.untold:
        search.advice.append(f"{search.untold:,} more such flags stand with their tensors")
    return search.advice


class _Search:
    """The search for suggestions. It holds the paths as they would be after all advice so far."""

    def __init__(
        self, pairing: Pairing, entries: list[Entry], is_cast: IsCast, check_dtype: bool
    ) -> None:
        self.pairing, self.is_cast, self.check_dtype = pairing, is_cast, check_dtype
        self.missing = {e.path: e for e in entries if e.status == "missing"}
        self.unexpected = {e.path: e for e in entries if e.status == "unexpected"}
        self.paired = set(pairing.paired())
        self.renames: list[tuple[re.Pattern[str], str]] = []
        self.advice: list[str] = []
        self.untold = 0
        """How many lines of advice went into entries' notes for lack of room."""

    def pair_by_prefix(self) -> None:
        """Pair the paths that differ only by a prefix, such as ``module.``."""
        for old, new, side in self._prefixes():
            rename = Rename.literal(old, new)
            if pairs := self._apply(rename):
                what = f"{old!r} for {new!r}" if new else f"{old!r} in {side}"
                for actual, expected in pairs:
                    for entry in (actual, expected):
                        entry.notes.append(f"unpaired by the prefix {what}")
                purpose = f"pair {counted(len(pairs), 'path')} despite the prefix {what}"
                self._advise(purpose, pairs, rename.as_flag())

    def _prefixes(self) -> list[tuple[str, str, str]]:
        """The likely prefixes, each with its replacement and the side that has it.

        A file may hold the weights twice, such as below ``model.`` and ``ema.``, so those that pair
        equal values come first.
        """
        votes: Counter[tuple[str, str, str]] = Counter()
        sides = self.unexpected, self.missing
        for side, (paths, others) in {"actual": sides, "expected": sides[::-1]}.items():
            for path in paths:
                cuts = (found.end() for found in _SEPARATOR.finditer(path))
                votes.update((path[:at], "", side) for at in cuts if path[at:] in others)
        found = [prefix for prefix, _ in votes.most_common(_RULES)]
        if len(found) > 1:
            found.sort(key=lambda prefix: -self._equal_below(prefix[0], prefix[2]))
        if not self.paired and min(map(len, sides)) > 1:  # Such as "bert." for "model.".
            old, new = (_common_prefix(paths) for paths in sides)
            if old and new and old != new:
                found.append((old, new, "actual"))
        return found

    def _equal_below(self, prefix: str, side: str) -> int:
        """How many of a few tensors that removing ``prefix`` pairs have equal values."""
        paths = [(prefix + path, path) for path in self.missing]
        if side == "expected":
            paths = [(path, prefix + path) for path in self.unexpected]
        pairs = [(a, e) for a, e in paths if a in self.unexpected and e in self.missing]
        return self._equal_among(pairs)

    def _equal_among(self, pairs: list[tuple[str, str]]) -> int:
        """How many of a few pairs of actual's and expected's paths have equal values."""
        return sum(
            self._index(self.pairing.actual, [actual]).find(self.pairing.expected[expected])
            is not None
            for actual, expected in pairs[:: len(pairs) // _SAMPLED + 1]
        )

    def pair_by_wrapper(self) -> None:
        """Pair the paths that differ by a wrapper's name inside them, such as ``_orig_mod``."""
        for side in ("actual", "expected"):
            words = self._wrappers(side)
            rename = Rename(rf"(?<![^./])({'|'.join(map(re.escape, words))})[./]", "")
            if words and (pairs := self._apply(rename)):
                what = f"{' and '.join(map(repr, words))} in {side}"
                for entry in (entry for pair in pairs for entry in pair):
                    entry.notes.append(f"unpaired by the wrapper {what}")
                purpose = f"pair {counted(len(pairs), 'path')} despite the wrapper {what}"
                self._advise(purpose, pairs, rename.as_flag())

    def _wrappers(self, side: str) -> list[str]:
        """Words that only one side's paths have, and without which some of them find a partner."""
        paths, others = self.unexpected, self.missing
        if side == "expected":
            paths, others = others, paths
        known = {word for path in (*others, *self.paired) for word in _SEPARATOR.split(path)}
        found: set[str] = set()
        for path in paths:
            *inner, last = re.findall(r"[^./]*[./]|[^./]+$", path) or [""]
            foreign = {word[:-1] for word in inner if word[:-1] not in known}
            bare = "".join(word for word in inner if word[:-1] not in foreign) + last
            if bare in others and not any(word.isdecimal() for word in foreign):
                found |= foreign
        return sorted(found)

    def pair_by_content(self) -> None:
        """Pair the paths whose tensors hold the same values."""
        unexpected = {entry.path: entry for entry in self.unexpected.values()}
        candidates = self._index(self.pairing.actual, unexpected)
        rivals = self._index(self.pairing.expected, self.missing)
        equals = []
        for expected in self.missing.values():
            path = candidates.find(self.pairing.expected[expected.path], rivals)
            if path in unexpected:
                equals.append((unexpected.pop(path), expected))
                self._note(*equals[-1], "same values as")
        sides = self.pairing.expected.items()
        shapes = {path: leaf.shape for path, leaf in sides if isinstance(leaf, View)}
        pairs = {self._now(actual): (actual, expected) for actual, expected in equals}
        found = review({path: pair[1].path for path, pair in pairs.items()}, shapes)
        self._generalize([pair for path, pair in pairs.items() if path not in found.doubted])
        for renaming in found.renamings:
            if renaming.keeps_numbers and (made := self._apply(Rename.of_layers(renaming))):
                purpose = f"pair {counted(len(made), 'renamed path')}"
                self._advise(purpose, made, Rename.of_layers(renaming).as_flag())
        for path, (actual, expected) in pairs.items():
            if path in found.safe:
                self._pair_one(actual, expected)
        if found.doubted:
            actual, expected = pairs[min(found.doubted)]
            self.advice.append(
                f"swapped? {actual.path} holds the values of {expected.path}, "
                "against its name or the other layers"
            )

    def _generalize(self, equals: list[tuple[Entry, Entry]]) -> None:
        """Suggest one rename for all the equal tensors whose paths differ in the same words."""
        votes = Counter(
            _difference(self._now(actual), self._now(expected)) for actual, expected in equals
        )
        partners = {actual.path: expected.path for actual, expected in equals}
        partners_back = {expected: actual for actual, expected in partners.items()}

        def agrees(actual: str, expected: str) -> bool:
            return (
                partners.get(actual, expected) == expected
                and partners_back.get(expected, actual) == actual
            )

        for rename, count in votes.most_common(_RULES):
            if rename and count > 1 and (pairs := self._apply(rename, agrees)):
                for actual, expected in pairs:
                    if actual.path not in partners:
                        self._note(actual, expected, "renamed like others, the path of")
                purpose = f"pair {counted(len(pairs), 'renamed path')}"
                self._advise(purpose, pairs, rename.as_flag())

    def pair_lone_tensor(self) -> None:
        """Pair a lone, unnamed tensor with the other side's only tensor."""
        if "" not in self.missing and "" not in self.unexpected:
            return
        leaves = [*self.pairing.actual.values(), *self.pairing.expected.values()]
        are_tensors = all(isinstance(leaf, View) for leaf in leaves)
        if are_tensors and len(leaves) == 2 and len(self.missing) == 1:
            (actual,), (expected,) = self.unexpected.values(), self.missing.values()
            self._note(actual, expected, "the only tensor, like")
            self._pair_one(actual, expected)

    def find_tied_weights(self) -> None:
        """Find tied weights: unpaired tensors that equal a paired one on their own side."""
        sides = (self.missing, self.pairing.expected), (self.unexpected, self.pairing.actual)
        for left, leaves in sides:
            if not left:
                continue
            alone = {entry.path for entry in left.values()}
            candidates = self._index(leaves, [path for path in leaves if path not in alone])
            for path, entry in left.items():
                if entry.ignored or not path:
                    continue
                if (equal := candidates.find(leaves[entry.path])) is not None:
                    entry.notes.append(f"same values as {_named(equal)}: a tied weight saved once?")
                    pattern = glob.escape(path)
                    if not self._excludes_more(pattern, path):
                        flag = _flag("exclude", pattern, pattern)
                        self._tell(f"leave out the tied {path}", [flag], entry)

    def _excludes_more(self, pattern: str, path: str) -> bool:
        """Whether a glob for ``path`` takes in other paths too, as it does those below it."""
        others = {*self.paired, *self.missing, *self.unexpected} - {path}
        return any(map(Glob([pattern]), others))

    def _index(self, side: Leaves, paths: Collection[str]) -> FingerprintIndex:
        return FingerprintIndex({path: side[path] for path in paths}, self.is_cast)

    def _now(self, entry: Entry) -> str:
        """An entry's path after the renames so far. Expected's change only to find a partner."""
        if entry.status == "missing":
            return entry.path
        return Selection(renames=tuple(self.renames)).renamed(entry.path)

    def _apply(
        self, rename: Rename, agrees: Callable[[str, str], bool] | None = None
    ) -> list[tuple[Entry, Entry]]:
        """The pairs that ``rename`` makes. It is not applied if it makes none, or does any harm."""
        pattern, replacement = rule = re.compile(rename.pattern), rename.replacement
        if any(map(pattern.search, self.paired)):
            return []
        unexpected = {pattern.sub(replacement, p): entry for p, entry in self.unexpected.items()}
        if len(unexpected) < len(self.unexpected) or not self.paired.isdisjoint(unexpected):
            return []
        trial = Selection(renames=(*self.pairing.selection.renames, *self.renames, rule))
        pairs = {}
        for path, expected in self.missing.items():
            new = path if path in unexpected else trial.renamed(path)
            if new in self.paired or new in pairs:
                return []
            if new in unexpected:
                pairs[new] = unexpected[new], expected
        paths = [(actual.path, expected.path) for actual, expected in pairs.values()]
        if agrees is None and self._pairs_by_chance(pattern, paths):
            return []
        if not pairs or (agrees and not all(agrees(*pair) for pair in paths)):
            return []
        self.renames.append(rule)
        self.unexpected = unexpected
        for new, (_, expected) in pairs.items():
            self._settle(new, expected)
        return list(pairs.values())

    def _pairs_by_chance(self, pattern: re.Pattern[str], pairs: list[tuple[str, str]]) -> bool:
        """Whether a rename pairs few of the paths that it changes, and their values do not agree.

        Dropping ``layers.0.`` does that, if it pairs that layer's norm with the model's own.
        """
        changed = sum(bool(pattern.search(path)) for path in (*self.unexpected, *self.missing))
        possible = min(changed, len(self.unexpected), len(self.missing))
        return 2 * len(pairs) < possible and self._equal_among(pairs) < 2

    def _pair_one(self, actual: Entry, expected: Entry) -> None:
        if expected.path not in self.missing or (old := self._now(actual)) not in self.unexpected:
            return
        self._settle(old, expected)
        flags = [Rename.literal(old, expected.path, after="$").as_flag()]
        purpose = f"pair {_named(actual.path)} with {_named(expected.path)}"
        is_unnamed = "" in (old, expected.path)
        if is_unnamed and (self.missing or self.unexpected) and self._has_lone_side():
            pattern = glob.escape(expected.path)
            flags.append(_flag("include", pattern, pattern))
            others = counted(len(self.missing) + len(self.unexpected), "other path")
            purpose += f" and leave out {others}"
            self.missing.clear()
            self.unexpected.clear()
        self._advise(purpose, [(actual, expected)], *flags)

    def _has_lone_side(self) -> bool:
        return any(side.keys() == {""} for side in (self.pairing.actual, self.pairing.expected))

    def _settle(self, path: str, expected: Entry) -> None:
        del self.unexpected[path], self.missing[expected.path]
        self.paired.add(path)

    def _note(self, actual: Entry, expected: Entry, relation: str) -> None:
        actual.notes.append(f"{relation} the missing {_named(expected.path)}")
        expected.notes.append(f"{relation} the unexpected {_named(actual.path)}")

    def _advise(self, purpose: str, pairs: list[tuple[Entry, Entry]], *flags: Flag) -> None:
        sides = [(actual.actual, expected.expected) for actual, expected in pairs]
        if self.check_dtype and any(a and e and a.dtype != e.dtype for a, e in sides):
            flags += (("--ignore-dtype", "check_dtype=False"),)
        self._tell(purpose, list(flags), pairs[0][1])

    def _tell(self, purpose: str, flags: list[Flag], entry: Entry) -> None:
        command, python = " ".join(f for f, _ in flags), ", ".join(o for _, o in flags)
        line = f"to {purpose}: {both_spellings(command, python)}"
        if len(self.advice) < _LINES:
            self.advice.append(line)
        else:
            entry.notes.append(line)
            self.untold += 1


def _replacement(text: str) -> str:
    # On the command line, the last equals sign is the one that ends the pattern.
    return text.replace("\\", r"\\").replace("=", r"\075")


def _difference(old: str, new: str) -> Rename | None:
    """The rename of the words in which two paths differ, wherever those stand in a path."""
    olds, news = _SEPARATOR.split(old), _SEPARATOR.split(new)
    # Words and separators alternate. At least one word of each path is left between the ends.
    room = min(len(olds), len(news)) - 1
    start = min(shared_start(olds, news), room) // 2 * 2
    end = min(shared_start(olds[::-1], news[::-1]), room - start) // 2 * 2
    old, new = ("".join(words[start : len(words) - end]) for words in (olds, news))
    if not old:
        return None
    ends = r"\b" if start else "^", r"\b" if end else "$"
    if _NUMBER.findall(old) == _NUMBER.findall(new):  # Such as "layers.0" for "layers_0".
        return Rename.around_numbers(_NUMBER.split(old), _NUMBER.split(new), *ends)
    return Rename.literal(old, new, *ends)


def _common_prefix(paths: Collection[str]) -> str:
    """The leading words of all ``paths``. Those of the first and last in order are everyone's."""
    first, last = min(paths).split(".")[:-1], max(paths).split(".")[:-1]
    return "".join(f"{word}." for word in first[: shared_start(first, last)])


def _flag(option: str, argument: str, value: object) -> Flag:
    return f"--{option.replace('_', '-')} {shlex.quote(argument)}", f"{option}={value!r}"


def _named(path: str) -> str:
    return path or "unnamed tensor"
