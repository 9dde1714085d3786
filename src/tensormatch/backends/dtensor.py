"""PyTorch's `DTensor`: a tensor whose shards lie in several processes."""

from typing import Any, NoReturn

from tensormatch.backends.torch_tensors import tensor_view
from tensormatch.core.boxes import Box
from tensormatch.core.errors import Error
from tensormatch.core.view import View


class ShardedView(View):
    sharded = True

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor.detach()
        local = tensor_view(self.tensor.to_local())
        if local is None or local.shape != tuple(self.tensor.to_local().shape):
            raise Error(f"a DTensor of {tensor.dtype} cannot be compared")
        super().__init__(local.dtype, tuple(tensor.shape))
        self.device = local.device

    @property
    def strides(self) -> tuple[int, ...]:
        return self.tensor.stride()

    def block(self, box: Box) -> NoReturn:
        raise Error("a DTensor can only be compared; to read it, call its full_tensor()")
