"""Numbers printed as text: tables, JSON and YAML. Like Python's numbers, they have no dtype."""

import re
from string import ascii_letters

import numpy as np

from tensormatch.backends.containers import Other, RequiredKind, Unreadable, leaves
from tensormatch.backends.numbers import Numbers, numbers_view
from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import dtype_of
from tensormatch.core.errors import Error
from tensormatch.core.view import View
from tensormatch.formats.contents import Contents, parse_any_json, read_whole
from tensormatch.formats.io.source import Source
from tensormatch.formats.location import Location
from tensormatch.formats.text import settings
from tensormatch.formats.unparsed import add_text, is_left_out, is_text

_SUFFIXES = (".txt", ".csv", ".tsv", *settings.SUFFIXES)
_COMMENT = re.compile(r"(?<!\S)#(?![A-Z/0]+[!?]|N/A).*")
"""A spreadsheet's errors, such as ``#DIV/0!``, are cells, and must not take their row away."""
_NUMBERS = re.compile(r"(?=.*[\dn])(?:[-+.,;\s\dej()\[\]]|nan|inf|inity)++", re.I | re.S)
_QUOTED = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.I)
_LONG_INTEGER = re.compile(r"(?<![\d.])\d{16,}(?![\d.eE])")
_MOST_FIELDS = 20_000
"""JSON with more is a data set, and pairing each of its numbers would take minutes."""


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
    """Read a file of a folder as arrays, or give ``None`` if it is not to be read so.

    A table counts whatever its name says: ``log.txt`` may hold logarithms.
    """
    name = location.name
    has_other_role = is_left_out(name) or settings.is_settings(name)
    if has_other_role and not _starts_with_numbers(location.file):
        return None
    if name.lower().endswith(".json") and location.file.head(1 << 24).count(b'":') > _MOST_FIELDS:
        return None
    try:
        contents = _read(location)
    except Error:
        if not is_left_out(name):
            return None
        contents = Contents("bytes", location.label)  # It holds numbers, though in uneven rows.
        add_text(contents, location.file, "")
        return contents
    _drop_bookkeeping(contents)
    if list(contents.views) == [""]:
        counterpart = location.hints.other_views.get(name.rpartition(".")[0])
        contents.views[""] = _shaped(contents.views[""], location, counterpart)
    return contents


def _drop_bookkeeping(contents: Contents) -> None:
    """Leave out when and where a file was written. A flag, like text, needs no partner."""
    for key, view in list(contents.views.items()):
        if not view.shape and _is_about_file(key, settings.STAMP):
            del contents.views[key]
        elif not view.shape and view.dtype.name == "bool":
            contents.set_aside(key, "bool")
    for key in list(contents.auxiliary):
        if _is_about_file(key, settings.STAMP) or _is_about_file(key, settings.PLACE):
            del contents.auxiliary[key], contents.skipped[key]


def _is_about_file(key: str, names: re.Pattern[str]) -> bool:
    """Inside a list, a name such as ``timestamp`` is a field of the data."""
    *parents, name = key.split(".")
    return names.fullmatch(name) is not None and not any(map(str.isdigit, parents))


def _starts_with_numbers(file: Source) -> bool:
    head = _COMMENT.sub("", file.head(4096).decode("utf-8-sig", "replace"))
    whole_words = head.rstrip(ascii_letters) if file.size > 4096 else head
    return _NUMBERS.fullmatch(whole_words) is not None and is_text(file)


def _read(location: Location) -> Contents:
    file, contents = location.file, Contents("text", location.file.label)
    if location.name.lower().endswith(settings.YAML):
        _add_json(contents, settings.parse(location.name, file))
        return contents
    try:
        text = read_whole(file, "the text").decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise file.error(
            f"byte {error.start:,} is not UTF-8 text; save the file as UTF-8"
        ) from None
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
            contents.add_auxiliary(key, _kind_of(leaf.value), leaf.value)
    for key, texts in lists.items():
        contents.add_auxiliary(key, _kind_of(*texts.values()), texts)


def _kind_of(*values: object) -> str:
    """Numbers that are written as strings, to keep their digits, need a partner as others do."""
    is_number = any(isinstance(value, str) and _QUOTED.fullmatch(value) for value in values)
    return RequiredKind("str") if is_number else type(values[0]).__name__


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
    if not isinstance(view, Numbers) or location.name.lower().endswith(settings.SUFFIXES):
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
