"""The default form: ``.distcp`` files of chunks, and a ``.metadata`` pickle that places them.

Each chunk is a whole ``torch.save`` archive. Ranks that save without collectives each write their
own ``__RANK.metadata``.
"""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from tensormatch.core.assembled import Piece
from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.core.view import View
from tensormatch.formats import safetensors_files
from tensormatch.formats.contents import Contents, read_whole
from tensormatch.formats.distributed.chunks import Replicated, assembled
from tensormatch.formats.folders.tree import add_entries
from tensormatch.formats.io.companions import companion
from tensormatch.formats.io.source import File, Held, Part, Window
from tensormatch.formats.io.views import Stored, checked_shape
from tensormatch.formats.location import Location
from tensormatch.formats.pytorch.reader import read_zip
from tensormatch.formats.pytorch.unpickler import Call, name_of, unpickle
from tensormatch.formats.table import distcp_metadata

_HEAD_BYTES = 1 << 12
"""A lone tensor's values start within this many bytes of its archive."""


class _Declared(NamedTuple):
    """A tensor as the metadata describes it."""

    dtype: DType
    shape: Shape


class _Item(NamedTuple):
    """One range of a file: a chunk of a tensor or, without an `origin`, any other object."""

    key: str
    origin: Shape | None
    sizes: Shape
    file: str
    start: int
    length: int


def read(folder: Location) -> Contents:
    indexes = [folder.child(name).file for name in distcp_metadata(folder)]
    if not indexes:
        raise folder.error(
            "its .metadata is missing; was the save cut short, or the file not copied?"
        )
    tensors: dict[str, _Declared | None] = {}
    items: list[_Item] = []
    for index in indexes:
        items += _listed(index, tensors)
    files = {name: companion(indexes[0], name, "the file") for name in {i.file for i in items}}

    chunks: dict[str, dict[Shape, list[View]]] = defaultdict(lambda: defaultdict(list))
    objects: dict[str, Contents] = {}
    reader = _ChunkReader()
    for item in sorted(items, key=lambda item: (item.file, item.start)):
        if item.origin is None:
            objects[item.key] = read_zip(_range_of(files[item.file], item))
        else:
            chunks[item.key][item.origin].append(reader.view(files[item.file], item))

    contents = Contents("distributed checkpoint", folder.label)
    for key, declared in tensors.items():
        if declared is None:
            contents.merge(objects[key], key)
        else:
            pieces = list(_pieces(folder, key, chunks[key], replicas=len(indexes) > 1))
            contents.add(key, assembled(folder, key, *declared, pieces))
    folder.claimed.update(os.path.abspath(file.path) for file in (*indexes, *files.values()))
    others = [name for name in folder.names if not name.endswith(".distcp")]
    return add_entries(contents, folder, others)


def _pieces(
    folder: Location, key: str, chunks: dict[Shape, list[View]], replicas: bool
) -> Iterator[Piece]:
    """Ranks that do not consult each other all save a replicated tensor."""
    for origin, views in chunks.items():
        if replicas and len(views) > 1 and len({(v.dtype, v.shape) for v in views}) == 1:
            message = str(folder.error(f"the ranks' copies of {key!r} differ"))
            yield Piece(origin, Replicated(views, message))
        else:
            yield from (Piece(origin, view) for view in views)


def _listed(index: File, tensors: dict[str, _Declared | None]) -> list[_Item]:
    """The items in one ``.metadata``. What they belong to is added to ``tensors``."""
    pickle = Held(read_whole(index, "the metadata"), index.label)
    root, items = unpickle(pickle, pickle.stream()), []
    with index.parsing("the metadata"):
        places = {
            (at.state["fqn"], _sizes(index, "", at.state.get("offset"))): place.state
            for at, place in _entries(root.state["storage_data"]).items()
        }
        for key, entry in _entries(root.state["state_dict_metadata"]).items():
            is_tensor = entry.maker.endswith("TensorStorageMetadata")
            declared = _declared(index, key, entry.state) if is_tensor else None
            if tensors.setdefault(str(key), declared) != declared:
                raise index.error(f"the ranks disagree on the dtype or shape of {key!r}")
            for origin, sizes in _boxes(index, key, entry.state) if is_tensor else [(None, ())]:
                items.append(_item(index, key, origin, sizes, places.get((key, origin))))
    return items


def _entries(mapping: Any) -> dict[Any, Any]:
    return mapping.entries if isinstance(mapping, Call) else mapping


def _sizes(index: File, key: str, size: Any) -> Shape | None:
    """The numbers in a ``torch.Size``."""
    return None if size is None else checked_shape(index, key, size.args[0])


def _declared(index: File, key: str, state: dict[str, Any]) -> _Declared:
    properties = state["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    name = (name_of(dtype) or "").removeprefix("torch.")
    if name not in DTYPES:
        raise index.error(f"{key!r} has the dtype {name!r}, which cannot be read")
    return _Declared(DTYPES[name], checked_shape(index, key, state["size"].args[0]))


def _boxes(index: File, key: str, state: dict[str, Any]) -> Iterator[tuple[Shape | None, Shape]]:
    for chunk in state["chunks"]:
        sizes = _sizes(index, key, chunk.state["sizes"]) or ()
        if 0 not in sizes:
            yield _sizes(index, key, chunk.state["offsets"]) or (), sizes


def _item(index: File, key: str, origin: Shape | None, sizes: Shape, place: Any) -> _Item:
    if place is None:
        raise index.error(f"the chunk of {key!r} at {list(origin or ())} is missing")
    if transforms := place.get("transform_descriptors"):
        raise index.error(f"{key!r} was saved through {transforms[0]!r}, which cannot be read")
    start, length = place["offset"], place["length"]
    if not (type(start) is type(length) is int and min(start, length) >= 0):
        raise index.error(f"the offsets of {key!r} are out of range")
    return _Item(str(key), origin, sizes, str(place["relative_path"]), start, length)


def _range_of(file: File, item: _Item, stop: int | None = None) -> Location:
    file.require(item.start + item.length, repr(item.key))
    size = item.length if stop is None else stop - item.start
    return Location.of_file(Window(file, item.start, size, item.key))


class _ChunkReader:
    """Opens chunks. There are thousands, so it parses only one of each kind.

    Two archives of one length whose bytes agree up to the values hold the same kind of tensor.
    """

    def __init__(self) -> None:
        self.known: dict[tuple[int, Shape], list[tuple[bytes, Stored]]] = defaultdict(list)
        self.safetensors: dict[tuple[str, int], Contents] = {}

    def view(self, file: File, item: _Item) -> View:
        file.require(item.start + item.length, repr(item.key))
        head = file.read(item.start, min(item.start + _HEAD_BYTES, file.size)).tobytes()
        for start, like in self.known[item.length, item.sizes]:
            if head.startswith(start):
                return like.replace(source=file, offset=item.start + like.offset)
        is_archive = head.startswith(b"PK\3\4")
        view = self._archived(file, item, head) if is_archive else self._in_safetensors(file, item)
        if view is None or view.size != math.prod(item.sizes):
            wanted = f"the chunk of shape {list(item.sizes)} that the metadata places there"
            raise file.error(f"at byte {item.start:,}, {item.key!r} is not {wanted}")
        return view if view.shape == item.sizes else view.reshape(item.sizes)

    def _archived(self, file: File, item: _Item, head: bytes) -> View | None:
        view = read_zip(_range_of(file, item)).views.get("")
        if type(view) is Stored and isinstance(view.source, Part) and view.shape == item.sizes:
            offset = view.source.start + view.offset
            if offset <= len(head) and b"data.pkl" in head[:offset]:
                like = view.replace(offset=offset)
                self.known[item.length, item.sizes].append((head[:offset], like))
        return view

    def _in_safetensors(self, file: File, item: _Item) -> View | None:
        """With ``SerializationFormat.SAFETENSORS``, a file ends with one piece for all."""
        place = file.path, item.start
        if place not in self.safetensors:
            self.safetensors[place] = safetensors_files.read(_range_of(file, item, file.size))
        return self.safetensors[place].views.get(item.key)
