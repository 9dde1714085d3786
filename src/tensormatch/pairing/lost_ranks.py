"""Notices that distributed safetensors have lost their last ranks' files.

They state neither the tensors' shapes nor the number of ranks, so only the other side can tell.
"""

from typing import TYPE_CHECKING

from tensormatch.backends.containers import Leaves
from tensormatch.core.boxes import Shape
from tensormatch.core.errors import Error
from tensormatch.core.paths import joined
from tensormatch.core.view import View
from tensormatch.pairing.selection import Selection

if TYPE_CHECKING:
    from tensormatch.tensor.tensor_map import TensorMap


def require_all_ranks(file: "TensorMap", root: str, other: Leaves, selection: Selection) -> None:
    """Raise an `Error` if most matrices of the ``file`` at ``root`` end before the other side's."""
    if file.metadata.get("format") != "distributed checkpoint" or "last_shard" not in file.metadata:
        return
    shapes = {}
    for key, view in file.views().items():
        partner = other.get(path := joined(root, key))
        if isinstance(partner, View) and len(view.shape) > 1 and selection.selects(path):
            shapes[key] = view.shape, partner.shape
    short = [key for key, pair in shapes.items() if _ends_early(*pair)]
    if 2 * len(short) > len(shapes):
        own, whole = map(list, shapes[short[0]])
        raise Error(
            f"{file.metadata['path']}: chunks seem to be missing, since most of its tensors end "
            f"early, such as {short[0]!r} at {own} of {whole}; were there more files after "
            f"{file.metadata['last_shard']!r}?"
        )


def _ends_early(shape: Shape, whole: Shape) -> bool:
    """Whether ``shape`` is ``whole``, cut short along one axis."""
    gaps = [full - size for size, full in zip(shape, whole, strict=False) if size != full]
    return len(shape) == len(whole) and len(gaps) == 1 and gaps[0] > 0
