"""`Weight`: the stored tensors of one quantized weight, and what all layouts need to join them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tensormatch.core.errors import Error
from tensormatch.core.quantized.affine import Affine
from tensormatch.core.view import View
from tensormatch.formats.contents import Contents

Settings = Mapping[str, Any]
"""A config's account of the quantization."""
Option = TypeVar("Option")


class Weight:
    """The tensors whose keys start with one ``stem``. It remembers which of them were taken."""

    def __init__(self, views: Mapping[str, View], stem: str, key: str) -> None:
        self.views, self.stem = views, stem
        self.key = key
        """The key of the weight before it was quantized."""
        self.taken: set[str] = set()

    def get(self, suffix: str) -> View | None:
        if (key := self.stem + suffix) not in self.views:
            return None
        self.taken.add(key)
        return self.views[key]

    def __getitem__(self, suffix: str) -> View:
        if (view := self.get(suffix)) is None:
            raise Error(f"{self.stem + suffix!r} is missing")
        return view

    def matrix(self, suffix: str, *types: str) -> View:
        """A tensor with two axes or more and, if any are given, one of these ``types``."""
        view = self[suffix]
        if len(view.shape) < 2 or (types and view.dtype.name not in types):
            wanted = " or ".join(types) or "numbers"
            found = f"{view.dtype}{list(view.shape)}"
            raise Error(f"{self.stem + suffix!r} is {found}, and not a matrix of {wanted}")
        return view

    def numbers(self, suffix: str, most: int) -> list[Any]:
        """The values of a small tensor that describes the others."""
        view = self[suffix]
        if view.size > most:
            raise Error(f"{self.stem + suffix!r} has {view.size:,} values; the limit is {most:,}")
        return view.values().reshape(-1).tolist()

    def group_indices(self, suffix: str, parts: Affine) -> View | None:
        """The group of each column, unless that is just the runs of columns that ``parts`` has."""
        if (view := self.get(suffix)) is None:
            return None
        columns, size, count = parts.codes.shape[-1], parts.groups.block[-1], parts.scale.shape[-1]
        if view.shape != (columns,) or view.dtype.kind not in ("int", "uint"):
            raise Error(f"{self.stem + suffix!r} does not give a group for {columns:,} columns")
        indices = view.read()
        if (indices == np.arange(columns) // size).all() or (indices == -1).all():
            return None
        if indices.min() < 0 or indices.max() >= count:
            raise Error(f"{self.stem + suffix!r} names a group outside the {count:,} that it has")
        return view


def replace_parts(contents: Contents, joined: Iterable[tuple[Weight, View]]) -> None:
    """Put each weight's view in the place of the first of its parts, and drop the others."""
    wholes = {part: (stored.key, view) for stored, view in joined for part in stored.taken}
    before, contents.views = contents.views, {}
    for part, stored_view in before.items():
        key, view = wholes.get(part, (part, stored_view))
        if contents.views.get(key) is not view:
            contents.add(key, view)


def config_groups(settings: Settings) -> list[Settings]:
    """The schemes of compressed-tensors, each for some layers' weights and activations."""
    groups = settings.get("config_groups")
    schemes = groups.values() if isinstance(groups, dict) else ()
    return [scheme for scheme in schemes if isinstance(scheme, dict)]


def own_settings(settings: Settings) -> list[Settings]:
    """The settings of most layers, and then of those to which GPTQ or AutoRound give others."""
    by_layer = settings.get("dynamic") or settings.get("extra_config") or {}
    return [settings, *({**settings, **own} for own in by_layer.values())]


def first_fitting(options: Iterable[Option], join: Callable[[Option], Affine]) -> Affine:
    """The weight under the first of a config's ``options`` that fits its tensors.

    A config gives some layers settings of their own by class or by regular expression. A file does
    not record classes, and a pattern could run for ever, so the shapes choose among those left.
    """
    errors = []
    for option in options:
        try:
            return join(option)
        except Error as error:
            errors.append(error)
    raise errors[0] if errors else Error("the config has no settings for weights")


def width(settings: Settings, name: str, allowed: Sequence[int] = range(1, 9)) -> int:
    """The bits of a code, as a config states them."""
    bits = settings.get(name)
    if type(bits) is not int or bits not in allowed:
        raise Error(f"codes of {bits!r} bits cannot be read")
    return bits
