"""Functions on Tensors, spelled as in PyTorch. They also take plain arrays, as unnamed ones.

>>> from tensormatch import named
>>> named.sum(named.ones(N=2, C=3), "C")
Tensor([3., 3.], shape=(2,), dtype=float32, names=('N',))
"""

from tensormatch.tensor.creation import (
    empty,
    empty_like,
    full,
    full_like,
    ones,
    ones_like,
    rand,
    rand_like,
    randn,
    randn_like,
    tensor,
    zeros,
    zeros_like,
)
from tensormatch.tensor.meta import TensorMeta
from tensormatch.tensor.ops import methods, table
from tensormatch.tensor.tensor import Tensor
from tensormatch.tensor.vmap import vmap

_FUNCTIONS = {
    name: methods.function(name, Tensor, __name__)
    for name in table.OPS
    if name not in table.ONLY_METHODS
} | {name: methods.forwarding(name, Tensor, __name__) for name in table.FORWARDED}
globals().update(_FUNCTIONS)

__all__ = [
    "Tensor", "TensorMeta", "empty", "empty_like", "full", "full_like", "ones", "ones_like", "rand",
    "rand_like", "randn", "randn_like", "tensor", "vmap", "zeros", "zeros_like",
]  # fmt: skip
__all__ += list(_FUNCTIONS)
