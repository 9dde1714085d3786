"""Follows the flow of data through PyTorch's operations, from tensors to those made of them."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tensormatch.kernels.running.torch_widening import EagerMode
from tensormatch.models.runtimes.torch_calls import is_dense

CHOOSING = {"topk", "argmax", "max", "sort"}
"""The operations that choose by scores. The last of their results holds the indices."""


class Tag(NamedTuple):
    sources: frozenset[Any]
    """The marks of the nearest marked tensors from which the memory was computed."""
    own: Any = None
    """Its own mark, if it has not changed since it got one."""


UNTAGGED = Tag(frozenset())


class Flow(EagerMode):
    """Tags belong to memory, so all views of a tensor share one."""

    def __init__(self) -> None:
        super().__init__()
        self.tags: WeakKeyDictionary[torch.UntypedStorage, Tag] = WeakKeyDictionary()

    def tag_of(self, tensor: Tensor) -> Tag:
        tag = self.tags.get(tensor.untyped_storage(), UNTAGGED)
        return tag if tag.own is None or _is_whole(tensor) else Tag(tag.sources)

    def mark(self, tensor: Tensor, mark: Any) -> None:
        """What is computed from ``tensor`` from now on has ``mark`` in place of its sources."""
        if _is_whole(tensor):
            self.tags[tensor.untyped_storage()] = Tag(frozenset([mark]), mark)
        else:
            self.add(tensor, [mark])

    def add(self, tensor: Tensor, marks: Iterable[Any]) -> None:
        self.tags[tensor.untyped_storage()] = Tag(self.tag_of(tensor).sources.union(marks))

    def compute(self, func: Any, args: Any, kwargs: Any, sources: frozenset[Any]) -> Any:
        """Run an operation that is not a view. A subclass may watch it, or change it."""
        return func(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = list(dense_in((*args, *kwargs.values())))
        if getattr(func, "is_view", False) or func is torch.ops.aten._unsafe_view.default:
            result = func(*args, **kwargs)
            if isinstance(result, Tensor) and operands and is_dense(result):
                # Under inference mode, `reshape` and `to` arrive whole, and may copy.
                self.tags.setdefault(result.untyped_storage(), self.tag_of(operands[0]))
            return result
        tags = (self.tags.get(tensor.untyped_storage(), UNTAGGED) for tensor in operands)
        sources = frozenset().union(*(tag.sources for tag in tags))
        result = self.compute(func, args, kwargs, sources)
        if sources:
            for tensor in dense_in([result]):
                self.add(tensor, sources)
        return result


def dense_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            if is_dense(value):
                yield value
        elif isinstance(value, list | tuple):
            yield from dense_in(value)


def name_of(func: Any) -> str:
    """An operation's name, without its namespace and overload."""
    return str(func.__name__).partition(".")[0]


def chosen_by(func: Any, args: Any, result: Any) -> Tensor | None:
    """The indices, if this operation chose them by float scores."""
    if name_of(func) not in CHOOSING or not args[0].is_floating_point():
        return None
    indices = result[-1] if isinstance(result, tuple) else result
    return indices if indices.dtype is torch.int64 and is_dense(indices) else None


def _is_whole(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()
