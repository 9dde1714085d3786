"""The form that ``HuggingFaceStorageWriter`` saves: safetensors files of each rank's chunks.

Their headers say where each chunk starts. Nothing states a tensor's shape, so that is the least
that holds its chunks. Nor is the number of ranks stated, so only a comparison can notice that the
last ones are lost.
"""

from collections import defaultdict

from tensormatch.core.assembled import Piece
from tensormatch.formats import safetensors_files
from tensormatch.formats.contents import Contents, parse_json
from tensormatch.formats.distributed.chunks import assembled
from tensormatch.formats.folders.tree import add_entries
from tensormatch.formats.io.views import checked_shape
from tensormatch.formats.location import Location
from tensormatch.formats.table import rank_shards

_OFFSETS = "DCP_SHARDING_INFO"


def read(folder: Location) -> Contents:
    contents = Contents("distributed checkpoint", folder.label)
    names = rank_shards(folder)
    contents.metadata["last_shard"] = max(names)
    chunks: dict[str, list[Piece]] = defaultdict(list)
    for shard in map(folder.child, names):
        found = safetensors_files.read(shard)
        if _OFFSETS not in found.metadata:
            raise shard.error(f"its header lacks {_OFFSETS}, which places its chunks")
        places = parse_json(shard.file, found.metadata[_OFFSETS], _OFFSETS)
        with shard.parsing(_OFFSETS):
            for key, view in found.views.items():
                origin = checked_shape(shard.file, key, places[key]["saved_offsets"])
                chunks[key].append(Piece(origin, view))
    for key, pieces in chunks.items():
        filled = [piece for piece in pieces if piece.view.size] or pieces
        ends = [map(int.__add__, origin, view.shape) for origin, view in filled]
        shape = checked_shape(shard.file, key, [max(along) for along in zip(*ends, strict=False)])
        contents.add(key, assembled(folder, key, pieces[0].view.dtype, shape, pieces))
    return add_entries(contents, folder, [name for name in folder.names if name not in names])
