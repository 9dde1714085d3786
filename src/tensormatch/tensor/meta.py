"""The metaclass of `Tensor`, and the contracts that subscripting it gives."""

from typing import Any

from tensormatch.core.dtypes import dtype_of
from tensormatch.core.errors import Error
from tensormatch.core.names import ArgumentError, distinct, parse_name
from tensormatch.tensor.interop import pytrees
from tensormatch.tensor.name_rules import around_ellipsis

_Term = tuple[str | None, int | None]
"""What one dimension must have: a name, a size, both or neither."""


class TensorMeta(type):
    """The metaclass of `Tensor`. It registers each subclass as a pytree, and builds contracts.

    >>> import tensormatch as tm
    >>> class Image(tm.Tensor): ...
    >>> isinstance(Image([[0.0]], "H W"), Image["H W"])
    True
    """

    def __init__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        pytrees.register(cls)

    def __getitem__(cls, key: Any) -> type:
        """Build a contract for `isinstance`, such as ``Tensor["N C=3 H W", "float32"]``.

        ``*`` is any one dimension, a bare number any of that size, and ``...`` any number of them.
        Several dtypes after the dimensions are alternatives.

        >>> import tensormatch as tm
        >>> isinstance(tm.named.zeros(N=2, C=3), tm.Tensor["... C=3", "float32"])
        True
        """
        dims, *dtypes = key if isinstance(key, tuple) and key else (key,)
        if dims is not ... and not isinstance(dims, str):
            raise ArgumentError(f"a contract starts with a string such as 'N C=3', not {dims!r}")
        before, after = around_ellipsis([dims])
        terms = [_term(word) for word in (*before, *(after or ()))]
        distinct(tuple([name for name, _ in terms]))
        fields = {
            "base": cls,
            "terms": terms,
            "gap": None if after is None else len(before),
            "dtypes": [dtype_of(dtype) for dtype in dtypes],
        }
        return _Contract(f"{cls.__name__}[{', '.join(map(repr, [dims, *dtypes]))}]", (), fields)


class _Contract(type):
    base: Any
    terms: list[_Term]
    gap: int | None
    dtypes: list[Any]

    def __instancecheck__(cls, value: Any) -> bool:
        if not isinstance(value, cls.base) or (cls.dtypes and value.dtype not in cls.dtypes):
            return False
        dims = list(zip(value.names, value.shape, strict=True))
        if cls.gap is not None:
            del dims[cls.gap : cls.gap + max(len(dims) - len(cls.terms), 0)]
        return len(dims) == len(cls.terms) and all(
            name in (None, dim[0]) and size in (None, dim[1])
            for (name, size), dim in zip(cls.terms, dims, strict=True)
        )

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        raise ArgumentError(f"{cls!r} is a contract for isinstance; call {cls.base.__name__}(...)")

    def __repr__(cls) -> str:
        return cls.__name__


def _term(word: str) -> _Term:
    name, equals, size = ("*", "=", word) if word.isdecimal() else word.partition("=")
    if equals and not size.isdecimal():
        raise Error(f"{word!r} in a contract needs a whole number after '='")
    return parse_name(name), int(size) if equals else None
