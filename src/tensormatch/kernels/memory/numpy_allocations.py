"""Poisons the arrays that a NumPy kernel allocates, through NumPy's memory handlers (NEP 49).

A handler reaches compiled extensions too, and belongs to one thread. A patch of ``np.empty`` would
do neither, and Numba could not compile a call to it.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from tensormatch.kernels.memory.guarded import Filler

_BYTES: dict[Filler, int] = {"nan": 0xFF, "inf": 0x7F, "zero": 0}
"""The first makes NaN and -1. The second makes huge numbers."""
_SET_HANDLER, _DEFAULT_HANDLER = 304, 306
"""Places in the table of NumPy's C API."""
_CAPSULE_NAME = b"mem_handler"
_Malloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


class _Handler(ctypes.Structure):
    """NumPy's ``PyDataMem_Handler``."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        *((name, ctypes.c_void_p) for name in ("context", "malloc", "calloc", "realloc", "free")),
    )


@contextmanager
def poisoned_allocations(filler: Filler) -> Iterator[None]:
    """Fill each new array that NumPy would leave uninitialized."""
    set_handler = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(_api()[_SET_HANDLER])
    former = set_handler(_handler(_BYTES[filler]))
    try:
        yield
    finally:
        set_handler(former)


@cache
def _api() -> Any:
    capsule = vars(np._core._multiarray_umath)["_ARRAY_API"]  # type: ignore[attr-defined]
    return ctypes.cast(_address_in(capsule, None), ctypes.POINTER(ctypes.c_void_p))


@cache
def _handler(byte: int) -> Any:
    """A capsule with the default handler, whose ``malloc`` also fills the memory."""
    default = ctypes.py_object.from_address(_api()[_DEFAULT_HANDLER]).value
    handler = _Handler.from_buffer_copy(_Handler.from_address(_address_in(default, _CAPSULE_NAME)))
    malloc = _Malloc(handler.malloc)

    def malloc_and_fill(context: int | None, size: int) -> int | None:
        address = malloc(context, size)
        return address and ctypes.memset(address, byte, size)

    filling_malloc = _Malloc(malloc_and_fill)
    handler.malloc = ctypes.cast(filling_malloc, ctypes.c_void_p)
    # Arrays use their handler until they are freed, which may be after this module is.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((handler, filling_malloc, _CAPSULE_NAME)))
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return new(("PyCapsule_New", ctypes.pythonapi))(ctypes.addressof(handler), _CAPSULE_NAME, None)


def _address_in(capsule: Any, name: bytes | None) -> int:
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
