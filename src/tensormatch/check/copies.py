"""Copies of small operands, from which a failure's report can be built when it is first read.

A report takes ten times as long as the verdict, and code that catches failures seldom reads it.
"""

from collections.abc import Sequence
from typing import Any

from tensormatch.backends.numbers import Numbers
from tensormatch.check.options import Options
from tensormatch.core.view import ArrayView

_ROOM = 2 << 20
"""Bytes. Past this, copying would add too much to a report that is read after all."""


def copies(views: Sequence[Any], options: Options) -> list[Any] | None:
    """A copy of each view, with ``None`` left as it is; or ``None`` if that would not serve."""
    if options.check_layout or options.overrides or options.executor:  # Storage may matter.
        return None
    room = _ROOM
    for view in filter(None, views):
        if not isinstance(view, ArrayView) or view.present or view.quantization or view.labels:
            return None
        if isinstance(view, Numbers) and view.mixed:  # Its report reads the user's list again.
            return None
        room -= view.data.nbytes
    if room < 0:
        return None
    made = [view and view.replace(data=view.data.copy("K")) for view in views]
    if options.check_stride and [v and v.strides for v in made] != [v and v.strides for v in views]:
        return None
    return made
