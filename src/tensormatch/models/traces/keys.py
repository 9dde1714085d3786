"""How a recording names its tensors: ``fc``, ``fc#2`` for a second call, ``attn:0`` for a part."""

from typing import NamedTuple
from urllib.parse import unquote

from tensormatch.core.errors import Error

INPUT = "<input>"
"""The part that holds a call's first argument."""


class Key(NamedTuple):
    module: str
    """The module's path. The whole model's is empty."""
    call: int = 1
    part: str = ""
    """The path within a tuple or dict that the module returned."""

    def __str__(self) -> str:
        module = self.module.replace("%", "%25").replace("#", "%23").replace(":", "%3A")
        call = f"#{self.call}" if self.call > 1 else ""
        return f"{module}{call}:{self.part}" if self.part else module + call

    @classmethod
    def parse(cls, text: str) -> "Key":
        called, _, part = text.partition(":")
        module, _, call = called.partition("#")
        if call and not call.isdecimal():
            raise Error(f"{text!r} is not the key of a recording")
        return cls(unquote(module), int(call or 1), part)

    @property
    def spellings(self) -> list[str]:
        """What a glob may match: a module, one call, one part, or the name of a final output."""
        return [self.module or self.part, str(self._replace(part="")), str(self)]


def lineage(module: str) -> list[str]:
    """The paths from the whole model's down to this one."""
    steps = module.split(".") if module else []
    return [".".join(steps[:depth]) for depth in range(len(steps) + 1)]


def encloses(outer: str, inner: str, *, strictly: bool = False) -> bool:
    """Whether the module ``inner`` lies within ``outer``."""
    return not strictly if outer == inner else not outer or inner.startswith(f"{outer}.")
