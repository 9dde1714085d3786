"""Carries out ``tensormatch map``: the map on standard output, its problems on standard error."""

from tensormatch.check.inferring import inferred_map
from tensormatch.check.options import Options
from tensormatch.cli import terminal
from tensormatch.core.progress import progress_bar
from tensormatch.core.words import counted
from tensormatch.formats import load_pair

_SHOWN = 20


def print_map(actual: str, expected: str, options: Options) -> int:
    """Infer the map between two files or folders, print it, and return the exit code."""
    with progress_bar("comparing") as progress:
        found = inferred_map(*load_pair(actual, expected), options, progress)
    terminal.write(str(found).rstrip())
    for problem in found.problems[:_SHOWN]:
        terminal.tell(problem)
    if len(found.problems) > _SHOWN:
        terminal.tell(f"and {counted(len(found.problems) - _SHOWN, 'more problem')}")
    return terminal.MATCH if found.ok else terminal.DIFFER
