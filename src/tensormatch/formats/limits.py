"""Limits on what a file may declare. Each is well above anything real."""

from tensormatch.formats.io.source import Labeled, Source

HEADER_BYTES = 100_000_000
"""A header, index or pickle that has to be parsed whole. This is also safetensors' own limit."""
NESTING = 100
"""Levels of containers, groups, subgraphs or folders."""
ENTRIES = 2_000_000
"""Tensors and other objects in a file, each counted as often as it is referred to."""
PICKLE_MEMORY = 1 << 29
"""Bytes of Python objects that a pickle builds: about 200,000 tensors, or 16M plain numbers."""
JSON_VALUES = 3_000_000
"""Values in a header or index, counted before it is parsed. A tensor's entry has about eight."""
YAML_BYTES = 1 << 20
"""A YAML file, which takes far longer to parse than JSON."""
KEY_PARTS = 256
"""Dotted parts of a key."""
RANK = 32
"""Dimensions of a tensor."""


def require_small(source: Source, size: int, what: str) -> None:
    if size > HEADER_BYTES:
        raise source.error(f"{what} takes {size:,} bytes; the limit is {HEADER_BYTES:,}")


def require_shallow(source: Labeled, depth: int) -> None:
    if depth > NESTING:
        raise source.error(f"its nesting is deeper than the limit of {NESTING} levels")


def require_short(source: Labeled, key: str) -> None:
    if (parts := key.count(".") + 1) > KEY_PARTS:
        raise source.error(f"the key {key[:40]!r}... has {parts:,} parts; the limit is {KEY_PARTS}")
