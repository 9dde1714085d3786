"""What a mistyped key or file name may have meant, in words that end an error's message."""

import os
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

_SIMILAR = 0.8
"""How alike two file names must be. Unrelated ones often share a long suffix."""


def nearest_key(key: str, known: Iterable[str]) -> str:
    """``; the nearest is 'x'``, or nothing if none of the ``known`` keys is like ``key``."""
    close = get_close_matches(key, known, 1)
    return f"; the nearest is {close[0]!r}" if close else ""


def nearest_file(path: str) -> str:
    """``; did you mean 'x'?``, if a missing ``path`` exists once one of its names is respelled."""
    parts = Path(path).parts
    depth = next((n for n in range(len(parts)) if not os.path.lexists(Path(*parts[: n + 1]))), None)
    if depth is None:
        return ""
    folder = Path(*parts[:depth])
    try:
        names = os.listdir(folder)
    except (OSError, ValueError):
        return ""
    stems = [name for name in names if name.startswith(f"{parts[depth]}.")]
    for name in sorted(stems) + get_close_matches(parts[depth], names, cutoff=_SIMILAR):
        if os.path.exists(meant := Path(folder, name, *parts[depth + 1 :])):
            return f"; did you mean {str(meant)!r}?"
    return ""
