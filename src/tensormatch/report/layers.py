"""The report on two models, and its text."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from tensormatch.report.model import Report
from tensormatch.report.text import render
from tensormatch.report.words import counted, number, printable

_BEFORE, _AFTER = 3, 2
"""The layers that are shown on each side of the first that diverges."""
_NAMED = 4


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
    """Its first entry is the first layer that diverges, if one does."""

    first_divergence: str | None = None
    """A module's path. It is empty if the fault lies in the whole model's own code."""
    reason: str | None = None
    layers: list[Layer] = field(default_factory=list)
    """The paired outputs, in the order of running."""
    noise: float = 0.0
    """The largest relative L2 error before any divergence."""
    precision: str = "float32"
    """The coarsest float type among the outputs."""
    tolerance_given: bool = False

    @property
    def ok(self) -> bool:
        return self.first_divergence is None and super().ok


def render_layers(report: ModelReport, *, everything: bool = False, blocks: bool = False) -> str:
    """As `render`, but ``everything`` lists every layer's error, and all that are unpaired."""
    findings = _findings(report, blocks)
    lines = [*findings, *_trace(report.layers, everything), *_unpaired(report, everything)]
    return "\n".join([*filter(None, [report.msg]), *map(printable, lines + report.notes)])


def _findings(report: ModelReport, blocks: bool) -> Iterator[str]:
    outputs = counted(len(report.layers), "paired output")
    if report.first_divergence is not None:
        yield f"first divergence: {report.first_divergence or 'the top-level module'}"
        yield f"  {report.reason}"
        yield from render(Report(report.entries[:1]), blocks=blocks).split("\n")[1:]
    elif not report.ok:
        names = [_title(entry.path) for entry in report.entries if not entry.ok]
        yield f"only one model has {', '.join(names)}; no divergence in {outputs}"
    elif any(entry.max_abs for entry in report.entries):
        largest = number(max(layer.rel_l2 or 0.0 for layer in report.layers))
        bound = "tolerance" if report.tolerance_given else "noise"
        yield f"no divergence: {outputs} within {bound} (relative L2 error up to {largest})"
    else:
        yield f"no divergence: {outputs} identical"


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
        yield f"  {mark} {'NaN/inf' if layer.nonfinite else error:<9} {_title(layer.key)}"


def _unpaired(report: ModelReport, everything: bool) -> Iterator[str]:
    for status, side in (("missing", "expected"), ("unexpected", "actual")):
        keys = [entry.path for entry in report.entries if entry.status == status]
        keys.sort(key=lambda key: not _is_final(key))
        if keys:
            named = len(keys) if everything else _NAMED
            more = f" and {len(keys) - named:,} more" * (len(keys) > named)
            yield f"only in {side}: {', '.join(map(_title, keys[:named]))}{more}"
    for key, kind in report.not_compared.items():
        yield f"not compared: {_title(key)}, a {kind}"


def _is_final(key: str) -> bool:
    return key[:1] in ("", ":")


def _title(key: str) -> str:
    return f"the output {key[1:]}".rstrip() if _is_final(key) else key
