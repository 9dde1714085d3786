"""Saves both sides of a failure, and spells the ``tensormatch diff`` command that repeats it."""

import shlex
from collections.abc import Callable, Iterator
from pathlib import Path

from tensormatch.backends.containers import Leaf, Leaves, leaves
from tensormatch.backends.numbers import Numbers
from tensormatch.check.comparison import Comparison
from tensormatch.check.criteria.baseline import Rounding
from tensormatch.check.options import DEFAULTS, OPTIONS, Options
from tensormatch.core.errors import Error
from tensormatch.core.view import ArrayView, View
from tensormatch.formats import save
from tensormatch.report.model import Report
from tensormatch.report.words import printable

_STORAGE = {"device", "stride", "layout"}


class SavedFailure:
    """The tensors of one failure, written to a ``scratch`` folder until it has failed a test.

    They are saved renamed and filtered, as they were compared.
    """

    def __init__(self, report: Report, comparison: Comparison, scratch: Path) -> None:
        pairing, options = comparison.pairing, comparison.options
        sides = {
            "actual": _tensors(pairing.actual, pairing.expected),
            "expected": _tensors(pairing.expected, pairing.actual),
        }
        rounding = options.baseline if isinstance(options.baseline, Rounding) else None
        if rounding is not None:  # The command takes only a baseline, and needs one for each path.
            own = leaves(rounding.baseline) if rounding.baseline is not None else {}
            options = options._replace(
                baseline={p: own.get(p, x) for p, x in sides["expected"].items()}
            )
        for role in ("mask", "baseline"):
            if getattr(options, role) is not None:
                sides[role] = _tensors(leaves(getattr(options, role)), {})
        self._files = {role: scratch / f"{role}.safetensors" for role in sides}
        for role, tensors in sides.items():
            try:
                save(tensors, self._files[role])
            except Error as error:  # The scratch folder's name would mean nothing to the user.
                raise Error(str(error).replace(str(self._files[role]), role)) from error

        paths = sides["actual"].keys() | sides["expected"].keys()
        failures = [entry for entry in report.entries if not entry.ok]
        problems = {problem for entry in failures for problem in entry.problems}
        untyped = any(isinstance(v, Numbers) for side in sides.values() for v in side.values())
        if untyped and "dtype" not in problems:
            options = options._replace(check_dtype=False)
        self._lost = sorted(problems & _STORAGE)
        """What the failure depends on, but the files or the command cannot hold."""
        if rounding is not None:
            self._lost.append("the checks of types and of bias, and the room for conditioning")
        if any(entry.path not in paths for entry in failures):
            self._lost.append("values that are no tensors")
        self._flags = [*_flags(options), *self._overrides(options, paths)]

    def keep(self, stem: Path, shown: Callable[[Path], str]) -> list[str]:
        """Move the files to their place. Returns the command, and any caveat."""
        stem.parent.mkdir(parents=True, exist_ok=True)
        kept = {
            role: shown(file.replace(f"{stem}.{file.name}")) for role, file in self._files.items()
        }
        words = ["tensormatch", "diff", kept.pop("actual"), kept.pop("expected")]
        words += [f"--{role}={file}" for role, file in kept.items()] + self._flags
        lines = [printable(shlex.join(words))]
        if self._lost:
            lines.append(f"(this leaves out: {', '.join(self._lost)})")
        return lines

    def _overrides(self, options: Options, paths: set[str]) -> Iterator[str]:
        for glob, matches, changes in options.overrides or ():
            spelled = {name: v for name, v in changes.items() if isinstance(v, int | float)}
            self._lost += [f"the {name} for {glob!r}" for name in changes if name not in spelled]
            if spelled and any(map(matches, paths)):
                settings = ",".join(f"{name}={value}".lower() for name, value in spelled.items())
                yield f"--override={glob}:{settings}"


def _flags(options: Options) -> Iterator[str]:
    """The flags for the numbers and switches that differ from their defaults."""
    if options.close and not options.has_criterion:
        yield "--close"
    of_storage = {f"check_{problem}" for problem in _STORAGE}  # Saving does not keep that.
    for name, option in OPTIONS.items():
        value, flag = getattr(options, name), option.flag
        if flag is None or flag.metavar == "FILE" or name in of_storage:
            continue
        if isinstance(value, int | float) and value != getattr(DEFAULTS, name):
            yield f"{flag.name}={value!r}" if flag.metavar else flag.name
    if options.names:
        yield f"--names={','.join(name or '*' for name in options.names)}"


def _tensors(side: Leaves, other: Leaves) -> dict[str, View]:
    return {p: _typed(leaf, other.get(p)) for p, leaf in side.items() if isinstance(leaf, View)}


def _typed(view: View, other: Leaf | None) -> View:
    """Python's numbers take the other side's type, as they did in the comparison."""
    if isinstance(view, Numbers) and isinstance(other, View):
        alike = bool(view.nominal.grid) == bool(other.dtype.grid)
        if alike and (stored := view.rounded_to(other.dtype).stored_as(other.dtype)):
            return ArrayView(stored.data, stored.dtype)
    return view
