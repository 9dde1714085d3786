"""Mapping a function over a dimension that is given by name."""

from collections.abc import Callable
from typing import Any

from tensormatch.core.errors import Error
from tensormatch.tensor.base import TensorBase, assemble
from tensormatch.tensor.frameworks import framework_named
from tensormatch.tensor.name_rules import spliced, without
from tensormatch.tensor.tensor import Tensor


def vmap(function: Callable[..., Any], dim: str) -> Callable[..., Any]:
    """Map a function over a dimension that is given by name.

    PyTorch and JAX use their own ``vmap``, and NumPy loops.

    Args:
        function: Takes the arguments without ``dim``, and returns arrays or Tensors. Tuples, lists
            and dicts are searched for them, in both the arguments and the result.
        dim: The name to map over. Arguments that lack it are passed whole.

    Returns:
        A function whose results have ``dim`` as their first dimension.

    >>> from tensormatch import named
    >>> named.vmap(lambda row: row.sum("C"), "N")(named.ones(C=3, N=2))
    Tensor([3., 3.], shape=(2,), dtype=float32, names=('N',))
    """

    def mapped(*args: Any, **kwargs: Any) -> Any:
        def has_dim(value: Any) -> bool:
            return isinstance(value, TensorBase) and dim in value._names

        batched = [value for value in _leaves((args, kwargs)) if has_dim(value)]
        sizes = sorted({value.size(dim) for value in batched})
        if len(sizes) != 1:
            problem = f"has the different sizes {sizes} in" if sizes else "not found in any of"
            raise Error(f"Name {dim!r} {problem} the arguments")
        returned: list[Any] = []

        def one(*arrays: Any) -> list[Any]:
            """Call ``function`` on one slice. Only plain arrays cross the framework's ``vmap``."""
            parts = iter(arrays)

            def part(value: Any) -> Any:
                if not has_dim(value):
                    return value
                rest = without(value.names, [value.names.index(dim)])
                return assemble(type(value), next(parts), rest)

            inner_args, inner_kwargs = _mapped(part, (args, kwargs))
            result = _mapped(_as_tensor, function(*inner_args, **inner_kwargs))
            returned[:] = [result]
            return [value.array for value in _leaves(result)]

        arrays = [value.movedim(dim, 0).array for value in batched]
        backends = [value.backend for value in batched]
        backend = "jax" if "jax" in backends else backends[0]  # JAX takes NumPy's arrays too.
        results = iter(framework_named(backend).vmap(one, arrays))
        return _mapped(
            lambda value: assemble(type(value), next(results), spliced(value.names, 0, 0, [dim])),
            returned[0],
        )

    return mapped


def _as_tensor(value: Any) -> Any:
    return value if isinstance(value, TensorBase) else Tensor(value)


def _mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _mapped(change, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        items = [_mapped(change, value) for value in tree]
        return getattr(type(tree), "_make", type(tree))(items)
    return None if tree is None else change(tree)


def _leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    _mapped(found.append, tree)
    return found
