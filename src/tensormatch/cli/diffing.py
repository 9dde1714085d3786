"""Carries out ``tensormatch diff``: from paths to a report, and from that to the output."""

import json
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tensormatch.check.assertions import full_report
from tensormatch.check.options import parse
from tensormatch.check.reporting import Progress
from tensormatch.cli import flags, pages, terminal
from tensormatch.core.errors import Error
from tensormatch.core.progress import progress_bar
from tensormatch.formats import is_raw_dump, load, load_pair, quantized_folder
from tensormatch.formats.io.source import watching_files
from tensormatch.report.model import Report

Keywords = dict[str, Any]


class Request(NamedTuple):
    """One ``tensormatch diff``, as its flags describe it."""

    paths: tuple[str, str]
    options: Keywords
    """The options as `compare` takes them, but with paths for the mask and the baseline."""
    dump_hints: Keywords
    """The dtype, shape and layout for whichever side is a raw dump."""
    side_hints: tuple[Keywords, Keywords]
    """The same hints for actual alone and for expected alone, which take precedence."""
    first_divergence: bool
    scheduler: str | None

    def answer(self, *, everything: bool, as_json: bool, html: str | None) -> int:
        """Compare the files, print the report, and return the exit code."""
        started = time.perf_counter()
        parse(self.options)  # A bad flag should not wait for a large file or a cluster.
        if html is not None:
            pages.check_destination(html, self.paths)
        with watching_files(), progress_bar("comparing") as progress:
            report = self._report(progress)
        if as_json:
            terminal.write(json.dumps(report.to_dict(), allow_nan=False))
        else:
            report.notes += self._pointer_to_folders(report) or self._pointer_to_map(report)
            text = report.to_text(everything=everything, blocks=terminal.draws_blocks())
            terminal.write(f"{text}\n{_closing(report, started)}", terminal.REPORT)
        if html is not None:
            pages.write(html, report.to_html())
        return terminal.MATCH if report.ok else terminal.DIFFER

    def _report(self, progress: Progress | None) -> Report:
        actual, expected = load_pair(*self.paths, *self._hints())
        files = {name: self.options[name] for name in flags.FILES if name in self.options}
        options: Keywords = self.options | {name: load(path) for name, path in files.items()}
        with _executor(self.scheduler) as executor:
            options |= {"executor": executor} if executor else {}
            if self.first_divergence:
                from tensormatch.models import compare_recordings  # Other diffs need none of it.

                return compare_recordings(actual, expected, **options)
            return full_report(actual, expected, parse(options), progress)

    def _pointer_to_folders(self, report: Report) -> list[str]:
        """A quantized model's file has codes and scales, which only its folder's config joins."""
        paths = []
        for path, status in zip(self.paths, ("unexpected", "missing"), strict=True):
            keys = (e.path for e in report.entries if e.status == status and not e.ok)
            paths.append(quantized_folder(path, keys) or path)
        if tuple(paths) == self.paths:
            return []
        command = shlex.join(["tensormatch", "diff", *paths, "--ignore-dtype"])
        return [f"to join the codes and scales of quantized weights, give their folder: {command}"]

    def _pointer_to_map(self, report: Report) -> list[str]:
        """Tensors without a partner may have been fused, split or renamed."""
        unpaired = any(not entry.ok and entry.status != "differs" for entry in report.entries)
        if not unpaired or "map" in self.options or self.first_divergence:
            return []
        command = shlex.join(["tensormatch", "map", *self.paths])
        return [f"if tensors were renamed, fused or split, find out how: {command}"]

    def _hints(self) -> list[Keywords]:
        """The hints with which to load each side."""
        if not self.dump_hints:
            return list(self.side_hints)
        dumps = [is_raw_dump(path) for path in self.paths]
        return [
            self.dump_hints | own if dump or not any(dumps) else own
            for dump, own in zip(dumps, self.side_hints, strict=True)
        ]


@contextmanager
def _executor(scheduler: str | None) -> Iterator[Any]:
    if scheduler is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError as error:
        advice = "pip install 'dask[distributed]' (the extra tensormatch[cluster])"
        raise Error(f"--scheduler needs Dask: {advice}") from error
    try:
        client = Client(scheduler, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise Error(f"{scheduler}: cannot reach a Dask scheduler there ({error})") from error
    with client:
        if not client.nthreads():
            terminal.tell(f"waiting for a worker to join {scheduler}")
        yield client.get_executor(pure=False)  # A pure task's arguments are hashed to name it.


def _closing(report: Report, started: float) -> str:
    count = sum(entry.count for entry in report.entries)
    seconds = time.perf_counter() - started
    return f"{terminal.in_values(count)} compared in {seconds:.{1 if seconds >= 1 else 2}f} s"
