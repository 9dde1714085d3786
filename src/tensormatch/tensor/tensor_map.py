"""`TensorMap`: tensors by key, in the order that they were inserted."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from tensormatch.backends import view_of
from tensormatch.core.boxes import row_major_strides
from tensormatch.core.errors import Error
from tensormatch.core.plurals import counted
from tensormatch.core.view import View

if TYPE_CHECKING:
    from tensormatch.tensor.tensor import Tensor

_REQUIRED: Any = object()
_SHOWN = 10


class MissingKeyError(Error, KeyError):
    """A key that a `TensorMap` lacks."""

    __str__ = Error.__str__  # KeyError would print the message in quotes.


class TensorMap(Mapping[str, "Tensor"]):
    """Tensors by key. Arrays are held without a copy, and a file's tensors are read on demand."""

    def __init__(
        self,
        tensors: Mapping[str, Any] | Iterable[tuple[str, Any]] = (),
        *,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        self._held: dict[str, Any] = {}
        self.metadata: dict[str, str] = dict(metadata or {})
        """A file's own text entries, with its ``format`` and ``path``."""
        self.skipped: dict[str, str] = {}
        """What a file holds besides tensors, and so is not compared: each path, with its type."""
        self.spare: dict[str, Any] = {}
        """Those of `skipped` that can be compared after all, if the other side has them too.

        Each is a plain value, an array, a `View`, or a function that reads a file's views by key.
        """
        self._covered: dict[str, str | None] = {}
        for key, value in tensors.items() if isinstance(tensors, Mapping) else tensors:
            self.insert(key, value)

    @classmethod
    def _of_file(cls, views: dict[str, View], metadata: Mapping[str, str], **origin: str) -> Self:
        loaded = cls(metadata={**metadata, **origin})
        loaded._held = views
        loaded._covered = {name: metadata.get(name) for name in origin}
        return loaded

    def _own_metadata(self) -> dict[str, str]:
        """With the file's own ``format`` entry, which Hugging Face's loaders ask for, put back."""
        entries = {**self.metadata, **self._covered}
        return {name: text for name, text in entries.items() if text is not None}

    def insert(self, key: str, tensor: Any) -> None:
        """Add a `Tensor`, or an array of any framework, under a new key."""
        if not isinstance(key, str):
            raise Error(f"a key must be a string, not {key!r}")
        if key in self._held:
            raise Error(f"the key {key!r} is already in the map")
        _view(key, tensor)
        self._held[key] = tensor

    def views(self) -> dict[str, View]:
        """Each tensor's `View`. This builds no `Tensor`, and reads no values."""
        return {key: _view(key, held) for key, held in self._held.items()}

    def item(self, key: str, offset: int = 0, default: Any = _REQUIRED) -> Any:
        """The current value at a row-major ``offset``, as a Python number.

        ``default`` stands in for a missing key, but never for an offset out of bounds.
        """
        if default is not _REQUIRED and key not in self._held:
            return default
        view = _view(key, self._find(key))
        offset = operator.index(offset)
        if not 0 <= offset < view.size:
            raise Error(f"offset {offset} is out of bounds: {key!r} has {view.size:,} values")
        steps = zip(row_major_strides(view.shape), view.shape, strict=True)
        return view.item([offset // stride % size for stride, size in steps])

    def _find(self, key: str) -> Any:
        if key in self._held:
            return self._held[key]
        from difflib import get_close_matches

        if near := get_close_matches(str(key), self._held):
            hint = f"did you mean {' or '.join(map(repr, near))}?"
        else:
            more = ", ..." * (len(self) > _SHOWN)
            hint = f"the keys are [{', '.join(map(repr, list(self)[:_SHOWN]))}{more}]"
        raise MissingKeyError(f"no tensor has the key {key!r}; {hint}")

    def __getitem__(self, key: str) -> "Tensor":
        from tensormatch.tensor.tensor import Tensor  # Comparing files never needs it.

        held = self._find(key)
        return held if isinstance(held, Tensor) else Tensor(held)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self._held else default

    def __contains__(self, key: object) -> bool:
        return key in self._held

    def __iter__(self) -> Iterator[str]:
        return iter(self._held)

    def __len__(self) -> int:
        return len(self._held)

    # Mapping's own equality would ask for the truth of whole tensors, and hide a matcher's.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        origin = f" from {self.metadata['path']}" if "path" in self.metadata else ""
        lines = [f"TensorMap of {counted(len(self), 'tensor')}{origin}"]
        for key in list(self)[:_SHOWN]:
            view = _view(key, self._held[key])
            lines.append(f"  {key!r}: {view.type_name}{list(view.shape)}")
        return "\n".join(lines + ["  ..."] * (len(self) > _SHOWN))


def _view(key: str, tensor: Any) -> View:
    if isinstance(tensor, View):
        return tensor
    try:
        view = view_of(tensor)
    except Error as error:
        raise Error(f"{key!r}: {error}") from error
    if view is None:
        found = "None" if tensor is None else f"a {type(tensor).__name__}"
        raise Error(f"{key!r} is {found}, not a tensor")
    return view
