"""Runs NumPy code in a wider float type, as far as the casts of its arrays go."""

from typing import Any

import numpy as np

from tensormatch.core.dtypes import dtype_of
from tensormatch.core.errors import Error


class WideArray(np.ndarray):
    """An array that keeps its width when it, or a result of it, is cast to a narrower float.

    Float8 is left alone. ``np.asarray(x, np.float32)`` and ``np.zeros(n, np.float32)`` do not ask
    any array, so they still round.
    """

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        return super().astype(self._widened(dtype), *args, **kwargs)

    def view(self, *args: Any, **kwargs: Any) -> Any:
        """Code that reads a float's bits as 32-bit integers expects those of a float32."""
        wanted = kwargs.get("dtype", args[0] if args else None)
        if self.dtype == np.float64 and any(wanted == each for each in (np.int32, np.uint32)):
            return np.asarray(self, np.float32).view(wanted).view(WideArray)
        return super().view(*args, **kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        given = kwargs.get("out")
        if given is not None:
            kwargs["out"] = tuple(map(_plain, given))
        if "where" in kwargs:
            kwargs["where"] = _plain(kwargs["where"])
        result = getattr(ufunc, method)(*map(_plain, args), **self._with_wide_dtype(kwargs))
        if given is not None:
            return given[0] if len(given) == 1 else given
        return _wrapped(result)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = super().__array_function__(func, types, args, self._with_wide_dtype(kwargs))
        return _wrapped(result)

    def _with_wide_dtype(self, kwargs: Any) -> Any:
        if kwargs.get("dtype") is None:
            return kwargs
        return {**kwargs, "dtype": self._widened(kwargs["dtype"])}

    def _widened(self, dtype: Any) -> Any:
        try:
            wanted = dtype_of(np.dtype(dtype))
        except (Error, TypeError):
            return dtype
        if wanted.kind != "float" or not 16 <= wanted.bits < 64:
            return dtype
        return np.float64 if self.dtype != np.float32 else np.float32


def _plain(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, WideArray) else value


def _wrapped(result: Any) -> Any:
    if type(result) is tuple:
        return tuple(map(_wrapped, result))
    return result.view(WideArray) if type(result) is np.ndarray else result
