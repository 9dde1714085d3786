"""Paths name the tensors in a container or file: keys joined with dots."""

import re
from collections.abc import Collection, Iterable
from fnmatch import translate


def joined(path: str, key: object) -> str:
    """``path`` extended by ``key``. An empty key, as a lone tensor has, adds nothing."""
    return f"{path}.{key}" if path and key != "" else path or str(key)


def attached(path: str, key: object) -> str:
    """`joined`, but a key such as ``@scale`` names something set on ``path``, and needs no dot."""
    return f"{path}{key}" if str(key).startswith("@") else joined(path, key)


def parent_of(path: str) -> str:
    """``path`` without its last key."""
    return path.rpartition(".")[0]


def last_key(path: str) -> str:
    return path.rpartition(".")[2]


def uncompiled_path(path: str) -> str:
    """A module's ``path`` without the keys under which `torch.compile` keeps what it wraps."""
    return ".".join(key for key in path.split(".") if key != "_orig_mod")


def path_pattern(path: str) -> str:
    """``path`` with ``*`` for its numbers, which is the same for like modules of every layer."""
    return re.sub(r"\d+", "*", path)


class Glob:
    """Glob patterns for paths. Each also matches as literal text, and takes in paths below."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.patterns = tuple(patterns)
        spellings = (spelled for p in self.patterns for spelled in (p, p.replace("[", "[[]")))
        choices = [translate(spelled + below) for spelled in spellings for below in ("", "[.@]*")]
        self._regex = re.compile("|".join(dict.fromkeys(choices)) or "(?!)")

    def __call__(self, path: str) -> bool:
        return self._regex.match(path) is not None

    def idle(self, paths: Collection[str]) -> str | None:
        """A pattern that matches none of ``paths``: most likely a typing error."""
        return next((p for p in self.patterns if not any(map(Glob([p]), paths))), None)
