"""Checkpoints that are spread over several files."""

import os
import re

from tensormatch.formats import manifest
from tensormatch.formats.contents import Contents, companion, parse_json, read_whole
from tensormatch.formats.io.source import File
from tensormatch.formats.table import format_of, read_file

NUMBERED = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5,6})(?P<suffix>\.\w+)")


def read_index(index: File) -> Contents:
    """The tensors that an index lists, each from the shard that it names.

    A shard's stale copy of a tensor is passed over. A tensor that the index omits is included:
    loaders read whole shards, so it would reach the model.
    """
    homes = parse_json(index, read_whole(index, "the index"), "the index").get("weight_map")
    if not isinstance(homes, dict) or not manifest.maps_to(homes, str):
        raise index.error("the index has no weight_map from names to files")
    contents = Contents("safetensors", index.label)
    shards = {name: _read_shard(contents, index, name) for name in dict.fromkeys(homes.values())}
    for key, name in homes.items():
        if key not in shards[name].views:
            raise index.error(f"{key!r} is missing from its shard {name!r}")
        contents.add(key, shards[name].views[key])
    for shard in shards.values():
        shard.views = {key: view for key, view in shard.views.items() if key not in homes}
        contents.merge(shard)
    return contents


def read_numbered(one: File) -> Contents:
    """All the shards that the name of ``one`` implies."""
    contents = Contents("safetensors", one.label)
    for name in numbered_names(one):
        contents.merge(_read_shard(contents, one, name))
    return contents


def numbered_names(one: File) -> list[str]:
    parts = NUMBERED.fullmatch(os.path.basename(one.path))
    if parts is None:
        return []
    first = min(int(parts["number"]), 1)
    # Some writers count from zero, and then give the last number in place of the count.
    numbers = range(first, int(parts["count"]) + 1)
    names = [f"{parts['stem']}-{n:05}-of-{parts['count']}{parts['suffix']}" for n in numbers]
    if not first and not os.path.lexists(os.path.join(os.path.dirname(one.path), names[-1])):
        names.pop()
    return names


def _read_shard(whole: Contents, referrer: File, name: str) -> Contents:
    file = companion(referrer, name, "the shard")
    format = format_of(file)
    if format is None or format == "index":
        raise file.error("this shard is in no known format")
    shard = read_file(file, format)
    whole.format = shard.format
    whole.metadata = shard.metadata | whole.metadata
    whole.companions.add(file.path)
    return shard
