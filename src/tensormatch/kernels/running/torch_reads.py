"""Notices which tensors a PyTorch function takes from around it, such as a module's weights."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from tensormatch.kernels.running.torch_widening import uncompiled


class Reads(NamedTuple):
    """The tensors that some code neither got nor made."""

    touched: set[Tensor]
    """Also those that it only looks up, as in ``norm.bias``, or asks for their shape or type."""
    used: set[Tensor]
    """Those whose values it is seen to take. An extension in C++ takes them unseen."""


@contextmanager
def noting_reads(lender: nn.Module, inputs: Iterable[Tensor]) -> Iterator[Reads]:
    reads = Reads(set(), set())

    class Table(dict[str, Tensor | None]):
        def __getitem__(self, name: str) -> Tensor | None:
            if (weight := super().__getitem__(name)) is not None:
                reads.touched.add(weight)
            return weight

    with ExitStack() as stack:
        for module in lender.modules():
            attributes: dict[str, Any] = vars(module)
            for key in ("_parameters", "_buffers"):
                if isinstance(table := attributes.get(key), dict):
                    stack.callback(attributes.__setitem__, key, table)
                    attributes[key] = noting = Table(table)
                    stack.callback(table.update, noting)  # The code may register more.
        with uncompiled(), _NotingOperands(inputs, reads):
            yield reads


class _NotingOperands(TorchFunctionMode):  # type: ignore[misc]
    """It also sees ``data_ptr()``, which is how Triton takes a tensor."""

    def __init__(self, inputs: Iterable[Tensor], reads: Reads) -> None:
        super().__init__()
        self._reads = reads
        self._own = WeakTensorKeyDictionary(dict.fromkeys(inputs))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        taken = [each for each in _tensors((args, kwargs)) if each not in self._own]
        self._reads.touched.update(taken)
        result = func(*args, **(kwargs or {}))
        made = _tensors(result)
        if made or func is Tensor.data_ptr:
            self._reads.used.update(taken)
        self._own.update(dict.fromkeys(each for each in made if each not in self._reads.touched))
        return result


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]
