"""`Selection`: which paths a comparison takes, and under which names."""

import re
from collections.abc import Container
from typing import TYPE_CHECKING, NamedTuple

from tensormatch.core.paths import Glob

if TYPE_CHECKING:
    from tensormatch.pairing.maps.rules import Map

Renames = tuple[tuple[re.Pattern[str], str], ...]
"""Regular expressions with their replacements, in the order in which they apply."""


class Selection(NamedTuple):
    """The renames, map and filters of paths, which apply in that order. By default, none."""

    include: Glob | None = None
    exclude: Glob | None = None
    renames: Renames = ()
    map: "Map | None" = None

    def selects(self, *spellings: str) -> bool:
        """Whether the filters keep a path. One with several spellings matches if any does."""
        if self.include is not None and not any(map(self.include, spellings)):
            return False
        return self.exclude is None or not any(map(self.exclude, spellings))

    def renamed(self, path: str) -> str:
        """The new name of one of actual's paths. What is set on a tensor follows that tensor."""
        for pattern, replacement in self.renames:
            owner, at, attribute = (path, "", "") if pattern.search(path) else path.partition("@")
            path = pattern.sub(replacement, owner) + at + attribute
        return path

    def renamed_toward(self, actual: Container[str], path: str) -> str:
        """The new name of one of expected's paths, which changes only to gain a partner."""
        new = self.renamed(path)
        return new if path not in actual and new in actual else path
