"""Names the weights of which nothing is left but the order in which a decoder multiplies by them.

ONNX Runtime's optimizer erases the notes of PyTorch's dynamo exporter, which are the only trace of
a ``Linear`` without a bias.
"""

import re
from collections.abc import Mapping

from tensormatch.formats.onnx.weights import Constant
from tensormatch.pairing.conventions.aligned import Aligned

_CALLS = ("qkv", "q", "k", "v", "o", "gate_up", "gate", "up", "down")
"""The order in which a layer of Llama and its relatives calls its projections."""
_PROJECTION = re.compile(rf"(.*\.)?layers\.(\d+)\.\w+\.({'|'.join(_CALLS)})_proj\.weight")
_HEAD = "lm_head.weight"


def by_order_of_calls(aligned: Aligned) -> Mapping[str, str]:
    """The original's key for each nameless weight. There are none unless all the shapes fit."""
    nameless = {
        key: view.product
        for key, view in aligned.stored.items()
        if isinstance(view, Constant) and view.product is not None and key not in aligned.original
    }
    places = {
        key: (int(found[2]), _CALLS.index(found[3]))
        for key in aligned.original
        if key not in aligned.stored and (found := _PROJECTION.fullmatch(key))
    }
    wanted = sorted(places, key=places.__getitem__)
    if len(nameless) - len(wanted) not in (0, 1) or len(set(places.values())) < len(places):
        return {}
    if _HEAD in aligned.original and _HEAD not in aligned.stored:
        wanted.append(_HEAD)
    keys = dict(zip(sorted(nameless, key=nameless.__getitem__), wanted, strict=False))
    fits = (aligned.stored[a].shape == aligned.original[b].shape[::-1] for a, b in keys.items())
    return keys if all(fits) else {}
