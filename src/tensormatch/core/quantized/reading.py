"""Reads a quantized tensor's codes and terms for one box, or for scattered points.

A term, such as the scales, comes as float32 with a value for each group that is touched. `spread`
then turns anything of that shape into a value for each code.
"""

import threading
import weakref

import numpy as np

from tensormatch.core.boxes import Box
from tensormatch.core.quantized.groups import Groups
from tensormatch.core.view import Points, View

_KEPT = 1 << 21
"""The most codes that a thread keeps."""
_last = threading.local()


class InBox:
    """A scan reads a box's values and then their errors, so the second can reuse the first."""

    def __init__(self, codes: View, groups: Groups, box: Box) -> None:
        self.source, self.groups, self.box = weakref.ref(codes), groups, box
        self.codes = codes.read(box)
        self.covering = groups.covering(box)
        self.terms: weakref.WeakKeyDictionary[View, np.ndarray] = weakref.WeakKeyDictionary()

    def keep(self) -> None:
        """Keep this for `again`, unless that would hold on to much memory, or to the user's."""
        codes = self.source()
        is_worth = codes is not None and codes.data is None and self.codes.size <= _KEPT
        _last.read = self if is_worth else None

    @classmethod
    def again(cls, codes: View, groups: Groups, box: Box) -> "InBox":
        """What this thread has just read, if that is the same; otherwise a new reading."""
        last, _last.read = getattr(_last, "read", None), None
        if (
            last is not None
            and last.source() is codes
            and last.groups is groups
            and last.box == box
        ):
            return last
        return cls(codes, groups, box)

    def term(self, view: View) -> np.ndarray:
        if (found := self.terms.get(view)) is None:
            parts = zip(self.covering, view.shape, strict=True)
            box = tuple([part if size > 1 else slice(0, 1) for part, size in parts])
            found = self.terms[view] = view.values(box).astype(np.float32, order="C")
        return found

    def spread(self, term: np.ndarray) -> np.ndarray:
        return self.groups.spread(term, self.box)


class AtPoints:
    def __init__(self, codes: View, groups: Groups, points: Points) -> None:
        self.codes, self.points = codes.take(points), groups.at(points)

    def term(self, view: View) -> np.ndarray:
        points = tuple([at * (size > 1) for at, size in zip(self.points, view.shape, strict=True)])
        return view.dtype.decode(view.take(points)).astype(np.float32)

    def spread(self, term: np.ndarray) -> np.ndarray:
        return term
