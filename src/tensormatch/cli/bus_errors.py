"""Ends the command with a message if a file is cut short while its pages are mapped.

Touching such a page raises SIGBUS in the thread that reads it. A handler of Python's own would run
too late: the thread would fault again at once, and for ever.
"""

import ctypes
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from tensormatch.cli.terminal import TROUBLE

_MESSAGE = b"tensormatch: a file has changed, or its disk has failed, while it was being read\n"


@ctypes.CFUNCTYPE(None, ctypes.c_int)  # type: ignore[untyped-decorator]
def _exit_in_trouble(number: int) -> None:
    os.write(2, _MESSAGE)
    os._exit(TROUBLE)


@contextmanager
def exiting_on_bus_error() -> Iterator[None]:
    """Windows has no such signal, since it refuses to cut a mapped file."""
    if not hasattr(signal, "SIGBUS"):
        yield
        return
    install = ctypes.CDLL(None).signal
    install.argtypes, install.restype = (ctypes.c_int, ctypes.c_void_p), ctypes.c_void_p
    previous = install(signal.SIGBUS, ctypes.cast(_exit_in_trouble, ctypes.c_void_p))
    try:
        yield
    finally:
        install(signal.SIGBUS, previous)
