"""JAX's arrays inside a `Tensor`, and Tensors inside JAX's transformations.

`Tensor` has no ``__jax_array__`` on purpose: JAX would unwrap it silently, and lose the names.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tensormatch.core.boxes import Shape, row_major_strides
from tensormatch.core.dtypes import DType
from tensormatch.core.errors import Error
from tensormatch.tensor.base import TensorBase, assemble
from tensormatch.tensor.frameworks import BY_NAME, Framework, Placement
from tensormatch.tensor.interop import pytrees
from tensormatch.tensor.ops.dispatch import data_of


class _Jax(Framework):
    name = "jax"
    xp = jnp

    def extend(self) -> None:
        _allow_tensors_as_losses()

    def writable(self, data: Any) -> Any:
        raise Error(
            "JAX arrays are immutable, so in-place operations and out= are refused; "
            "write x = x + y in place of x += y or x.add_(y)"
        )

    def dtype_of(self, data: Any) -> DType:
        if isinstance(data.dtype, np.dtype):
            return super().dtype_of(data)
        return DType(str(data.dtype), "other", data.dtype.itemsize * 8)  # Random keys.

    def strides(self, data: Any) -> tuple[int, ...]:
        return row_major_strides(data.shape)

    def placement(self, data: Any) -> Placement:
        if _is_traced(data):
            return "host" if jax.default_backend() == "cpu" else "device"
        if data.sharding.memory_kind == "pinned_host":
            return "pinned"
        return "host" if all(device.platform == "cpu" for device in data.devices()) else "device"

    def address(self, data: Any) -> int | None:
        return None if _is_traced(data) or len(data.devices()) > 1 else data.unsafe_buffer_pointer()

    def move(self, array: Any, device: Any) -> Any:
        if device is not None and not hasattr(device, "platform"):
            platform, _, index = str(device).partition(":")
            try:
                device = jax.devices(platform)[int(index or 0)]
            except (IndexError, RuntimeError, ValueError) as error:
                raise Error(f"JAX has no device {device!r}") from error
        return (
            array
            if device is None and isinstance(array, jax.Array)
            else jax.device_put(array, device)
        )

    def from_numpy(self, array: np.ndarray, device: Any = None) -> Any:
        _check_width(array.dtype)
        return self.move(jnp.array(array), device)

    def create(self, kind: str, shape: Shape, dtype: DType, device: Any, generator: Any) -> Any:
        _check_width(self.dtype(dtype))
        return super().create(kind, shape, dtype, device, generator)

    def draw(self, distribution: str, parameters: Any, shape: Shape, generator: Any) -> Any:
        if isinstance(generator, jax.Array):
            return getattr(jax.random, distribution.removeprefix("standard_"))(generator, shape)
        if _is_traced(jnp.add(0, 0)):
            raise Error(
                "under jit, every call would repeat the same random values; "
                "pass a JAX key as generator="
            )
        return jnp.asarray(super().draw(distribution, parameters, shape, generator))

    def vmap(self, function: Callable[..., list[Any]], arrays: list[Any]) -> list[Any]:
        return jax.vmap(function)(*arrays)


def _is_traced(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer)


def _check_width(dtype: np.dtype) -> None:
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise Error(f"JAX would narrow {dtype} silently; enable jax_enable_x64 to keep it")


def register(cls: type) -> None:
    key = jax.tree_util.GetAttrKey("array")
    jax.tree_util.register_pytree_with_keys(
        cls,
        lambda tensor: ([(key, pytrees.leaf(tensor))], pytrees.context(tensor)),
        lambda names, leaves: pytrees.rebuild(cls, leaves, names),
        lambda tensor: ([pytrees.leaf(tensor)], pytrees.context(tensor)),
    )


@functools.cache
def _allow_tensors_as_losses() -> None:
    """Patch `jax.grad`, which accepts only a bare scalar as the loss, to accept a Tensor too.

    If a release moves these two functions, JAX refuses such a loss as it would without them.
    """
    api: Any = sys.modules.get("jax._src.api")
    lax: Any = sys.modules.get("jax._src.lax.lax")
    if hasattr(api, "_check_scalar") and hasattr(lax, "_one_vjp"):
        check, seed = api._check_scalar, lax._one_vjp

        def seed_inside(loss: Any, *args: Any, **kwargs: Any) -> Any:
            one = seed(data_of(loss), *args, **kwargs)
            return assemble(type(loss), one, ()) if isinstance(loss, TensorBase) else one

        api._check_scalar = lambda loss, *args, **kwargs: check(data_of(loss), *args, **kwargs)
        lax._one_vjp = seed_inside


BY_NAME["jax"] = _Jax()
