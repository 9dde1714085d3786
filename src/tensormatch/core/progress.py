"""The progress bar of long jobs. Rich is imported only for a terminal, since it is slow to load."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


@contextmanager
def progress_bar(activity: str) -> Iterator[Callable[[int, int], None] | None]:
    """A progress bar on standard error, if that is a terminal. It vanishes when the job ends.

    Yields a function of the work done and the total, or ``None`` if there is no bar.
    """
    if not is_terminal(sys.stderr):
        yield None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = activity, bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeRemainingColumn()
    # What the user's code prints belongs on standard output, unless that is the terminal too.
    shared = is_terminal(sys.stdout)
    console = Console(stderr=True)
    with bars.Progress(*columns, console=console, transient=True, redirect_stdout=shared) as bar:
        task = bar.add_task(activity, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
