"""How a recording names its tensors: ``fc``, ``fc#2`` for a second call, ``attn:0`` for a part."""

import re
from typing import NamedTuple
from urllib.parse import unquote

INPUT = "<input>"
"""The part that holds a call's first argument."""

_KEY = re.compile(r"(.*?)(?:#(\d+))?(?::(.*))?", re.DOTALL)


class Key(NamedTuple):
    module: str
    """The module's path. The whole model's is empty."""
    call: int = 1
    part: str = ""
    """The path within a tuple or dict that the module returned."""

    def __str__(self) -> str:
        module = re.sub("[%#:]", lambda found: f"%{ord(found[0]):X}", self.module)
        return module + f"#{self.call}" * (self.call > 1) + f":{self.part}" * bool(self.part)

    @classmethod
    def parse(cls, text: str) -> "Key":
        found = _KEY.fullmatch(text)
        assert found is not None
        return cls(unquote(found[1]), int(found[2] or 1), found[3] or "")


def lineage(module: str) -> list[str]:
    """The paths from the whole model's down to this one."""
    steps = module.split(".") if module else []
    return [".".join(steps[:depth]) for depth in range(len(steps) + 1)]
