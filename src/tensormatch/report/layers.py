"""The report on two models, and its text."""

from collections.abc import Iterator
from dataclasses import dataclass, field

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

    def __str__(self) -> str:
        lines = [*_findings(self), *_unpaired(self), *self.notes]
        return "\n".join([*filter(None, [self.msg]), *map(printable, lines)])


def _findings(report: ModelReport) -> Iterator[str]:
    outputs = counted(len(report.layers), "paired output")
    if report.first_divergence is not None:
        yield f"first divergence: {report.first_divergence or 'the top-level module'}"
        yield f"  {report.reason}"
        yield from render(Report(report.entries[:1])).split("\n")[1:]
        yield from _trace(report.layers)
    elif not report.ok:
        names = [_title(entry.path) for entry in report.entries if not entry.ok]
        yield f"only one model has {', '.join(names)}; no divergence in {outputs}"
    elif any(entry.max_abs for entry in report.entries):
        largest = number(max(layer.rel_l2 or 0.0 for layer in report.layers))
        bound = "tolerance" if report.tolerance_given else "noise"
        yield f"no divergence: {outputs} within {bound} (relative L2 error up to {largest})"
    else:
        yield f"no divergence: {outputs} identical"


def _trace(layers: list[Layer]) -> Iterator[str]:
    """The errors around the divergence, and at the end."""
    first = next(index for index, layer in enumerate(layers) if layer.diverges)
    near = range(max(first - _BEFORE, 0), min(first + _AFTER + 1, len(layers)))
    diverging = sum(layer.diverges for layer in layers)
    yield f"relative L2 error ({diverging:,} of {len(layers):,} outputs diverge):"
    finals = [i for i, layer in enumerate(layers) if not layer.path and i >= near.stop]
    for index in [*near, *finals[:_NAMED]]:
        layer = layers[index]
        if finals and index == finals[0] > near.stop:
            yield "    ..."
        error = (
            "NaN/inf" if layer.nonfinite else "-" if layer.rel_l2 is None else number(layer.rel_l2)
        )
        yield f"  {'>' if index == first else ' '} {error:<9} {_title(layer.key)}"


def _unpaired(report: ModelReport) -> Iterator[str]:
    for status, side in (("missing", "expected"), ("unexpected", "actual")):
        keys = [entry.path for entry in report.entries if entry.status == status]
        keys.sort(key=lambda key: not _is_final(key))
        if keys:
            more = f" and {len(keys) - _NAMED:,} more" * (len(keys) > _NAMED)
            yield f"only in {side}: {', '.join(map(_title, keys[:_NAMED]))}{more}"
    for key, kind in report.not_compared.items():
        yield f"not compared: {_title(key)}, a {kind}"


def _is_final(key: str) -> bool:
    return key[:1] in ("", ":")


def _title(key: str) -> str:
    return f"the output {key[1:]}".rstrip() if _is_final(key) else key
