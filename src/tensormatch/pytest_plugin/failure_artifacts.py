"""``--tensormatch-report`` and ``--tensormatch-save``: keeps the failures that fail a test."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path

import pytest

from tensormatch.check.assertions import watchers
from tensormatch.check.comparison import Comparison
from tensormatch.core.errors import Error
from tensormatch.core.words import counted
from tensormatch.pytest_plugin.explaining import asserted_reports, chain_of, squeezed
from tensormatch.pytest_plugin.reproduce import SavedFailure
from tensormatch.pytest_plugin.snapshot_files import name_in_file, slug
from tensormatch.pytest_plugin.summary import shown, summary_of
from tensormatch.report import html
from tensormatch.report.entry import Overview
from tensormatch.report.mismatch import MismatchError
from tensormatch.report.model import Report
from tensormatch.report.words import printable


class FailureArtifacts:
    """The plugin object that saves failed checks' tensors, and writes their reports as a page."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._found = summary_of(config).found
        self._page = self._path_option("report")
        self._folder = self._path_option("save")
        # In `--tensormatch-report test_model.py`, the page's own name was probably forgotten.
        if self._page and self._page.exists() and not _is_page(self._page):
            raise pytest.UsageError(f"{self._page}: --tensormatch-report replaces only .html files")
        if self._folder and self._folder.is_file():
            raise pytest.UsageError(f"{self._folder}: --tensormatch-save needs a folder")
        self._seen: dict[str, tuple[Report, SavedFailure | str | None]] = {}
        """This test's failures by their text, each with its files or why it has none."""
        self._scratch: list[Path] = []
        self._kept: Counter[str] = Counter()
        watchers.append(self._watch)

    def _path_option(self, option: str) -> Path | None:
        text = self._config.getoption(f"tensormatch_{option}")
        return (
            None if text is None else self._config.invocation_params.dir / Path(text).expanduser()
        )

    def _watch(self, report: Report, comparison: Comparison) -> None:
        """Record a failed check. Its tensors are saved at once, since the test may reuse them."""
        saved: SavedFailure | str | None = None
        if self._folder:
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._scratch.append(Path(tempfile.mkdtemp(prefix=".pending-", dir=self._folder)))
                saved = SavedFailure(report, comparison, self._scratch[-1])
            except (Error, OSError) as error:
                saved = str(error)
        self._seen[squeezed(str(report))] = report, saved

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        outcome = yield
        if outcome.failed and call.excinfo:
            self._keep(item, list(chain_of(call.excinfo.value)))
        if call.when == "teardown":  # `tensor_check` raises a failure some time after it.
            self._forget()
        return outcome

    def _keep(self, item: pytest.Item, errors: list[BaseException]) -> None:
        """Keep the recorded failures that appear in the ``errors`` with which a test failed."""
        # A failure that the test caught and dealt with is in none of the errors' texts.
        messages = squeezed(" ".join(line for error in errors for line in _texts(error)))
        failed = {text: self._seen.pop(text) for text in list(self._seen) if text in messages}
        if self._page:
            raised = [error for error in errors if isinstance(error, MismatchError)]
            covered = squeezed(" ".join(map(str, raised)))
            reports = [error.report for error in raised]
            reports += [report for text, (report, _) in failed.items() if text not in covered]
            asserted = [report for error in errors for report in asserted_reports(error)]
            self._found.reports += [(item.nodeid, report) for report in reports + asserted]
        lines = [x for _, saved in failed.values() if saved for x in self._placed(item, saved)]
        if lines:
            self._found.lines += [f"{printable(item.nodeid)}:", *(f"  {x}" for x in lines)]

    def _placed(self, item: pytest.Item, saved: SavedFailure | str) -> list[str]:
        """Move a failure's files to the user's folder. Returns the lines for the summary."""
        if isinstance(saved, SavedFailure):
            assert self._folder
            self._kept[item.nodeid] += 1
            name, count = slug(name_in_file(item)), self._kept[item.nodeid]
            if count > 1:
                name += f"+{count}"
            stem = self._folder / slug(item.nodeid.partition("::")[0].removesuffix(".py")) / name
            try:
                return saved.keep(stem, lambda path: shown(self._config, path))
            except OSError as error:
                saved = str(error)
        return [printable(f"not saved: {saved}")]

    def _forget(self) -> None:
        self._seen.clear()
        while self._scratch:
            shutil.rmtree(self._scratch.pop(), ignore_errors=True)

    def pytest_sessionfinish(self) -> None:
        if self._page is None or hasattr(self._config, "workerinput"):
            return
        found = self._found.reports
        entries = [
            replace(entry, path=f"{test}: {entry.path}".removesuffix(": "))
            for test, report in sorted(found, key=lambda pair: pair[0])
            for entry in report._standalone_entries()
            if not entry.ok
        ]
        tests = counted(len({test for test, _ in found}), "test")
        page = html.page(Report(entries), Overview(f"{tests} failed on tensors", []))
        label = printable(shown(self._config, self._page))
        try:
            self._page.parent.mkdir(parents=True, exist_ok=True)
            self._page.write_text(page, "utf-8")
        except OSError as error:
            self._found.lines.append(f"could not write {label}: {error.strerror}")
        else:
            self._found.lines.append(f"wrote the failures of {tests} to {label}")

    def pytest_unconfigure(self) -> None:
        watchers.remove(self._watch)
        self._forget()


def _is_page(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in (".html", ".htm")


def _texts(error: BaseException) -> list[str]:
    own = [str(error)] if isinstance(error, AssertionError) else []
    return own + list(map(str, getattr(error, "__notes__", ())))
