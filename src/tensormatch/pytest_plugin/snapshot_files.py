"""Where each test's snapshots lie, and which files no test needs."""

import hashlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

SNAPSHOTS = "__snapshots__"
SUFFIX = ".safetensors"


def slug(text: str) -> str:
    """A short file name without dots. Different texts get different ones, even ignoring case."""
    if re.fullmatch(r"[a-z0-9_]{1,64}", text):
        return text
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]
    readable = re.sub(r"\W+", "-", text, flags=re.ASCII)[:64].strip("-")
    return f"{readable}-{digest}".lstrip("-")


def name_in_file(item: pytest.Item) -> str:
    """A test's name within its file, such as ``TestAttention::test_causal[8]``.

    Unlike the node id, pytest-xdist never alters it.
    """
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    return "::".join([*classes, item.name])


def path_of(item: pytest.Item, name: str | int) -> Path:
    """The file of a snapshot. ``name`` is the user's, or the number of an unnamed check."""
    ending = ""
    if isinstance(name, str):
        ending = f".{slug(name)}"
    elif name > 1:
        ending = f"+{name}"
    return _folder(item.path) / f"{slug(name_in_file(item))}{ending}{SUFFIX}"


def _folder(test_file: Path) -> Path:
    return test_file.parent / SNAPSHOTS / test_file.stem


def unused(
    config: pytest.Config, collected: list[pytest.Item], passed: set[str], used: set[str]
) -> set[str]:
    """The snapshot files that no test needs: their test passed without them, or is gone."""
    tests: dict[Path, dict[str, pytest.Item]] = defaultdict(dict)
    for item in collected:
        tests[_folder(item.path)][slug(name_in_file(item))] = item
    # A node id or --last-failed keeps tests that still exist from being collected.
    complete = not (any("::" in arg for arg in config.args) or config.getoption("lf", False))
    found = set()
    for root in {folder.parent for folder in tests}:
        for path in root.glob(f"*/*{SUFFIX}"):
            if path.parent not in tests:
                needless = not (root.parent / f"{path.parent.name}.py").exists()
            elif owner := tests[path.parent].get(re.split(r"[.+]", path.name)[0]):
                needless = owner.nodeid in passed
            else:
                needless = complete
            if needless and str(path) not in used:
                found.add(str(path))
    return found
