"""The report on two models, and its text."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from tensormatch.core.words import counted, first_few
from tensormatch.report import charts
from tensormatch.report.details import details
from tensormatch.report.entry import Overview
from tensormatch.report.model import Report
from tensormatch.report.words import as_text, number

_BEFORE, _AFTER = 3, 2
"""The layers that are shown on each side of the first that diverges."""
_NAMED, _LISTED = 4, 8


class _TopLevel(str):
    """An empty path that is true, so that ``assert not report.first_divergence`` is safe."""

    def __bool__(self) -> bool:
        return True


TOP_LEVEL = _TopLevel()


@dataclass(frozen=True, slots=True)
class Layer:
    """One output of one call of a module."""

    path: str
    """The module's. The whole model's is empty."""
    key: str
    """As in a recording, and as the path of its entry."""
    rel_l2: float | None
    """``None`` if it has no finite value, as when the shapes differ."""
    nonfinite: bool
    diverges: bool


@dataclass(repr=False, eq=False)
class ModelReport(Report):
    """The result of `compare_models`. Its first entries belong to `faulty`, one to each."""

    faulty: list[str] = field(default_factory=list)
    """The paths in the reference of the modules that are wrong by themselves, in running order."""
    reasons: list[str] = field(default_factory=list)
    """Why each of them is blamed."""
    first_divergence: str | None = None
    """The first of `faulty`. It is `TOP_LEVEL` if the fault lies in the whole model's own code."""
    reason: str | None = None
    layers: list[Layer] = field(default_factory=list)
    """The paired outputs, in the order of running."""
    noise: float = 0.0
    """The largest relative L2 error of a layer that is right."""
    precision: str = "float32"
    """The coarsest float type in which either model computes."""
    tolerance_given: bool = False
    replayed: bool = False
    """Whether each layer's error is its own. Otherwise it includes what the layer inherits."""

    @property
    def ok(self) -> bool:
        return self.first_divergence is None and super().ok

    def to_text(self, *, everything: bool = False, blocks: bool = False) -> str:
        """As for any report, but ``everything`` lists every layer's error and unpaired output."""
        lines = [conclusion(self)]
        lines += _faults(self, everything, blocks)
        if everything or not self.replayed:
            lines += _trace(self.layers, everything)
        lines += unpaired(self, everything)
        return as_text(self.msg, lines + self.notes)

    def _overview(self) -> Overview:
        lines = [*_reasons(self), *unpaired(self, everything=False), *self.notes]
        overview = Overview(conclusion(self), lines)
        if self.layers:
            points = [
                charts.LayerPoint(in_words(x.key), x.rel_l2, x.nonfinite, x.diverges)
                for x in self.layers
            ]
            chart = charts.layer_errors(points, overview.title, own=self.replayed)
            overview = overview._replace(chart=f'<section id="layers">{chart}</section>')
        if self.faulty:  # Any other failure only follows from these.
            overview = overview._replace(cards=len(self.faulty))
        return overview


def conclusion(report: ModelReport) -> str:
    if report.faulty and report.replayed:
        names = [module_in_words(path) for path in report.faulty]
        return f"{counted(len(names), 'faulty module')}: {first_few(names, _NAMED)}"
    if (path := report.first_divergence) is not None:
        return f"first divergence: {module_in_words(path)}"
    outputs = counted(len(report.layers), "paired output")
    if not report.ok:
        names = [in_words(entry.path) for entry in report.entries if not entry.ok]
        return f"only one model has {', '.join(names)}; no divergence in {outputs}"
    if not any(entry.max_abs for entry in report.entries):
        return f"no divergence: {outputs} identical"
    largest = number(max(layer.rel_l2 or 0.0 for layer in report.layers))
    bound = "tolerance" if report.tolerance_given else "noise"
    return f"no divergence: {outputs} within {bound} (relative L2 error up to {largest})"


def _reasons(report: ModelReport) -> list[str]:
    pairs = zip(report.faulty, report.reasons, strict=True)
    return [f"{module_in_words(path)}: {reason}" for path, reason in pairs]


def _faults(report: ModelReport, everything: bool, blocks: bool) -> Iterator[str]:
    """Each faulty module with its cause, and the first few also with where its errors lie."""
    reasons = _reasons(report)
    shown = len(reasons) if everything else _LISTED
    for place, (reason, entry) in enumerate(zip(reasons[:shown], report.entries, strict=False)):
        yield reason
        if everything or len(reasons) == 1:
            yield from Report([entry]).to_text(blocks=blocks).split("\n")[1:]
            continue
        wanted = ("where", "why") if place < _NAMED else ("why",)
        for label, line in details(entry):
            if label in wanted and (label != "why" or entry.causes):
                yield f"  {label:<8} {line}"
    if len(reasons) > shown:
        yield f"... and {len(reasons) - shown:,} more; to_text(everything=True) has them all"


def _trace(layers: list[Layer], everything: bool) -> Iterator[str]:
    """The errors around the divergence, and at the end."""
    diverging = [index for index, layer in enumerate(layers) if layer.diverges]
    if everything:
        shown = list(range(len(layers)))
    elif diverging:
        near = range(len(layers))[max(diverging[0] - _BEFORE, 0) : diverging[0] + _AFTER + 1]
        finals = [index for index, layer in enumerate(layers) if not layer.path]
        shown = sorted({*near, *finals[:_NAMED]})
    else:
        return
    yield f"relative L2 error ({len(diverging):,} of {len(layers):,} outputs diverge):"
    for before, index in pairwise([shown[0], *shown]):
        if index > before + 1:
            yield "    ..."
        layer = layers[index]
        error = "-" if layer.rel_l2 is None else number(layer.rel_l2)
        mark = ">" if [index] == diverging[:1] else " "
        yield f"  {mark} {'NaN/inf' if layer.nonfinite else error:<9} {in_words(layer.key)}"


def unpaired(report: ModelReport, everything: bool) -> Iterator[str]:
    for status, side in (("missing", "expected"), ("unexpected", "actual")):
        keys = [entry.path for entry in report.entries if entry.status == status]
        keys.sort(key=lambda key: not _is_final(key))
        if keys:
            names = [in_words(key) for key in keys]
            yield f"only in {side}: {first_few(names, len(names) if everything else _NAMED)}"
    for key, kind in report.not_compared.items():
        yield f"not compared: {in_words(key)}, a {kind}"


def _is_final(key: str) -> bool:
    return key[:1] in ("", ":")


def module_in_words(path: str) -> str:
    return "the top-level module" if path == TOP_LEVEL else path


def in_words(key: str) -> str:
    return f"the output {key[1:]}".rstrip() if _is_final(key) else key
