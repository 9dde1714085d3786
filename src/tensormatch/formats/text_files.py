"""Numbers printed as text: tables, CSV and JSON. Like Python's numbers, they have no dtype."""

import re
from string import ascii_letters

import numpy as np

from tensormatch.backends.containers import Other, Unreadable, leaves
from tensormatch.backends.numbers import Numbers, numbers_view
from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import dtype_of
from tensormatch.core.errors import Error
from tensormatch.core.view import View
from tensormatch.formats.contents import Contents, parse_any_json, read_whole
from tensormatch.formats.io.source import Source
from tensormatch.formats.location import Location
from tensormatch.formats.unparsed import as_bytes, is_text

_SUFFIXES = (".txt", ".csv", ".tsv", ".json")
_COMMENT = re.compile(r"(?<!\S)#(?![A-Z/0]+[!?]|N/A).*")
"""A spreadsheet's errors, such as ``#DIV/0!``, are cells, and must not take their row away."""
_NUMBERS = re.compile(r"(?=.*[\dn])(?:[-+.,;\s\dej()\[\]]|nan|inf|inity)++", re.I | re.S)
_LONG_INTEGER = re.compile(r"(?<![\d.])\d{16,}(?![\d.eE])")
_LIST_OF_FLOATS = re.compile(rb"\[\s*(-?\d+\s*,\s*)*+-?(\d+[.eE]|NaN|Infinity)")
_LIST_OF_INTEGERS = re.compile(rb"(^|:)\s*(\[\s*)+-?\d")
_WEIGHTS = re.compile(r".*(scale|weight|bias).*")
_SETTINGS = re.compile(r".*(config|tokenizer|trainer_state|vocab).*|params")
_LOG = re.compile(r"(?<![a-z])(log|loss|metric|history|result|progress)(e?s)?(?![a-z])")


def is_text_array(location: Location) -> bool:
    """Whether a file in no other format is text, by its suffix or by starting with numbers."""
    has_suffix = location.name.lower().endswith(_SUFFIXES)
    if location.hints.dtype is not None:  # Then it is a raw dump, unless it is plainly none.
        return has_suffix and is_text(location.file)
    return has_suffix or (_starts_with_numbers(location.file) and b"\n" in location.file.head(4096))


def read(location: Location) -> Contents:
    """Read a file that is a whole side. A lone array takes the key of its counterpart."""
    contents, others = _read(location), location.hints.other_views
    if list(contents.views) == [""]:
        key = next(iter(others)) if len(others) == 1 else ""
        contents.views = {key: _shaped(contents.views[""], location, others.get(key))}
    return contents


def read_in_folder(location: Location) -> Contents | None:
    """Read a file that may as well be a document or a config, for which this gives ``None``.

    Numbers that cannot be parsed are compared as bytes. Logs, tables with words in their rows, and
    JSON's lists of integers, which may be settings, are auxiliary.
    """
    file, (stem, _, suffix) = location.file, location.name.lower().rpartition(".")
    if suffix == "json" and _SETTINGS.fullmatch(stem):
        return None
    head = file.head(1 << 20) if suffix == "json" else b""
    holds_arrays = _LIST_OF_FLOATS.search(head) or (head and _WEIGHTS.fullmatch(stem))
    is_numbers = holds_arrays or _starts_with_numbers(file)
    is_table = suffix in ("csv", "tsv") or (suffix == "txt" and _is_mostly_digits(file))
    if not (is_numbers or is_table or _LIST_OF_INTEGERS.search(head)):
        return None
    try:
        contents = _read(location)
    except Error:
        contents = Contents("bytes", file.label)
        if is_numbers or (is_table and not _LOG.search(stem) and _has_numbers_below(file)):
            contents.add("", as_bytes(file))
        else:
            contents.add_auxiliary("", "file", as_bytes(file))
    if head and not is_numbers and contents.format == "text":
        parsed, contents = contents, Contents("bytes", file.label)
        contents.add_auxiliary("", "file", parsed.views)
    if contents.format == "text" and list(contents.views) == [""]:
        counterpart = location.hints.other_views.get(location.name.rpartition(".")[0])
        contents.views[""] = _shaped(contents.views[""], location, counterpart)
    return contents


def _has_numbers_below(file: Source) -> bool:
    """Whether the first line is a heading over nothing but numbers."""
    rows = file.head(1 << 20).decode("utf-8-sig", "replace").strip().splitlines()[1:20]
    return _NUMBERS.fullmatch(" ".join(rows).replace('"', "")) is not None


def _is_mostly_digits(file: Source) -> bool:
    letters = b"".join(file.head(4096).split())
    return 3 * sum(map(letters.count, b"0123456789")) > len(letters)


def _starts_with_numbers(file: Source) -> bool:
    head = _COMMENT.sub("", file.head(4096).decode("utf-8-sig", "replace"))
    whole_words = head.rstrip(ascii_letters) if file.size > 4096 else head
    return _NUMBERS.fullmatch(whole_words) is not None and is_text(file)


def _read(location: Location) -> Contents:
    file = location.file
    try:
        text = read_whole(file, "the text").decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise file.error(
            f"byte {error.start:,} is not UTF-8 text; save the file as UTF-8"
        ) from None
    contents = Contents("text", file.label)
    if location.name.lower().endswith(".json") or text.lstrip().startswith("["):
        _add_json(contents, parse_any_json(file, text, "the JSON"))
    else:
        contents.add("", _table(file, text))
    return contents


def _add_json(contents: Contents, parsed: object) -> None:
    try:
        found = leaves(parsed)
    except Error as error:
        raise contents.error(str(error)) from error
    lists: dict[str, dict[str, object]] = {}
    for key, leaf in found.items():
        assert not isinstance(leaf, Unreadable)
        parent, _, index = key.rpartition(".")
        if not isinstance(leaf, Other):
            contents.add(key, leaf)
        elif index.isdigit():  # A list's text is one value, so that its length counts.
            lists.setdefault(parent, {})[index] = leaf.value
        else:
            contents.add_auxiliary(key, type(leaf.value).__name__, leaf.value)
    for key, texts in lists.items():
        contents.add_auxiliary(key, "str", texts)


def _table(file: Source, text: str) -> View:
    """Rows of numbers between commas, semicolons or spaces. Whole numbers stay exact."""
    lines = [line.rstrip(",; \t") for line in _COMMENT.sub("", text).splitlines()]
    body = "\n".join(lines)
    if not body.strip():
        raise file.error("the file holds no numbers")
    delimiter = next((mark for mark in ";," if mark in body), None)
    try:
        values = np.loadtxt(lines, _type_of(body), None, delimiter, quotechar='"')
    except ValueError as error:
        cause = str(error).partition("; use")[0].rstrip(".")
        raise file.error(
            f"not in any known format, and no table of numbers ({cause}); a table has equal rows "
            "of plain numbers between commas or spaces, and a # before any heading"
        ) from error
    if values.dtype == np.float64 and (abs(values) >= 2**53).any() and _LONG_INTEGER.search(body):
        cells = np.loadtxt(lines, object, None, delimiter, _number, quotechar='"')
        return numbers_view(cells.tolist()) or _numbers(values)
    return _numbers(values)


def _number(cell: str) -> int | float:
    """Float64 would round a long integer, such as a time in nanoseconds."""
    return int(cell) if _LONG_INTEGER.search(cell) else float(cell)


def _type_of(table: str) -> type[np.number]:
    if "j" in table:
        return np.complex128
    if re.search("[.eEnN]", table):
        return np.float64
    return np.uint64 if "-" not in table and re.search(r"\d{19}", table) else np.int64


def _shaped(view: View, location: Location, counterpart: View | None) -> View:
    """A table has two axes at most, so it takes a shape in which it would print as it does."""
    if not isinstance(view, Numbers) or location.name.lower().endswith(".json"):
        return view
    wanted: Shape | None = location.hints.shape
    if wanted is None and counterpart is not None:
        prints_alike = len(view.shape) < 2 or counterpart.shape[-1:] == view.shape[-1:]
        wanted = counterpart.shape if prints_alike else None
    try:
        return view if wanted is None else _numbers(view.data.reshape(wanted), view)
    except ValueError:  # The comparison, or `apply_hints`, reports the shape that does not fit.
        return view


def _numbers(values: np.ndarray, like: Numbers | None = None) -> Numbers:
    if like is None:
        return Numbers(values, values, dtype_of(values.dtype))
    return Numbers(values, values, like.nominal, like.mixed)
