"""Checkpoints that are spread over several files."""

from typing import Any

from tensormatch.formats import manifest
from tensormatch.formats.contents import Contents, read_json
from tensormatch.formats.io.companions import companion, numbered_names
from tensormatch.formats.io.source import File
from tensormatch.formats.location import Location
from tensormatch.formats.table import RAW, TEXT, recognize


def read_index(location: Location) -> Contents:
    """Read the tensors that an ``index.json`` lists, each from the shard that it names.

    A stale copy of a tensor in another shard is ignored. A tensor that the index omits is
    included, because loaders read whole shards and it would reach the model.
    """
    index = location.file
    shard_of = _weight_map(index)
    if isinstance(shard_of, dict) and (files := _keras_shards(shard_of)):
        return _read_all(index, files)
    if not isinstance(shard_of, dict) or not manifest.maps_to(shard_of, str):
        raise index.error("the index has no weight_map from names to files")
    contents = Contents("safetensors", index.label)
    shards = {name: _read_shard(contents, index, name) for name in dict.fromkeys(shard_of.values())}
    for key, name in shard_of.items():
        if key not in shards[name].views:
            raise index.error(f"{key!r} is missing from its shard {name!r}")
        contents.add(key, shards[name].views[key])
    for shard in shards.values():
        shard.views = {key: view for key, view in shard.views.items() if key not in shard_of}
        contents.merge(shard)
    return contents


def lists_only(index: File, name: str) -> bool:
    """Whether an index just describes one whole file, as MLX writes it."""
    shard_of = _weight_map(index)
    return isinstance(shard_of, dict) and {*map(str, shard_of.values())} == {name}


def _weight_map(index: File) -> Any:
    return read_json(index, "the index").get("weight_map")


def read_numbered(shard: File) -> Contents:
    """Read all the shards that the name of ``shard`` implies, where there is no index."""
    return _read_all(shard, numbered_names(shard))


def _keras_shards(shard_of: dict[str, Any]) -> list[str]:
    """The files, if Keras wrote the index. It maps each layer to one or to a list of several."""
    lists = [names if isinstance(names, list) else [names] for names in shard_of.values()]
    files = [str(name) for names in lists for name in names]
    return [*dict.fromkeys(files)] if all(name.endswith(".weights.h5") for name in files) else []


def _read_all(referrer: File, names: list[str]) -> Contents:
    contents = Contents("safetensors", referrer.label)
    for name in names:
        contents.merge(_read_shard(contents, referrer, name))
    return contents


def _read_shard(whole: Contents, referrer: File, name: str) -> Contents:
    """Read one shard, and record its format, metadata and path in ``whole``."""
    file = companion(referrer, name, "the shard")
    location = Location.of_file(file)
    format = recognize(location)
    if format in (RAW, TEXT) or format.name == "index":
        raise file.error("this shard is in no known format")
    shard = format.read(location)
    whole.format = shard.format
    whole.metadata = shard.metadata | whole.metadata
    whole.companions.add(file.path)
    return shard
