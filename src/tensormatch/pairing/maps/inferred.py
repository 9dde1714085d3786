"""`InferredMap`, the result of `infer_map`, and the other forms in which ``map=`` takes a map."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tensormatch.core.errors import Error
from tensormatch.pairing.maps.rules import Map
from tensormatch.pairing.maps.toml_files import dumps, parse, read_map


@dataclass(frozen=True, repr=False)
class InferredMap:
    """A map that was inferred from values. It prints as TOML, and is true if it has no problems.

    Attributes:
        map: The rules.
        problems: A sentence for each thing that is suspect, or that the rules do not account for.
    """

    map: Map
    problems: list[str]

    @property
    def ok(self) -> bool:
        """Whether the rules account for every value of both sides, and nothing is suspect."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return dumps(self.map)

    def __repr__(self) -> str:
        return str(self) + "".join(f"\n# {problem}" for problem in self.problems)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the map to a file, for ``map=`` or ``tensormatch diff --map``."""
        try:
            Path(path).write_text(str(self), "ascii")
        except OSError as error:
            raise Error(f"{path}: {error.strerror}") from error


def as_map(value: object) -> Map:
    """The map that a user gave: a file's path, the same fields as a dict, or an inferred one."""
    if isinstance(value, Map):
        return value
    if isinstance(value, InferredMap):
        return value.map
    if isinstance(value, Mapping):
        return parse(value)
    if isinstance(value, os.PathLike) or (isinstance(value, str) and value.isprintable()):
        return read_map(value)
    raise Error("map takes a TOML file's path, a dict of its fields, or the result of infer_map")
