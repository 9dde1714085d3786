"""The `tensor_snapshot` fixture."""

from pathlib import Path
from typing import Any, Unpack

import pytest

from tensormatch.check.assertions import failure, matches
from tensormatch.check.options import Keywords, Options, parse
from tensormatch.core.errors import Error
from tensormatch.formats import load
from tensormatch.pytest_plugin.snapshot_files import name_in_file, path_of
from tensormatch.pytest_plugin.snapshot_values import rebuilt, write
from tensormatch.pytest_plugin.summary import shown, summary_of
from tensormatch.report.mismatch import MismatchError

__tracebackhide__ = True


class Snapshot:
    """Compares one test's values with files beside it. The `tensor_snapshot` fixture gives one."""

    def __init__(self, item: pytest.Item, update: bool) -> None:
        self._item = item
        self._update = update
        self._summary = summary_of(item.config)
        self._names: set[str] = set()
        self._unnamed = 0

    def check(self, value: Any, name: str | None = None, **options: Unpack[Keywords]) -> None:
        """Assert that ``value`` is close to its stored snapshot.

        ``pytest --tensormatch-update`` writes a snapshot that is missing or differs.

        >>> def test_weights(tensor_snapshot):
        ...     tensor_snapshot.check({"w": [0.25, 0.75]}, name="small", rtol=1e-6)

        Args:
            value: A tensor, or any container of tensors, numbers, strings and ``None``.
            name: Tells a test's snapshots apart. Unnamed ones are numbered in order.
            options: Those of `assert_close`.
        """
        parsed = parse(options)
        path = self._claim(name)
        if self._update and not _still_matches(value, path, parsed):
            write(value, path, name_in_file(self._item))
            self._summary.found.written.add(str(path))
        label = shown(self._item.config, path)
        if not path.exists():
            raise AssertionError(f"there is no snapshot {label}; --tensormatch-update writes it")
        if (report := failure(value, rebuilt(load(path)), parsed)) is not None:
            advice = "" if self._update else "; --tensormatch-update accepts the new values"
            raise MismatchError(report, f"{report}\nexpected is the snapshot {label}{advice}")

    def _claim(self, name: str | None) -> Path:
        """The file for the next check, which is marked as used."""
        if name is None:
            self._unnamed += 1
        elif not isinstance(name, str):
            raise Error(f"a snapshot's name must be a string, not {name!r}")
        elif name in self._names:
            raise Error(f"this test has already checked a snapshot named {name!r}")
        else:
            self._names.add(name)
        path = path_of(self._item, self._unnamed if name is None else name)
        self._summary.used.add(str(path))
        return path


def _still_matches(value: Any, path: Path, options: Options) -> bool:
    try:
        stored = load(path)
    except Error:  # A missing or damaged snapshot is written again.
        return False
    return matches(value, rebuilt(stored), options, warn=False)
