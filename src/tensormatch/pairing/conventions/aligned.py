"""`Aligned`: a converted file and its original, as a convention's rules bring them into line."""

from collections import Counter
from collections.abc import Iterable, Iterator

from tensormatch.core.errors import Error
from tensormatch.core.view import View
from tensormatch.core.words import counted
from tensormatch.pairing.maps.building import Views, build
from tensormatch.pairing.maps.rules import Rule


class Aligned:
    """Both sides' tensors by key. A rule replaces the tensors that it takes by those it builds."""

    def __init__(self, stored: Views, original: Views) -> None:
        self.stored = dict(stored)
        """The tensors of the converted file."""
        self.original = dict(original)
        self.dispensable: dict[str, str] = {}
        """The words for each tensor of either side that needs no partner, by its key."""
        self.changes: Counter[str] = Counter()
        """How many tensors got each kind of change."""
        self.remarks: list[str] = []
        self._remarked: set[str] = set()

    def rebuild_stored(self, rules: Iterable[Rule], words: str = "") -> list[str]:
        """Apply ``rules`` to the file's tensors, and return the new keys."""
        built = _rebuild(self.stored, rules, 0)
        self.changes[words] += len(built) if words else 0
        return built

    def rebuild_original(self, rules: Iterable[Rule], words: str, max_ulp: int = 0) -> list[str]:
        """Apply ``rules`` to the original's tensors. ``max_ulp`` is as in `View`."""
        built = _rebuild(self.original, rules, max_ulp)
        self.changes[f"of the original {words}"] += 1
        return built

    def remark_once(self, topic: str, remark: str) -> None:
        if topic not in self._remarked:
            self._remarked.add(topic)
            self.remarks.append(remark)

    def notes(self) -> Iterator[str]:
        yield from (f"{counted(n, 'tensor')} {words}" for words, n in self.changes.items() if n)
        yield from self.remarks


def _rebuild(views: dict[str, View], rules: Iterable[Rule], max_ulp: int) -> list[str]:
    """Nothing changes if a rule raises `Error`."""
    built = [each for rule in rules for each in build(rule, views)]
    used = {use.key for each in built for use in each.uses}
    if taken := [each.key for each in built if each.key in views and each.key not in used]:
        raise Error(f"two values have the path {taken[0]!r}")
    keys = [each.key for each in built]
    for key in used.difference(keys):
        del views[key]
    for each in built:
        views[each.key] = each.view.replace(max_ulp=max_ulp) if max_ulp else each.view
    return keys
