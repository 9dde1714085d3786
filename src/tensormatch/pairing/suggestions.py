"""Evidence about the paths that are on one side only, and the flag that would accept each.

Nothing here changes a verdict: with two weights swapped, every tensor still has a twin.
"""

import glob
import re
import shlex
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

from tensormatch.check.options import Options
from tensormatch.core.plurals import counted
from tensormatch.core.view import View
from tensormatch.pairing.fingerprints import Twins
from tensormatch.pairing.pairs import Pairing
from tensormatch.report.model import Entry

Flag = tuple[str, str]
"""An option as the command takes it, and as Python does."""

_SEPARATOR = re.compile(r"([./])")
_RULES = 8
"""The most renames of each kind that are tried. Each try goes through every path."""
_LINES = 8
"""The most lines of advice under a report. Any more stand with their entries."""


class Rename(NamedTuple):
    pattern: str
    replacement: str

    @classmethod
    def literal(cls, old: str, new: str, before: str = "^", after: str = "") -> "Rename":
        # On the command line, the last equals sign is the one that ends the pattern.
        return cls(before + re.escape(old) + after, new.replace("\\", r"\\").replace("=", r"\075"))

    def spelt(self) -> Flag:
        return _flag("rename_keys", "=".join(self), dict([self]))


def add_evidence(pairing: Pairing, options: Options, entries: list[Entry]) -> list[str]:
    """Write the evidence into the unpaired ``entries``. Returns advice, to be followed in order."""
    search = _Search(pairing, options, entries)
    search.by_prefix()
    search.by_content()
    search.lone()
    search.tied()
    more = [f"{search.untold:,} more such flags stand with their tensors"] * bool(search.untold)
    return search.advice + more


class _Search:
    """Keeps the paths as they would be if all advice so far were followed."""

    def __init__(self, pairing: Pairing, options: Options, entries: list[Entry]) -> None:
        self.pairing, self.options = pairing, options
        self.missing = {e.path: e for e in entries if e.status == "missing"}
        self.unexpected = {e.path: e for e in entries if e.status == "unexpected"}
        self.paired = set(pairing.paired())
        self.renames: list[tuple[re.Pattern[str], str]] = []
        self.advice: list[str] = []
        self.untold = 0

    def by_prefix(self) -> None:
        for old, new, side in self._prefixes():
            rename = Rename.literal(old, new)
            if pairs := self._apply(rename):
                what = f"{old!r} for {new!r}" if new else f"{old!r} in {side}"
                for mine, theirs in pairs:
                    for entry in (mine, theirs):
                        entry.notes.append(f"unpaired by the prefix {what}")
                purpose = f"pair {counted(len(pairs), 'path')} despite the prefix {what}"
                self._advise(purpose, pairs, rename.spelt())

    def _prefixes(self) -> list[tuple[str, str, str]]:
        """What may have been put before the paths, what should stand there, and on which side."""
        votes: Counter[tuple[str, str, str]] = Counter()
        sides = self.unexpected, self.missing
        for side, (paths, others) in {"actual": sides, "expected": sides[::-1]}.items():
            for path in paths:
                cuts = (found.end() for found in _SEPARATOR.finditer(path))
                votes.update((path[:at], "", side) for at in cuts if path[at:] in others)
        found = [prefix for prefix, _ in votes.most_common(_RULES)]
        if not self.paired and min(map(len, sides)) > 1:  # Such as "bert." for "model.".
            old, new = (_common_prefix(paths) for paths in sides)
            if old and new and old != new:
                found.append((old, new, "actual"))
        return found

    def by_content(self) -> None:
        actual, expected = self.pairing.actual, self.pairing.expected
        unexpected = {entry.path: entry for entry in self.unexpected.values()}
        candidates = Twins({path: actual[path] for path in unexpected})
        rivals = Twins({path: expected[path] for path in self.missing})
        twins = []
        for theirs in self.missing.values():
            if (path := candidates.find(expected[theirs.path], rivals)) in unexpected:
                twins.append((unexpected.pop(path), theirs))
                self._note(*twins[-1], "same values as")
        self._generalize(twins)
        for mine, theirs in twins:
            self._pair_one(mine, theirs)

    def _generalize(self, twins: list[tuple[Entry, Entry]]) -> None:
        """One rename for all the twins whose paths differ in the same words."""
        votes = Counter(_difference(self._now(mine), self._now(theirs)) for mine, theirs in twins)
        partners = {mine.path: theirs.path for mine, theirs in twins}
        partners_back = {theirs: mine for mine, theirs in partners.items()}

        def agrees(mine: str, theirs: str) -> bool:
            return partners.get(mine, theirs) == theirs and partners_back.get(theirs, mine) == mine

        for rename, count in votes.most_common(_RULES):
            if rename and count > 1 and (pairs := self._apply(rename, agrees)):
                for mine, theirs in pairs:
                    if mine.path not in partners:
                        self._note(mine, theirs, "renamed like others, the path of")
                purpose = f"pair {counted(len(pairs), 'renamed path')}"
                self._advise(purpose, pairs, rename.spelt())

    def lone(self) -> None:
        """A tensor without a name can only be meant for the other side's only one."""
        if "" not in self.missing and "" not in self.unexpected:
            return
        leaves = [*self.pairing.actual.values(), *self.pairing.expected.values()]
        if len(leaves) == 2 * len(self.missing) == 2 and all(
            isinstance(leaf, View) for leaf in leaves
        ):
            (mine,), (theirs,) = self.unexpected.values(), self.missing.values()
            self._note(mine, theirs, "the only tensor, like")
            self._pair_one(mine, theirs)

    def tied(self) -> None:
        """A tensor whose twin is on its own side, and has a partner."""
        sides = (self.missing, self.pairing.expected), (self.unexpected, self.pairing.actual)
        for left, leaves in sides:
            if not left:
                continue
            alone = {entry.path for entry in left.values()}
            candidates = Twins({path: leaf for path, leaf in leaves.items() if path not in alone})
            for path, entry in left.items():
                if entry.ignored or not path:
                    continue
                if (twin := candidates.find(leaves[entry.path])) is not None:
                    entry.notes.append(f"same values as {_named(twin)}: a tied weight saved once?")
                    pattern = glob.escape(path)
                    flag = _flag("exclude", pattern, pattern)
                    self._tell(f"leave out the tied {path}", [flag], entry)

    def _now(self, entry: Entry) -> str:
        """An entry's path after the renames so far. Expected's change only to find a partner."""
        path = entry.path
        if entry.status == "unexpected":
            for pattern, replacement in self.renames:
                path = pattern.sub(replacement, path)
        return path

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
        trial = self.options._replace(
            rename_keys=(*(self.options.rename_keys or ()), *self.renames, rule)
        )
        pairs = {}
        for path, theirs in self.missing.items():
            new = path if path in unexpected else trial.renamed(path)
            if new in self.paired or new in pairs:
                return []
            if new in unexpected:
                pairs[new] = unexpected[new], theirs
        if not pairs or (agrees and not all(agrees(a.path, e.path) for a, e in pairs.values())):
            return []
        self.renames.append(rule)
        self.unexpected = unexpected
        for new, (_, theirs) in pairs.items():
            self._settle(new, theirs)
        return list(pairs.values())

    def _pair_one(self, mine: Entry, theirs: Entry) -> None:
        if theirs.path not in self.missing or (old := self._now(mine)) not in self.unexpected:
            return
        self._settle(old, theirs)
        flags = [Rename.literal(old, theirs.path, after="$").spelt()]
        if "" in (old, theirs.path) and (self.missing or self.unexpected) and self._has_lone_side():
            pattern = glob.escape(theirs.path)
            flags.append(_flag("include", pattern, pattern))
            self.missing.clear()
            self.unexpected.clear()
        purpose = f"pair {_named(mine.path)} with {_named(theirs.path)}"
        self._advise(purpose, [(mine, theirs)], *flags)

    def _has_lone_side(self) -> bool:
        return any(side.keys() == {""} for side in (self.pairing.actual, self.pairing.expected))

    def _settle(self, path: str, theirs: Entry) -> None:
        del self.unexpected[path], self.missing[theirs.path]
        self.paired.add(path)

    def _note(self, mine: Entry, theirs: Entry, relation: str) -> None:
        mine.notes.append(f"{relation} the missing {_named(theirs.path)}")
        theirs.notes.append(f"{relation} the unexpected {_named(mine.path)}")

    def _advise(self, purpose: str, pairs: list[tuple[Entry, Entry]], *flags: Flag) -> None:
        sides = [(mine.actual, theirs.expected) for mine, theirs in pairs]
        if self.options.check_dtype and any(a and e and a.dtype != e.dtype for a, e in sides):
            flags += (("--ignore-dtype", "check_dtype=False"),)
        self._tell(purpose, list(flags), pairs[0][1])

    def _tell(self, purpose: str, flags: list[Flag], entry: Entry) -> None:
        command, python = " ".join(f for f, _ in flags), ", ".join(o for _, o in flags)
        notes = self.advice if len(self.advice) < _LINES else entry.notes
        self.untold += notes is entry.notes
        notes.append(f"to {purpose}: {command}  (in Python, {python})")


def _difference(old: str, new: str) -> Rename | None:
    """The rename of the words in which two paths differ, wherever those stand in a path."""
    olds, news = _SEPARATOR.split(old), _SEPARATOR.split(new)
    # Words and separators alternate. At least one word of each path is left between the ends.
    room = min(len(olds), len(news)) - 1
    start = min(_shared(olds, news), room) // 2 * 2
    end = min(_shared(olds[::-1], news[::-1]), room - start) // 2 * 2
    old, new = ("".join(words[start : len(words) - end]) for words in (olds, news))
    if not old:
        return None
    return Rename.literal(old, new, r"\b" if start else "^", r"\b" if end else "$")


def _common_prefix(paths: Collection[str]) -> str:
    """The leading words of all ``paths``. Those of the first and last in order are everyone's."""
    first, last = min(paths).split(".")[:-1], max(paths).split(".")[:-1]
    return "".join(f"{word}." for word in first[: _shared(first, last)])


def _shared(one: list[str], other: list[str]) -> int:
    """How many items are the same at the start of both."""
    same = [a == b for a, b in zip(one, other, strict=False)]
    return [*same, False].index(False)


def _flag(option: str, argument: str, value: object) -> Flag:
    return f"--{option.replace('_', '-')} {shlex.quote(argument)}", f"{option}={value!r}"


def _named(path: str) -> str:
    return path or "unnamed tensor"
