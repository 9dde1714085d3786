"""The rules on Python's floats: for one value, a tenth of the time that an array takes."""

import math
import struct
from functools import cache
from typing import Any

from tensormatch.engine.plan import Limits, Traits
from tensormatch.engine.specialize import port

_FLOAT, _BITS = struct.Struct("d"), struct.Struct("q")
_PRIMITIVES = {
    "where": lambda condition, yes, no: yes if condition else no,
    "sqrt": math.sqrt,
    "to_bits": lambda x: _BITS.unpack(_FLOAT.pack(x))[0],
    "from_bits": lambda bits: _FLOAT.unpack(_BITS.pack(bits))[0],
}


def matches(traits: Traits, limits: Limits, *numbers: float) -> bool:
    """The exact verdict on the four floats that `rules` takes. Not for a bitwise test."""
    settle, judge = _ported(traits)
    a, a2, e, e2, agree, _ = settle(*numbers, limits.equal_nan)
    return agree and judge(a, a2, e, e2, False, limits.rtol, limits.atol, limits.max_ulp)[0]


@cache
def _ported(traits: Traits) -> tuple[Any, Any]:
    rules = port(traits.constants() | _PRIMITIVES)
    return rules["settle"], rules["judge"]
