"""`Findings`: what a comparison of two models found, before it is put into words."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from tensormatch.check.options import Options
from tensormatch.core.errors import Error
from tensormatch.models.matching.blame import Fault
from tensormatch.models.matching.precision import Precision
from tensormatch.models.matching.sites import Site
from tensormatch.models.traces.trace import Trace


@dataclass
class Findings:
    sites: Sequence[Site]
    port: Trace
    precision: Precision
    faults: list[Fault]
    opaque: dict[str, str]
    """The objects in the reference's output that hold no tensors."""
    replayed: bool = True
    """Whether each error is a module's own, and not also what it inherits."""
    flips: int = 0
    """How many of the port's choices the reference followed against its own."""
    tie: Site | None = None
    """The reference's choice whose near ties explain the first fault, if it was not replayed."""
    unchecked: str | None = None
    """Why half precision was not rechecked in float32, if it was not."""
    notes: list[str] = field(default_factory=list)

    def add(self, faults: Iterable[Fault]) -> None:
        """Take in the faults that another check found. A module keeps its first reason."""
        known = {fault.module for fault in self.faults}
        self.faults += [fault for fault in faults if fault.module not in known]
        order = {site.place: place for place, site in enumerate(self.sites)}
        self.faults.sort(key=lambda fault: order.get((fault.lost or fault.site).place, len(order)))


def names_of(trace: Trace, order: Iterable[str], options: Options) -> dict[str, str]:
    """The paths of the port's modules in running order, by the names that the reference has."""
    rename: Callable[[str], str] = options.selection.renamed
    names: dict[str, str] = {}
    for path in dict.fromkeys(call.module for call in trace.calls if call.module):
        if (first := names.setdefault(rename(path), path)) != path:
            raise Error(f"rename_keys gives {first!r} and {path!r} one path, {rename(path)!r}")
    own = {options.selection.renamed_toward(names, path): path for path in order if path}
    return {own.get(name, name): path for name, path in names.items()}
