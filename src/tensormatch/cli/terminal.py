"""The command's output and exit codes.

Rich is imported only for a terminal, so that a pipe gets its plain text sooner.
"""

import io
import os
import sys
import traceback
from collections.abc import Mapping
from typing import TextIO

from tensormatch.core.errors import Error
from tensormatch.core.progress import is_terminal
from tensormatch.core.words import counted

MATCH, DIFFER, TROUBLE = 0, 1, 2
"""The exit codes of a comparison, as ``diff`` and ``cmp`` have them."""
INTERRUPTED, PIPE_CLOSED = 130, 141
"""The exit codes that a shell reports for a process that SIGINT or SIGPIPE has ended."""

Styles = Mapping[str, str]
"""Rich's style for whatever each regular expression matches in a line."""

REPORT: Styles = {
    r"\A(all \S+|the) tensors match$": "bold green",
    r"\A\d.* (differs?|missing|unexpected)\b.*": "bold red",
    r"^  MATCH": "green",
    r"^  DIFFERS": "bold red",
    r"^  (MISSING|UNEXPECTED)": "bold yellow",
    r"^    (actual|expected|worst|NaN/inf|error|where|hint|passes|note|map) ": "cyan",
    r"^    why .*": "bold",
    r"^(weak check|not compared|ignored):": "yellow",
    r"(?<=: )--\w.*(?=  \(in Python, )": "bold cyan",
    r"  \(in Python, .*|^\S+ values? compared in .*": "dim",
}
LISTING: Styles = {r"\A.*": "bold", r"\b[\d,]+ (NaN|inf)\b": "bold red"}
_COMPLAINT: Styles = {r"\Atensormatch:": "bold red"}


def draws_blocks() -> bool:
    return is_terminal(sys.stdout) and sys.stdout.encoding.lower().startswith("utf")


def write(text: str, styles: Styles | None = None, stream: TextIO | None = None) -> None:
    """Print ``text``. If the reader closes the pipe, as ``head`` does, that is no error."""
    stream = stream or sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    try:
        print(_styled(text, styles, stream) if styles else text, file=stream, flush=True)
    except OSError as error:
        drop_output(stream)
        if stream is not sys.stderr and not isinstance(error, BrokenPipeError):
            raise Error(f"cannot write the output: {error.strerror}") from error


def _styled(text: str, styles: Styles, stream: TextIO) -> str:
    if not is_terminal(stream):
        return text
    from rich.console import Console
    from rich.text import Text

    styled = Text(text)
    for pattern, style in styles.items():
        styled.highlight_regex(f"(?m){pattern}", style)
    console = Console(file=stream)
    with console.capture() as captured:
        console.print(styled, soft_wrap=True, end="")
    return captured.get()


def drop_output(stream: TextIO) -> None:
    """Point ``stream`` at the null device, so that Python's last flush on exit cannot fail."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def complain(error: Exception) -> None:
    """Print an error as one line on standard error. ``TENSORMATCH_DEBUG=1`` adds the traceback."""
    if os.environ.get("TENSORMATCH_DEBUG"):
        traceback.print_exception(error)
    cause = str(error)
    if not isinstance(error, Error):
        cause = f"unexpected {error!r}; set TENSORMATCH_DEBUG=1 for a traceback"
    tell(" ".join(cause.splitlines()))


def tell(line: str) -> None:
    """Print a line on standard error, with control characters escaped."""
    # `report.words.printable` is not used, because importing NumPy may be what has failed.
    escaped = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
    write(f"tensormatch: {escaped}", _COMPLAINT, sys.stderr)


def in_values(count: int) -> str:
    """``122M values``, ``1.07G values``, or all the digits of a count below a million."""
    for unit, letter in ((10**12, "T"), (10**9, "G"), (10**6, "M")):
        if count >= unit * 0.9995:
            return f"{count / unit:.3g}{letter} values"
    return counted(count, "value")
