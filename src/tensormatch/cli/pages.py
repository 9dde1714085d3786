"""Writes the page that ``--html`` asks for, and never onto an input."""

import os
from collections.abc import Iterable
from pathlib import Path

from tensormatch.core.errors import Error
from tensormatch.formats.io.replacing import replacing


def check_destination(page: str, inputs: Iterable[str]) -> None:
    """Refuse a page that cannot be written, or that would replace something else."""
    if not Path(page).parent.is_dir() or Path(page).is_dir():
        raise Error(f"{page}: --html needs a file name in a folder that exists")
    if not os.path.isfile(page):
        return
    # In `--html a.npy b.npy c.npy`, the page's own name was probably forgotten.
    if Path(page).resolve().suffix.lower() not in (".html", ".htm"):
        raise Error(f"{page}: --html replaces only files that end in .html, also through a link")
    for path in inputs:
        if os.path.exists(path) and os.path.samefile(path, page):
            raise Error(f"{page}: --html would replace the input {path}")


def write(page: str, html: str) -> None:
    """Replace the file, rather than write into it: it may have other names, as hard links."""
    content = html.encode("utf-8", "backslashreplace")
    try:
        if os.path.isfile(page):
            with replacing(Path(page).resolve()) as out:
                out.write(content)
        else:  # A new file, or a pipe such as /dev/stdout.
            Path(page).write_bytes(content)
    except OSError as error:
        raise Error(f"{page}: {error.strerror}") from error
