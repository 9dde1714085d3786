"""`Template`: a key with placeholders, such as ``layers.{i+1}.norm.{*}``."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from tensormatch.core.errors import Error

ANY = "*"
"""The name of the placeholder that stands for any text."""

Binding = dict[str, int | str]
"""The value of each placeholder: a number, or for `ANY` a text."""

_TOKEN = re.compile(r"\{\{|\}\}|\{[^{}]*\}|[{}]|[^{}]+")
_TERM = re.compile(r"([+-])(?:(?:([1-9]\d{0,8})\*)?([A-Za-z]\w*)|(\d{1,18}))", re.ASCII)
_NUMBER = re.compile(r"([^:]+)(?::0(\d))?", re.ASCII)


class Number(NamedTuple):
    """A number in a key: a constant plus multiples of placeholders, as in ``{8*stage+i+1}``."""

    terms: tuple[tuple[str, int], ...]
    """Each placeholder with its factor, the largest factor first."""
    constant: int = 0
    width: int = 0
    """The fewest digits that are written, as in ``{rank:02}``."""

    def __str__(self) -> str:
        if not self.terms:
            return self.text({})
        terms = "+".join(name if factor == 1 else f"{factor}*{name}" for name, factor in self.terms)
        constant = f"{self.constant:+}" if self.constant else ""
        return f"{{{terms}{constant}{f':0{self.width}' if self.width else ''}}}"

    def text(self, binding: Mapping[str, int | str]) -> str:
        value = self.constant + sum(factor * int(binding[name]) for name, factor in self.terms)
        return f"{value:0{self.width}}"

    def solve(self, text: str) -> Binding:
        """The placeholders' values that come closest to ``text``, as digits of a mixed radix."""
        rest, binding = max(int(text) - self.constant, 0), Binding()
        for name, factor in self.terms:
            binding[name], rest = divmod(rest, factor)
        return binding


class Template:
    """A key in which ``{i}`` stands for a number and ``{*}`` for any text. ``{{`` is a brace."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.parts = [_part(token) for token in _TOKEN.findall(text)]
        """Literal text, a `Number`, or ``None`` for `ANY`."""
        self.names = list(dict.fromkeys(name for part in self.parts for name in _names(part)))
        if self.parts.count(None) > 1:
            raise Error(f"{text!r} has {{*}} twice")
        slots = [part for part in self.parts if part is None or isinstance(part, Number)]
        if len(slots) > 8:
            raise Error(f"{text!r} has more than 8 placeholders")
        self._slots = slots
        self._regex = re.compile("".join(map(_regex, self.parts)), re.ASCII | re.DOTALL)

    def key(self, binding: Mapping[str, int | str]) -> str:
        """The key for these values of the placeholders."""
        return "".join(
            part.text(binding) if isinstance(part, Number) else part or str(binding[ANY])
            for part in self.parts
        )

    def match(self, key: str) -> Binding | None:
        """The values of the placeholders that give ``key``, if any do."""
        if (found := self._regex.fullmatch(key)) is None:
            return None
        binding = Binding()
        for slot, text in zip(self._slots, found.groups(), strict=True):
            binding |= {ANY: text} if slot is None else slot.solve(text)
        return binding if self.key(binding) == key else None


@lru_cache(maxsize=1024)
def template(text: str) -> Template:
    return Template(text)


def literal(key: str) -> str:
    """The text of the template that matches only ``key``."""
    return key.replace("{", "{{").replace("}", "}}")


def _part(token: str) -> str | Number | None:
    if token in ("{{", "}}"):
        return token[0]
    if token in ("{", "}"):
        raise Error(f"a key has a lone {token!r}; to mean the brace itself, write it twice")
    if not token.startswith("{"):
        return token
    inside = token[1:-1].replace(" ", "")
    if inside == ANY:
        return None
    number = _NUMBER.fullmatch(inside)
    terms = list(_TERM.finditer(f"+{number[1]}")) if number else []
    named = [(term[3], int(term[2] or 1)) for term in terms if term[3] and term[1] == "+"]
    constants = [int(term[0]) for term in terms if term[4]]
    is_whole = number and "".join(term[0] for term in terms) == f"+{number[1]}"
    if not (number and is_whole and named) or len(dict(named)) + len(constants) < len(terms):
        raise Error(f"{token!r} is no placeholder; write {{i}}, {{2*i+1}}, {{rank:02}} or {{*}}")
    named.sort(key=lambda term: -term[1])
    return Number(tuple(named), sum(constants), int(number[2] or 0))


def _names(part: str | Number | None) -> list[str]:
    if isinstance(part, Number):
        return [name for name, _ in part.terms]
    return [ANY] if part is None else []


def _regex(part: str | Number | None) -> str:
    if isinstance(part, Number):
        return r"(\d{1,18})(?!\d)"
    return "(.*)" if part is None else re.escape(part)
