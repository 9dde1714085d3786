"""What a checkpoint's keys say: which of their numbers count layers, and what their words mean."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

_DIGITS = re.compile(r"([0-9]+)")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
_SEPARATOR = re.compile(r"[./]")
_COUNTED = re.compile(r"(layer|block|blk|stage|expert|rank|shard)s?[_-]?$", re.IGNORECASE)
_SERIAL = re.compile(r"_([0-9]{1,9})(?=[./]|$)")
_FUSED = re.compile(r"(?:w|to)?(q|k|v|qk|kv|qkv)")
_MODULE_ROLES = {
    "query": "query queries",
    "key": "key keys",
    "value": "value values",
    "output": "o wo out output down",
    "gate": "gate",
    "up": "up",
}
_TENSOR_ROLES = {
    "weight": "weight w kernel scale gamma",
    "bias": "bias beta offset",
    "mean": "mean",
    "variance": "var variance",
}
_LETTERS = {"q": "query", "k": "key", "v": "value"}
_EMBEDDING = re.compile(r"embed|\bemb\b|wte|shared|token")
_HEAD = re.compile(r"head|\bout(put)?\b|logit|unembed|decoder|predictions|classifier|generator")


class Stem(NamedTuple):
    """A key without its numbers. The same weight of every layer or rank has the same stem."""

    parts: tuple[str, ...]
    """The text before, between and after the numbers."""
    widths: tuple[int, ...]
    """How many digits each number is padded to, or 0."""

    def key(self, numbers: Sequence[int]) -> str:
        texts = [f"{number:0{width}}" for number, width in zip(numbers, self.widths, strict=True)]
        return interleaved(self.parts, texts)


class Name(NamedTuple):
    stem: Stem
    numbers: tuple[int, ...]

    def differences(self, other: "Name") -> set[tuple[str, ...]]:
        """The text before each number in which this key differs from another of its stem."""
        pairs = enumerate(zip(self.numbers, other.numbers, strict=True))
        return {self.stem.parts[: at + 1] for at, (own, theirs) in pairs if own != theirs}

    def moved(self, position: int, by: int) -> str:
        """The key whose number at ``position`` is greater ``by`` so much."""
        return self.stem.key([n + by * (at == position) for at, n in enumerate(self.numbers)])


def interleaved(parts: Sequence[str], between: Iterable[str]) -> str:
    return "".join(part + text for part, text in zip(parts, [*between, ""], strict=True))


def shared_start(one: Iterable[object], other: Iterable[object]) -> int:
    """How many items are the same at the start of both."""
    same = [a == b for a, b in zip(one, other, strict=False)]
    return same.index(False) if False in same else len(same)


def parse_names(keys: Iterable[str]) -> dict[str, Name]:
    """Each key as a stem and numbers. The digits in ``w1`` or ``fc2`` are part of the stem."""
    split = {key: _DIGITS.split(key) for key in keys}
    seen: dict[tuple[tuple[str, ...], int], set[str]] = {}
    for pieces in split.values():
        for position, text in enumerate(pieces[1::2]):
            seen.setdefault((tuple(pieces[::2]), position), set()).add(text)
    width_at = {place: _width(*place, texts) for place, texts in seen.items()}
    names = {}
    for key, pieces in split.items():
        parts, numbers, widths = pieces[:1], [], []
        for position, (text, after) in enumerate(zip(pieces[1::2], pieces[2::2], strict=True)):
            width = width_at[tuple(pieces[::2]), position]
            if width is None:
                parts[-1] += text + after
            else:
                parts.append(after)
                numbers.append(int(text))
                widths.append(width)
        names[key] = Name(Stem(tuple(parts), tuple(widths)), tuple(numbers))
    return names


def _width(parts: tuple[str, ...], position: int, texts: Collection[str]) -> int | None:
    """The width to which these numbers are padded, or ``None`` if they count nothing."""
    before, after = "0".join(parts[: position + 1]), "0".join(parts[position + 1 :])
    in_a_word = _SEPARATOR.search(before) and not _SEPARATOR.match(before[-1])
    in_a_module = in_a_word and len(_SEPARATOR.findall(after)) <= 1
    if in_a_module and len(texts) <= 3 and not _COUNTED.search(before):
        return None
    width = max((len(text) for text in texts if text[0] == "0" and text != "0"), default=0)
    fit = all(len(text) <= 9 and f"{int(text):0{width}}" == text for text in texts)
    return width if fit else None


def part_of_a_model(before: str) -> str | None:
    """What a number after this text counts, if that is layers or experts rather than devices."""
    found = re.search(r"(layer|block|blk|expert)s?[^a-z]*$", before.lower())
    return found[1] if found else None


def serial_name(key: str) -> tuple[str, tuple[int, ...]]:
    """A key without the counters that Keras and Flax append, as in ``conv2d_7``, and those."""
    return _SERIAL.sub("", key), tuple(map(int, _SERIAL.findall(key)))


def numbered_name(key: str) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """The text of a key, and all its numbers, also those in words such as ``conv2``."""
    pieces = _DIGITS.split(key)
    return tuple(pieces[::2]), tuple(int(digits[:9]) for digits in pieces[1::2])


def module_of(key: str) -> str:
    """``key`` up to its last separator, with that."""
    return key[: max(key.rfind("."), key.rfind("/")) + 1]


def leaf_of(key: str) -> str:
    """What follows the last separator, such as ``bias``."""
    return key.removeprefix(module_of(key))


@lru_cache(maxsize=1 << 12)
def _words(text: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in _WORD.findall(text))


def _roles_in(words: Iterable[str], table: dict[str, str]) -> list[str]:
    roles = []
    for word in words:
        if table is _MODULE_ROLES and (letters := _FUSED.fullmatch(word)):
            roles += [_LETTERS[letter] for letter in letters[1]]
        roles += [role for role, spellings in table.items() if word in spellings.split()]
    return roles


@lru_cache(maxsize=1 << 12)
def module_roles(key: str) -> list[str]:
    """The projections that a key's innermost module is named after, in order, as in ``qkv``."""
    names = [name for name in _SEPARATOR.split(key) if re.search("[a-zA-Z]", name)]
    for name in reversed(names[-2:]):
        roles = _roles_in(_words(name), _MODULE_ROLES)
        if roles or not _roles_in(_words(name), _TENSOR_ROLES):
            return roles
    return []


@lru_cache(maxsize=1 << 12)
def _tensor_roles(key: str) -> list[str]:
    return _roles_in(_words(leaf_of(key))[-1:], _TENSOR_ROLES)


def contradiction(actual: str, source: str) -> str | None:
    """Why a tensor named ``actual`` should not hold the values of ``source``, if names tell."""
    for roles_of in (module_roles, _tensor_roles):
        claimed, held = roles_of(actual), roles_of(source)
        if claimed and held and set(claimed).isdisjoint(held):
            return f"its name says {' and '.join(claimed)}, but it holds {source}"
    return None


def is_vague_gate(key: str, keys: Collection[str]) -> bool:
    """Whether ``key`` is a ``gate`` beside an ``fc``. In TensorRT-LLM, it is the up projection."""
    return ".gate." in key and key.replace(".gate.", ".fc.") in keys


@lru_cache(maxsize=1 << 12)
def _meaning(key: str) -> frozenset[str]:
    text = " ".join(_words(key))
    kinds = [kind.pattern for kind in (_EMBEDDING, _HEAD) if kind.search(text)]
    glued = re.findall(r"(?<=[A-Za-z_])[0-9]+", key)
    words = [word for word in _words(key) if not word.isdecimal()]
    return frozenset([*words, *glued, *kinds, *module_roles(key), *_tensor_roles(key)])


def likeness(one: str, other: str) -> int:
    """How many words and meanings two keys share."""
    return len(_meaning(one) & _meaning(other))


def look_swapped(one: tuple[str, str], other: tuple[str, str]) -> bool:
    """Whether each of two pairs of keys, actual's and its source's, is more like the other's."""
    (actual, source), (rival, rival_source) = one, other
    prefers_other = likeness(actual, rival_source) > likeness(actual, source)
    return prefers_other and likeness(rival, source) > likeness(rival, rival_source)


def may_be_tied(keys: Iterable[str]) -> bool:
    """Whether all these keys name embeddings or output layers, which models often share."""
    texts = [" ".join(_words(".".join(_SEPARATOR.split(key)[-2:]))) for key in keys]
    return all(_EMBEDDING.search(text) or _HEAD.search(text) for text in texts)
