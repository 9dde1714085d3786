"""Notices which tensors a PyTorch function takes from around it, such as a module's weights."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from tensormatch.kernels.running.torch_widening import uncompiled


@contextmanager
def noting_reads(lender: nn.Module, inputs: Iterable[Tensor], read: set[Tensor]) -> Iterator[None]:
    """Add to ``read`` each tensor that the code uses, and that it neither got nor made.

    A weight also counts if it is only looked up, as in ``norm.bias``.
    """

    class Table(dict[str, Tensor | None]):
        def __getitem__(self, name: str) -> Tensor | None:
            if (weight := super().__getitem__(name)) is not None:
                read.add(weight)
            return weight

    with ExitStack() as stack:
        for module in lender.modules():
            attributes: dict[str, Any] = vars(module)
            for key in ("_parameters", "_buffers"):
                if isinstance(table := attributes.get(key), dict):
                    stack.callback(attributes.__setitem__, key, table)
                    attributes[key] = noting = Table(table)
                    stack.callback(table.update, noting)  # The code may register more.
        with uncompiled(), _NotingOperands(inputs, read):
            yield


class _NotingOperands(TorchFunctionMode):  # type: ignore[misc]
    """It also sees ``data_ptr()``, which is how Triton takes a tensor."""

    def __init__(self, inputs: Iterable[Tensor], read: set[Tensor]) -> None:
        super().__init__()
        self._read = read
        self._own = WeakTensorKeyDictionary(dict.fromkeys(inputs))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._read.update(each for each in _tensors((args, kwargs)) if each not in self._own)
        result = func(*args, **(kwargs or {}))
        self._own.update(dict.fromkeys(_tensors(result)))
        return result


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]
