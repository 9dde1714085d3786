"""Packed 4-bit values whose nibbles are in another order within each byte or word."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from tensormatch.core.boxes import inverse
from tensormatch.core.packing import AWQ_PLACES
from tensormatch.explain.claims import EVIDENCE_BITS, Claim, guess
from tensormatch.explain.evidence import Evidence
from tensormatch.explain.sample import widened

_AWQ_ORDERS = list(AWQ_PLACES), list(inverse(AWQ_PLACES))


def swapped_nibbles(evidence: Evidence) -> Iterator[Claim]:
    """Each word of actual has the nibbles of expected's word, in one other order."""
    dtype = evidence.actual.dtype
    can_be_packed = dtype.kind in ("int", "uint") and dtype.bits in (8, 16, 32, 64)
    if not can_be_packed or dtype is not evidence.expected.dtype:
        return
    sample = evidence.sample
    actual, expected = (_nibbles(side[sample.bad][:64]) for side in sample.carried)
    # Whether expected's nibble i, by row, equals actual's nibble j in every word.
    agree = (expected[:, :, None] == actual[:, None, :]).all(0)
    order: list[int] = []
    for row in agree:
        free = [place for place in row.nonzero()[0].tolist() if place not in order]
        if not free:
            return
        order.append(len(order) if len(order) in free else free[0])
    undone = evidence.actual.map(partial(_reordered, order), dtype)
    yield Claim(
        evidence,
        guess("reinterpreted", _text(order), None, nibbles=order),
        [evidence.pair._replace(actual=undone)],
        actual=widened(undone, _reordered(order, sample.carried[0])),
        needed=EVIDENCE_BITS,
    )


def _unsigned(words: np.ndarray) -> np.ndarray:
    return words.view(f"u{words.itemsize}")


def _nibbles(words: np.ndarray) -> np.ndarray:
    """One row for each word, with its nibbles from the lowest."""
    words = _unsigned(words)
    return words[:, None] >> np.arange(0, 8 * words.itemsize, 4, dtype=words.dtype) & 15


def _reordered(order: list[int], words: np.ndarray) -> np.ndarray:
    """The words with nibble ``i`` taken from nibble ``order[i]``."""
    bits = _unsigned(words)
    result = np.zeros_like(bits)
    for place, source in enumerate(order):
        result |= (bits >> 4 * source & 15) << 4 * place
    return result.view(words.dtype)


def _text(order: list[int]) -> str:
    places = range(len(order))
    if order == [place ^ 1 for place in places]:
        return "the two nibbles of each byte are swapped: 4-bit values packed in the other order"
    if order == list(reversed(places)):
        return "the nibbles of each word are reversed: 4-bit values packed in the other order"
    text = f"the nibbles of each word are in another order: expected's are actual's {order}"
    return text + (", as between AWQ's packing and a plain one" if order in _AWQ_ORDERS else "")
