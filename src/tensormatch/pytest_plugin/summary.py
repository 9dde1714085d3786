"""What a session found, gathered from pytest-xdist's workers and listed at its end."""

import os
import pickle
from collections import Counter
from typing import TYPE_CHECKING, Any

import pytest

from tensormatch.core.words import counted
from tensormatch.pytest_plugin.snapshot_files import SNAPSHOTS, unused

if TYPE_CHECKING:
    from tensormatch.report.model import Report


class Found:
    """What one process has to report. Each pytest-xdist worker sends its own to the controller."""

    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        """Calls of patched functions: ``all``, and those that passed ``quickly``."""
        self.written: set[str] = set()
        self.unused: set[str] = set()
        self.reports: list[tuple[str, Report]] = []
        """Each failed report with its test's id, for the HTML page."""
        self.lines: list[str] = []
        """Lines that say what was saved, and where."""

    def add(self, other: "Found") -> None:
        self.calls += other.calls
        self.written |= other.written
        self.unused |= other.unused
        self.reports += other.reports
        self.lines += other.lines


class Summary:
    """The plugin object that writes the ``tensormatch`` section at the end of a session."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.found = Found()
        self.used: set[str] = set()
        """The snapshot files that tests asked for."""
        self._collected: list[pytest.Item] = []
        self._passed: set[str] = set()

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._collected.append(item)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.passed:
            self._passed.add(report.nodeid)
        elif not report.passed:
            self._passed.discard(report.nodeid)

    def pytest_sessionfinish(self) -> None:
        folders = {path.parent for path in {item.path for item in self._collected}}
        if any(os.path.isdir(folder / SNAPSHOTS) for folder in folders):
            self.found.unused |= unused(self.config, self._collected, self._passed, self.used)
        if hasattr(self.config, "workeroutput"):
            self.config.workeroutput["tensormatch"] = pickle.dumps(self.found)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if sent := getattr(node, "workeroutput", {}).pop("tensormatch", None):
            self.found.add(pickle.loads(sent))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        lines = []
        if calls := self.found.calls:
            lines.append(f"{calls['quickly']:,} of {calls['all']:,} patched calls passed quickly")
        for what, paths in (("written", self.found.written), ("unused", self.found.unused)):
            if paths:
                from tensormatch.report.words import printable  # It imports NumPy.

                lines.append(f"{counted(len(paths), 'snapshot')} {what}:")
                lines += [f"  {printable(shown(self.config, path))}" for path in sorted(paths)]
        if lines := lines + self.found.lines:
            terminalreporter.section("tensormatch")
            for line in lines:
                terminalreporter.line(line)


_SUMMARY = pytest.StashKey[Summary]()


def summary_of(config: pytest.Config) -> Summary:
    if _SUMMARY not in config.stash:
        config.stash[_SUMMARY] = Summary(config)
    return config.stash[_SUMMARY]


def shown(config: pytest.Config, path: str | os.PathLike[str]) -> str:
    """``path`` for a message: relative to where pytest was started, if it lies below that."""
    return os.fspath(path).removeprefix(os.path.join(config.invocation_params.dir, ""))
