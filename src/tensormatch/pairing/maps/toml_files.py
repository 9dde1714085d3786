"""A map as a TOML file: `read_map` and `parse` check every field, and `dumps` writes one."""

import json
import math
import os
import re
import reprlib
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from tensormatch.core.dtypes import dtype_of
from tensormatch.core.errors import Error
from tensormatch.core.typos import nearest_file
from tensormatch.pairing.maps.keys import ANY, template
from tensormatch.pairing.maps.rules import Map, Rule, Source, Take, Zeros
from tensormatch.pairing.maps.steps import axis_names

FORMAT = 1
MAX_BYTES = 1 << 22
_LINE = 100


def read_map(path: str | os.PathLike[str]) -> Map:
    """The map in a file. Raises `Error` with the file, the rule and the cause."""
    label = os.fspath(path)
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise Error(f"{label}: a map is a TOML file of at most {MAX_BYTES >> 20} MiB")
        table = tomllib.loads(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise Error(f"{label}: {error.strerror}{nearest_file(label)}") from error
    except UnicodeError as error:
        raise Error(f"{label}: a map is a TOML file in UTF-8, and this is not") from error
    except (ValueError, RecursionError) as error:
        raise Error(f"{label}: not valid TOML: {error}") from error
    return parse(table, label)


def parse(table: Mapping[str, Any], label: str = "the map") -> Map:
    """The map that a parsed TOML file describes."""
    try:
        _require_format(table.get("format"))
        _require_known(table, ("format", "rule", "drop"))
        drop = tuple(_key("drop", key) for key in _listed(table.get("drop", [])))
        tables = table.get("rule", [])
        if not isinstance(tables, list) or not all(isinstance(each, Mapping) for each in tables):
            raise Error("each rule starts with a line [[rule]], in double brackets")
    except Error as error:
        raise Error(f"{label}: {error}") from None
    rules = []
    for number, each in enumerate(tables, 1):
        try:
            rules.append(_rule(each))
        except Error as error:
            raise rule_error(label, number, each.get("actual"), error) from None
    return Map(tuple(rules), drop, label)


def rule_error(label: str, number: int, actual: object, cause: object) -> Error:
    named = f" ({actual[:200]})" if isinstance(actual, str) else ""
    return Error(f"{label}: rule {number}{named}: {cause}")


def _require_format(version: object) -> None:
    if type(version) is int and version > FORMAT:
        raise Error(f"its format is {version}, and this tensormatch reads {FORMAT}; upgrade it")
    if type(version) is not int or version != FORMAT:
        raise Error(f"a map starts with the line: format = {FORMAT}")


def _require_known(table: Mapping[str, Any], known: Collection[str]) -> None:
    for name in table:
        if name in ("format", "drop") and name not in known:
            raise Error(f"{name} belongs at the top of the file, before the first [[rule]]")
        if name not in known:
            close = get_close_matches(str(name), known, 1)
            hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(known)}"
            raise Error(f"there is no field {reprlib.repr(name)}; {hint}")


def _rule(table: Mapping[str, Any]) -> Rule:
    _require_known(table, ("actual", "expected", "sizes", "concat", "groups", "suspect", *_STEPS))
    if absent := [name for name in ("actual", "expected") if name not in table]:
        raise Error(f"it lacks the field {absent[0]}")
    shared = {name: table[name] for name in _STEPS if name in table}
    rule = Rule(
        _key("actual", table["actual"]),
        tuple(_source(each, shared) for each in _listed(table["expected"])),
        _sizes(table.get("sizes", {})),
        _integer("concat", table.get("concat", 0)),
        _integer("groups", table.get("groups", 1), least=1),
        _text("suspect", table["suspect"]) if "suspect" in table else None,
    )
    if not rule.tensors:
        raise Error("expected names no tensor")
    if len(rule.sources) == 1 and (idle := table.keys() & {"concat", "groups"}):
        raise Error(f"{min(idle)} needs a list of several sources in expected")
    _check_names(rule)
    return rule


def _source(value: object, shared: Mapping[str, Any]) -> Source | Zeros:
    table = value if isinstance(value, Mapping) else {"key": value}
    if table.keys() == {"zeros"}:
        return Zeros(_integer("zeros", table["zeros"], least=1))
    _require_known(table, ("key", *_STEPS))
    given = {**shared, **table}
    steps = {name: read(name, given[name]) for name, read in _STEPS.items() if name in given}
    return Source(_key("expected", given.get("key")), **steps)


def _check_names(rule: Rule) -> None:
    """Refuse placeholders and sizes that cannot mean what their author wanted."""
    in_actual = set(template(rule.actual).names)
    known = set(in_actual)
    for source in rule.tensors:
        in_source, axes = set(template(source.key).names), axis_names(source.rearrange or "")
        if (ANY in in_actual) != (ANY in in_source):
            raise Error("{*} must be in actual and in every key of expected, or in none")
        if both := in_actual & in_source & axes:
            raise Error(f"{{{min(both)}}} is in both keys, so it cannot be an axis of rearrange")
        known |= in_source | axes
    if unused := rule.sizes.keys() - (known - {ANY}):
        raise Error(f"sizes has {min(unused)!r}, which is no axis and no placeholder")


def _listed(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _wrong(name: str, wanted: str, value: object) -> Error:
    return Error(f"{name} must be {wanted}, not {reprlib.repr(value)}")


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise _wrong(name, "text in quotes", value)
    return value


def _key(name: str, value: object) -> str:
    return template(_text(name, value)).text


def _pattern(name: str, value: object) -> str:
    pattern = " ".join(_text(name, value).split())
    if pattern.count("->") != 1:
        raise _wrong(name, "a pattern of einops with one '->', such as 'a b -> b a'", value)
    return pattern


def _integer(name: str, value: object, least: int = 0) -> int:
    if type(value) is not int or not least <= value < 1 << 44:
        raise _wrong(name, f"a whole number from {least} on", value)
    return value


def _integers(name: str, value: object) -> tuple[int, ...]:
    return tuple(_integer(f"each item of {name}", each) for each in _listed(value))


def _number(name: str, value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) < 1e300:
        raise _wrong(name, "a finite number", value)
    return value


def _factor(name: str, value: object) -> float:
    if not (factor := _number(name, value)):
        raise Error(f"{name} cannot be 0, which would lose the values")
    return factor


def _sizes(value: object) -> dict[str, int]:
    if not isinstance(value, Mapping):
        raise _wrong("sizes", "a table such as { heads = 8 }", value)
    return {str(name): _integer(f"the size of {name}", n, least=1) for name, n in value.items()}


def _take(name: str, value: object) -> Take:
    if not isinstance(value, Mapping) or not value.keys() >= {"axis", "start", "stop"}:
        raise _wrong(name, "a table such as { axis = 0, start = 0, stop = 64 }", value)
    _require_known(value, Take._fields)
    take = Take(**{field: _integer(f"{name}.{field}", each) for field, each in value.items()})
    if not take.start < take.stop <= (math.inf if take.every is None else take.every):
        raise Error(f"{name} needs start < stop <= every")
    return take


def _compute(name: str, value: object) -> str:
    if value not in ("float32", "float64"):
        raise _wrong(name, '"float32" or "float64"', value)
    return str(value)


def _dtype(name: str, value: object) -> str:
    if not re.fullmatch(r"\w+", text := _text(name, value)):
        raise _wrong(name, "the name of a type", value)
    return dtype_of(text).name


_STEPS: dict[str, Callable[[str, Any], Any]] = {
    "take": _take,
    "flip": _integers,
    "pad": _integers,
    "reshape": _integers,
    "rearrange": _pattern,
    "multiply": _factor,
    "divide": _factor,
    "add": _number,
    "compute": _compute,
    "dtype": _dtype,
}
"""The reader of each field of `Source` that a file may set, for one source or for all."""


def dumps(found: Map) -> str:
    """The text of a map's file, in ASCII."""
    lines = [f"format = {FORMAT}"]
    if found.drop:
        lines.append(_field("drop", found.drop))
    for rule in found.rules:
        lines += ["", "[[rule]]", *(_field(name, value) for name, value in _fields(rule))]
    return "\n".join(lines) + "\n"


def _fields(rule: Rule) -> Iterator[tuple[str, Any]]:
    """The fields of a rule that differ from their defaults. Steps of all sources are said once."""
    steps = {source: _steps_of(source) for source in rule.tensors}
    first, *others = steps.values()
    shared = {name: v for name, v in first.items() if all(o.get(name) == v for o in others)}
    sources: list[Any] = []
    for source in rule.sources:
        if isinstance(source, Zeros):
            sources.append({"zeros": source.length})
            continue
        own = {name: value for name, value in steps[source].items() if name not in shared}
        sources.append({"key": source.key, **own} if own else source.key)
    yield "actual", rule.actual
    yield "expected", sources if len(sources) > 1 else sources[0]
    yield from shared.items()
    if rule.sizes:
        yield "sizes", rule.sizes
    if len(sources) > 1:
        yield "concat", rule.concat
    if rule.groups > 1:
        yield "groups", rule.groups
    if rule.suspect:
        yield "suspect", rule.suspect


def _steps_of(source: Source) -> dict[str, Any]:
    values = source._asdict()
    return {name: values[name] for name in _STEPS if values[name] != Source._field_defaults[name]}


def _field(name: str, value: Any) -> str:
    line = f"{name} = {_value(value)}"
    if len(line) <= _LINE or type(value) not in (list, tuple):
        return line
    return "\n".join([f"{name} = [", *(f"  {_value(each)}," for each in value), "]"])


def _value(value: Any) -> str:
    if isinstance(value, Take):
        value = {name: each for name, each in value._asdict().items() if each is not None}
    if isinstance(value, Mapping):
        return f"{{ {', '.join(f'{name} = {_value(each)}' for name, each in value.items())} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, str):
        return '"' + re.sub(r'[^ -~]|["\\]', lambda found: f"\\U{ord(found[0]):08X}", value) + '"'
    return repr(value)
