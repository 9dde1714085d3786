"""`Tensor`: any framework's array, with a name for each dimension."""

from typing import Any, Self

from tensormatch.core.names import Names, parse_names
from tensormatch.core.view import View
from tensormatch.tensor.base import TensorBase


class Tensor(TensorBase):
    __slots__ = ()

    def __init__(self, array: Any, names: Any = None) -> None:
        if isinstance(array, TensorBase):
            array, names = array._data, array._names if names is None else names
        self._data = array
        if names is None and isinstance(array, View):
            self._names = array.names
        else:
            self._names = parse_names(names, len(array.shape))

    @property
    def names(self) -> Names:
        return self._names

    def to_layout(self, layout: Any) -> Self:
        from tensormatch.tensor import blocked

        return type(self)(blocked.to_layout(self, layout))

    @classmethod
    def from_storage(
        cls, raw: Any, *, shape: Any, layout: Any, names: Any = None, dtype: Any = None
    ) -> Self:
        from tensormatch.tensor import blocked

        return cls(blocked.from_storage(raw, shape, layout, names, dtype))

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype}, names={self._names})"
