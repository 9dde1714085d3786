"""`TensorMap`: tensors by key, in the order that they were inserted."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from tensormatch.backends import view_of
from tensormatch.backends.containers import Holder
from tensormatch.core.boxes import row_major_strides
from tensormatch.core.errors import Error
from tensormatch.core.view import View
from tensormatch.core.words import abridged, counted

if TYPE_CHECKING:
    from tensormatch.tensor.tensor import Tensor

_REQUIRED: Any = object()
_SHOWN = 10


class MissingKeyError(Error, KeyError):
    """A key that a `TensorMap` lacks."""

    __str__ = Error.__str__  # KeyError would print the message in quotes.


class TokenizerFile(NamedTuple):
    """A file that holds a tokenizer or a part of one."""

    name: str
    """It is empty for a GGUF file, whose own path is the model's."""
    source: Any


class Operator(NamedTuple):
    """A node in a file's graph, as what makes one value."""

    kind: str
    inputs: tuple[str, ...]
    attributes: dict[str, Any]
    position: int
    """Which of the node's results is meant."""
    is_idle: bool = False
    """Whether it changes nothing, as adding zeros does, so that an optimizer may drop it."""


class TensorMap(Mapping[str, "Tensor"]):
    """A mapping from string keys to tensors, in the order of insertion.

    `load` returns one, and reads a file's values only when they are used. Arrays that you insert
    are held without a copy. Looking up a key gives a `Tensor`; a missing key raises an error that
    is both `Error` and `KeyError`, and suggests similar keys.

    Args:
        tensors: A mapping, or pairs of key and value. Each value is a `Tensor`, or an array of
            any framework.
        metadata: Text entries, which `save` stores with the tensors.

    Examples:
        >>> import numpy as np
        >>> import tensormatch as tm
        >>> tensors = tm.TensorMap({"bias": np.array([0.5, 1.5])})
        >>> tensors.insert("step", np.array(7))
        >>> list(tensors)
        ['bias', 'step']
        >>> tensors["bias"].shape
        (2,)
        >>> tensors.item("bias", 1)
        1.5
    """

    def __init__(
        self,
        tensors: Mapping[str, Any] | Iterable[tuple[str, Any]] = (),
        *,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        self._held: dict[str, Any] = {}
        self.metadata: dict[str, str] = dict(metadata or {})
        """Text entries. A loaded file has those that it stores, ``format`` and ``path``."""
        self.skipped: dict[str, str] = {}
        """The path and type of each thing that a file holds besides its weights."""
        self.auxiliary: dict[str, Any] = {}
        """The values of those `skipped` entries that are compared if both sides have them.

        Each is a plain value, an array, a `View`, or a dict of another file's views by key.
        """
        self.configs: dict[str, dict[str, Any] | Error] = {}
        """Each file of settings, or why it cannot be read. A ``config.json`` is under its
        subfolder's path, and any other under its own."""
        self.graphs: dict[str, dict[str, Operator]] = {}
        """Each ONNX graph by its file's path, with its nodes by the names of their results."""
        self._tokenizers: dict[str, TokenizerFile] = {}
        """The files of tokenizers by their paths. They are read only to be compared."""
        self._holders: dict[str, Holder] = {}
        """The file's objects, groups and datasets that have a place for attributes."""
        self._shadowed: dict[str, str | None] = {}
        """The file's own ``format`` and ``path`` entries, which `load` has overwritten."""
        for key, value in tensors.items() if isinstance(tensors, Mapping) else tensors:
            self.insert(key, value)

    @property
    def spare(self) -> dict[str, Any]:
        """Another name for `auxiliary`."""
        return self.auxiliary

    @classmethod
    def _of_file(cls, views: dict[str, View], metadata: Mapping[str, str], **origin: str) -> Self:
        loaded = cls(metadata={**metadata, **origin})
        loaded._held = views
        loaded._shadowed = {name: metadata.get(name) for name in origin}
        return loaded

    def _own_metadata(self) -> dict[str, str]:
        """The metadata as the file stored it. Hugging Face's loaders need its ``format`` entry."""
        entries = {**self.metadata, **self._shadowed}
        return {name: text for name, text in entries.items() if text is not None}

    def insert(self, key: str, tensor: Any) -> None:
        """Add a tensor without copying it.

        Args:
            key: A string that is not in the map yet.
            tensor: A `Tensor`, or an array of any framework.
        """
        if not isinstance(key, str):
            raise Error(f"a key must be a string, not {key!r}")
        if key in self._held:
            raise Error(f"the key {key!r} is already in the map")
        _view(key, tensor)
        self._held[key] = tensor

    def arrays(self) -> dict[str, Any]:
        """Each tensor as it was inserted, or its `View` if it lies in a file."""
        return dict(self._held)

    def views(self) -> dict[str, View]:
        """Each tensor's `View`. This builds no `Tensor`, and reads no values."""
        return {key: _view(key, held) for key, held in self._held.items()}

    def item(self, key: str, offset: int = 0, default: Any = _REQUIRED) -> Any:
        """One value of a tensor, as a Python number.

        Args:
            key: The tensor's key.
            offset: The value's position in row-major order. One out of bounds is always an error.
            default: What to return if the key is missing. Without it, that is an error.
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
        if near := get_close_matches(str(key), self._held):
            hint = f"did you mean {' or '.join(map(repr, near))}?"
        else:
            hint = f"the keys are [{abridged(map(repr, self), _SHOWN)}]"
        raise MissingKeyError(f"no tensor has the key {key!r}; {hint}")

    def __getitem__(self, key: str) -> "Tensor":
        from tensormatch.tensor.tensor import Tensor  # Slow to import, and `diff` never needs it.

        held = self._find(key)
        return held if isinstance(held, Tensor) else Tensor(held)

    def get(self, key: str, default: Any = None) -> Any:
        """The `Tensor` at ``key``, or ``default`` if the map has no such key."""
        return self[key] if key in self._held else default

    def __contains__(self, key: object) -> bool:
        return key in self._held

    def __iter__(self) -> Iterator[str]:
        return iter(self._held)

    def __len__(self) -> int:
        return len(self._held)

    # Mapping's `==` would call `bool` on whole tensors, and keep a matcher's `==` from running.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        origin = f" from {self.metadata['path']}" if "path" in self.metadata else ""
        lines = [f"TensorMap of {counted(len(self), 'tensor')}{origin}"]
        for key in list(self)[:_SHOWN]:
            view = _view(key, self._held[key])
            lines.append(f"  {key!r}: {view.type_name}{list(view.shape)}")
        if len(self) > _SHOWN:
            lines.append("  ...")
        return "\n".join(lines)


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
