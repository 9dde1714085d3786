"""Reads HDF5 and Keras files through `h5py`. A contiguous dataset is then read without it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np

from tensormatch.backends.containers import Holder, leaves
from tensormatch.backends.members import NETCDF_LAYOUT
from tensormatch.core.boxes import Box, Shape, extent
from tensormatch.core.dtypes import DType, dtype_of
from tensormatch.core.paths import joined
from tensormatch.core.view import Points, View
from tensormatch.formats import limits
from tensormatch.formats.contents import Contents, read_whole
from tensormatch.formats.io.source import Source
from tensormatch.formats.io.views import Stored, Unreadable, checked_shape
from tensormatch.formats.location import CONFIG, Location
from tensormatch.formats.npy.storage import element_type
from tensormatch.formats.text.keras_layers import read_layers
from tensormatch.formats.unparsed import add_unparsed

_STRINGS = dtype_of(np.dtypes.StringDType())


@contextmanager
def _opened(source: Source) -> Iterator[Any]:
    with source.parsing("the HDF5 data"), h5py.File(source.stream(), "r") as root:
        yield root


def read(location: Location) -> Contents:
    return _read(location.file, location.hints.lost_dtype)


def read_keras(location: Location) -> Contents:
    """A ``.keras`` file is a zip archive with the weights in an HDF5 member, beside its layers."""
    archive = location.archive
    contents = _read(archive.open("model.weights.h5"), location.hints.lost_dtype)
    for name in archive.members:
        if name.startswith("assets/") and not name.endswith("/"):
            add_unparsed(contents, name, archive.open(name), key=name)
    if CONFIG in archive.members:
        config = archive.open(CONFIG)
        contents.configs[CONFIG] = read_layers(config, read_whole(config, "the config"))
    return contents


def _read(source: Source, dtype: DType | None) -> Contents:
    contents = Contents("hdf5", source.label)
    visits = 0

    def add(path: str, group: Any, above: list[Any]) -> None:
        nonlocal visits
        limits.require_shallow(source, len(above))
        _add_attributes(contents, path, group)
        for name in group:
            if (visits := visits + 1) > min(limits.ENTRIES, source.size):
                raise source.error("its links lead to more entries than the limit")
            key = joined(path, str(name))
            link = group.get(name, getlink=True)
            if isinstance(link, h5py.ExternalLink):
                raise source.error(f"{key!r} is a link to another file, which is not followed")
            if isinstance(link, h5py.SoftLink) and link.path not in group:
                contents.skipped[key] = "link that leads nowhere"
                continue
            member = group[name]
            if isinstance(member, h5py.Dataset):
                _add_dataset(contents, source, key, member, dtype)
                _add_attributes(contents, key, member)
            elif isinstance(member, h5py.Group) and member not in above:
                add(key, member, [*above, member])
            elif isinstance(member, h5py.Datatype):
                _add_attributes(contents, key, member)

    with _opened(source) as root:
        texts = {name: root.attrs[name] for name in root.attrs if _is_text(root, name)}
        contents.metadata = {str(name): _text(text) for name, text in texts.items()}
        add("", root, [root])
    if "model_config" in contents.metadata and "keras_version" in contents.metadata:
        contents.configs[CONFIG] = read_layers(source, contents.metadata["model_config"])
    return contents


def _add_attributes(contents: Contents, path: str, holder: Any) -> None:
    """Add the attributes that hold numbers or a unit, such as a scale factor, as auxiliary."""
    contents.holders[path] = Holder("HDF5", has_extras=True)
    for name in holder.attrs:
        attribute, key = holder.attrs.get_id(name), f"{path}@{name}"
        if name.startswith(NETCDF_LAYOUT) or attribute.shape is None or not all(attribute.shape):
            continue
        if _holds_numbers(attribute.dtype):
            contents.add_auxiliary(key, "attribute", holder.attrs[name])
        elif attribute.dtype.kind == "V" and not attribute.dtype.names:  # As bfloat16 is stored.
            stored = np.frombuffer(holder.attrs[name].tobytes(), np.uint8)
            contents.add_auxiliary(key, "attribute", stored)
        elif name in ("unit", "units") and _is_text(holder, name):
            contents.add_auxiliary(key, "attribute", _text(holder.attrs[name]))


def _holds_numbers(dtype: np.dtype) -> bool:
    """Whether there are numbers in a type, and no references, which only link dimension scales."""
    parts = [part for _, part, _ in _fields(dtype)]
    elements = [_ragged(part) or part for part in parts]
    has_references = any(h5py.check_ref_dtype(part) for part in elements)
    return not has_references and any(part.kind in "biufc" for part in elements)


def _ragged(dtype: np.dtype) -> np.dtype | None:
    """The type of the values, if each element is an array of its own length."""
    values = h5py.check_vlen_dtype(dtype)
    return None if values is None or values in (str, bytes) else np.dtype(values)


def _fields(dtype: np.dtype) -> Iterator[tuple[tuple[str, ...], np.dtype, Shape]]:
    """The names that lead to each innermost field of a type, its own type, and its added axes."""
    if dtype.base.names is None:
        yield (), dtype.base, dtype.shape
    for name in dtype.base.names or ():
        for names, part, shape in _fields(dtype.base[name]):
            yield (name, *names), part, dtype.shape + shape


def _is_text(holder: Any, name: str) -> bool:
    attribute = holder.attrs.get_id(name)
    return attribute.shape == () and attribute.dtype.kind in "SO"


def _text(value: Any) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _add_dataset(
    contents: Contents, source: Source, key: str, dataset: Any, given: DType | None
) -> None:
    if dataset.shape is None:
        contents.skipped[key] = "dataset without a shape"
        return
    shape = checked_shape(source, key, dataset.shape)
    if "dtype" in dataset.attrs and dataset.dtype.str[1] == "V" and not dataset.dtype.names:
        given = dtype_of(_text(dataset.attrs["dtype"]))  # As Keras marks bfloat16.
    for names, declared, axes in _fields(dataset.dtype):
        path = joined(key, ".".join(names))
        dtype = dtype_of(declared) if declared.hasobject else element_type(source, declared, given)
        view: View = _Dataset(source, dataset, names, dtype, shape + axes)
        if names_of_codes := h5py.check_enum_dtype(declared):
            contents.add_auxiliary(f"{path}@enum", "enum", str(sorted(names_of_codes.items())))
        if dataset.external or dataset.is_virtual:
            view = Unreadable(source, path, dtype, shape, "keeps its values in other files")
        elif declared.hasobject:
            _add_objects(contents, path, view, declared, dataset)
            continue
        elif not (names or axes) and (offset := _offset(dataset)) is not None:
            view = Stored(source, offset, dtype, shape, None, declared.byteorder).checked(path)
        contents.add(path, view)


def _add_objects(
    contents: Contents, path: str, view: Any, declared: np.dtype, dataset: Any
) -> None:
    """Add a dataset of strings, references or arrays. Each of the arrays gets a key."""
    is_text = h5py.check_string_dtype(declared) is not None
    if is_text and view.shape:
        contents.add_auxiliary(path, "dataset of strings", view.map(_decoded, _STRINGS))
        return
    if view.size > min(limits.ENTRIES, view.source.size) - len(contents.views):
        cause = "has more rows of their own length than the limit of entries"
        contents.add(path, Unreadable(view.source, path, view.dtype, view.shape, cause))
        return
    items = view.read()
    if is_text:
        contents.add_auxiliary(path, "dataset of strings", _text(items.item()))
    elif h5py.check_ref_dtype(declared) is h5py.Reference:
        targets = [dataset.file[item].name if item else None for item in items.flat]
        contents.add_auxiliary(path, "dataset of references", targets)
    else:
        for key, leaf in leaves(items, path).items():
            unreadable = Unreadable(view.source, key, view.dtype, (), "is of an unreadable type")
            contents.add(key, leaf if isinstance(leaf, View) else unreadable)


def _decoded(block: np.ndarray) -> np.ndarray:
    texts = [_text(item) for item in block.flat]
    return np.array(texts, _STRINGS.carrier).reshape(block.shape)


def _offset(dataset: Any) -> int | None:
    """Where the values start in the file, if they are contiguous and in NumPy's representation."""
    plain = dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True)
    written = dataset.nbytes and dataset.id.get_storage_size() == dataset.nbytes
    return dataset.id.get_offset() if plain and written else None


class _Dataset(View):
    """A dataset that must be read through `h5py`, such as a compressed one.

    The file is opened anew for each block, so the view holds no handle and can be pickled.
    """

    def __init__(
        self, source: Source, dataset: Any, fields: tuple[str, ...], dtype: DType, shape: Shape
    ) -> None:
        super().__init__(dtype, shape)
        self.source, self.name, self.fields = source, dataset.name, fields
        self.rank = len(dataset.shape)
        self.chunks = dataset.chunks
        self.sequential = True  # h5py runs under one lock.

    def _read(self, dataset: Any, box: Box) -> np.ndarray:
        if self.fields:
            dataset = dataset.fields([self.fields[0]])
        block = dataset[box[: self.rank] or ...]
        for name in self.fields:
            block = block[name]
        within: Any = (..., *box[self.rank :])  # A field can itself be an array.
        block = np.asarray(block)[within]
        if not self.dtype.native:
            return block.view(self.dtype.carrier)
        return block.astype(self.dtype.carrier, copy=False)

    def block(self, box: Box) -> np.ndarray:
        if 0 in extent(box):
            return np.empty(extent(box), self.dtype.carrier)
        with _opened(self.source) as root:
            return self._read(root[self.name], box)

    def take(self, points: Points) -> np.ndarray:
        if not self.chunks or len(points) > self.rank:
            return super().take(points)
        taken = np.empty(len(points[0]), self.dtype.carrier)
        chunk_of = np.stack(points, -1) // self.chunks
        with _opened(self.source) as root:
            dataset = root[self.name]
            for chunk in np.unique(chunk_of, axis=0):  # Each chunk is decompressed once.
                group, corner = (chunk_of == chunk).all(-1), chunk * self.chunks
                box = tuple(map(slice, corner, corner + self.chunks))
                local = tuple(i[group] - at for i, at in zip(points, corner, strict=True))
                taken[group] = self._read(dataset, box)[local]
        return taken
