"""The name rules of products: matrix products, layers, and contraction by name."""

from collections.abc import Sequence
from string import ascii_letters
from typing import Any

from tensormatch.core.errors import Error
from tensormatch.core.names import Names, distinct, parse_name, position, positions, unify
from tensormatch.tensor import name_rules
from tensormatch.tensor.ops.dispatch import Call, names_of
from tensormatch.tensor.ops.portable import as_tuple

_REST = "..."


def multiplies(call: Call) -> Names:
    """Contracted dimensions lose their names, which are not compared. Batch names must match."""
    left, right = [call.names(parameter) for parameter in call.op.places][-2:]
    return name_rules.multiplied(left, right)


def multiplies_and_adds(call: Call) -> Names:
    """The product is named as in `matmul`, and its names must match the input's."""
    return unify(multiplies(call), call.names())


def pairs(call: Call) -> Names:
    """The result has the name of each vector, and the two must differ."""
    return distinct((*call.names(), *call.names("vec2")))


def measures(call: Call) -> Names:
    """Batch names must match. The last two dimensions take the names of each operand's rows."""
    a, b = call.names("x1"), call.names("x2")
    if min(len(a), len(b)) < 2:
        raise Error(f"cdist needs tensors of at least 2D, not {len(a)}D and {len(b)}D")
    return distinct((*name_rules.batched(a, b), a[-2], b[-2]))


def projects(call: Call) -> Names:
    """The last dimension takes the name of the weight's first, which must match the bias's."""
    product = name_rules.multiplied(call.names(), call.names("weight")[::-1])
    return unify(product, call.names("bias"))


def convolves(call: Call) -> Names:
    """The input's channels are contracted, and the weight's output channels take their place."""
    names, weight = call.names(), call.names("weight")
    at = len(names) - len(weight) + 1
    channels = weight[1 if "transpose" in call.op.name else 0]
    return name_rules.spliced(names, at, at + 1, [channels])


def embeds(call: Call) -> Names:
    """The result has the names of the indices, followed by that of the weight's columns."""
    return distinct((*call.names(), *call.names("weight")[1:]))


def tensordots(call: Call) -> Names:
    """``dims`` may list names that both have. The other dimensions keep their names.

    ``dims`` may also be a count, or the dimensions of each operand.
    """
    a, b, dims = call.names("a"), call.names("b"), call.get("dims")
    if isinstance(dims, int):
        return distinct((*a[: len(a) - dims], *b[dims:]))
    shared = isinstance(dims, str) or all(isinstance(dim, str) for dim in dims)
    left, right = (dims, dims) if shared else dims
    left, right = positions(a, left), positions(b, right)
    call.set("dims", (list(left), list(right)))
    return distinct((*name_rules.without(a, left), *name_rules.without(b, right)))


def dots(call: Call) -> Names:
    """The rule of NumPy's ``dot``, which does not treat leading dimensions as a batch."""
    a, b = call.names("a"), call.names("b")
    return distinct((*a[:-1], *b[:-2], *b[1:][-1:])) if a and b else a + b


def contracts(call: Call) -> Names:
    """The rule of `Tensor.contract`, which it rewrites as a call of ``einsum``."""
    left, right, dims = call.get("input"), call.get("other"), call.get("dims")
    a, b = names_of(left), names_of(right)
    shared = [name for name in a if name is not None and name in b]
    summed = shared if dims is None else [a[at] for at in positions(a, dims)]
    if not summed:
        raise Error(f"There is no name to contract in Tensor{list(a)} and Tensor{list(b)}")
    for name in (*summed, *shared):
        sizes = left.shape[position(a, name)], right.shape[position(b, name)]
        if sizes[0] != sizes[1]:
            raise Error(f"The sizes of {name!r}, {sizes[0]} and {sizes[1]}, do not match")
    terms = [[name or (side, at) for at, name in enumerate(n)] for side, n in enumerate((a, b))]
    kept = [label for label in dict.fromkeys(terms[0] + terms[1]) if label not in summed]
    call.rewrite(_in_letters(terms, kept), left, right)
    return tuple([label if isinstance(label, str) else None for label in kept])


def einsums(call: Call) -> Names | None:
    """An equation in names finds each dimension by name. Kept dimensions keep their names."""
    equation, operands = call.get("equation"), as_tuple(call.args[1:])
    if not isinstance(equation, str):  # The form with lists of integers.
        return None
    each = [names_of(operand) for operand in operands]
    inputs, arrow, output = equation.partition("->")
    texts = inputs.split(",")
    if not call.foreign and not inputs.strip() and any(map(any, each)):
        texts = [" ".join([name or _REST for name in names]) for names in each]
    if len(texts) != len(each):
        raise Error(f"{equation!r} has {len(texts)} terms, but there are {len(each)} operands")
    by_name = not call.foreign and _is_in_names([*texts, output], each)
    terms = [_labels(text, by_name) for text in texts]
    flat = [label for term in terms for label in term if label != _REST]
    once = [label for label in flat if flat.count(label) == 1]
    result = _labels(output, by_name) if arrow else [_REST, *(once if by_name else sorted(once))]

    # An Ellipsis is spelled out as labels that count from its right end, as broadcasting does.
    terms = [_placed(term, names, by_name) for term, names in zip(terms, each, strict=True)]
    rest = sorted({label for term in terms for label in term if isinstance(label, int)})
    kept = [part for label in result for part in (rest if label == _REST else [label])]
    found = tuple([_name_of(label, terms, each) for label in kept])
    if by_name:
        found = tuple(
            [n or (k if isinstance(k, str) else None) for n, k in zip(found, kept, strict=True)]
        )
    if not call.foreign:
        call.rewrite(_in_letters(terms, kept), *operands)
    return distinct(found)


def _is_in_names(texts: list[str], each: list[Names]) -> bool:
    """Whether an equation is in names. Spaces do not prove it: ``"i j -> j i"`` is in letters."""
    terms = [text.replace(_REST, " ").split() for text in texts]
    words = [word for term in terms for word in term]
    names = [name for operand in each for name in operand]
    if any(len(term) > 1 for term in terms):
        return any(len(word) > 1 or word in names for word in words)
    return bool(words) and all(word in names for word in words)


def _labels(text: str, by_name: bool) -> list[Any]:
    before, after = name_rules.around_ellipsis([text.replace(_REST, " ... ")])
    sides = [[*words] if by_name else [*"".join(words)] for words in (before, after or ())]
    for label in sides[0] + sides[1]:
        if not (parse_name(label) if by_name else label in ascii_letters):
            raise Error(f"{label!r} cannot label a dimension in {text.strip()!r}")
    return sides[0] if after is None else [*sides[0], _REST, *sides[1]]


def _placed(term: list[Any], names: Names, by_name: bool) -> list[Any]:
    """The label of each of an operand's dimensions."""
    listed = [label for label in term if label != _REST]
    spare = len(names) - len(listed)
    if spare < 0 or (spare and _REST not in term):
        raise Error(f"The term {' '.join(term)!r} does not fit the dims of Tensor{list(names)}")
    if by_name and len(set(listed)) == len(listed) and all(label in names for label in listed):
        rest = list(range(-spare, 0))
        return [name if name in listed else rest.pop(0) for name in names]
    labels = [part for label in term for part in (range(-spare, 0) if label == _REST else [label])]
    for label, name in zip(labels, names, strict=True):
        if by_name and isinstance(label, str) and name not in (None, label):
            position(names, next((label for label in listed if label not in names), label))
            raise Error(f"Misaligned dims: {' '.join(term)!r} against Tensor{list(names)}")
    return labels


def _name_of(label: Any, terms: list[list[Any]], each: list[Names]) -> str | None:
    """The one name of the dimensions that a kept label joins."""
    joined = [
        names[term.index(label)] for term, names in zip(terms, each, strict=True) if label in term
    ]
    if not joined:
        raise Error(f"Name {label!r} not found in any operand")
    named = list(dict.fromkeys(filter(None, joined)))
    if len(named) > 1:
        raise Error(f"einsum joins the dims {named}, whose names do not match")
    return named[0] if named else None


def _in_letters(terms: Sequence[Sequence[Any]], kept: Sequence[Any]) -> str:
    labels = list(dict.fromkeys([label for term in terms for label in term]))
    if len(labels) > len(ascii_letters):
        raise Error(f"einsum takes at most {len(ascii_letters)} different dimensions")
    *inputs, output = [
        "".join([ascii_letters[labels.index(label)] for label in term]) for term in (*terms, kept)
    ]
    return f"{','.join(inputs)}->{output}"
