"""`Site`: one value of the reference, the port's counterpart of it, and the verdict on the two."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tensormatch.core.boxes import Shape
from tensormatch.core.paths import path_pattern
from tensormatch.core.view import ArrayView, View
from tensormatch.models.matching.lookup import Match
from tensormatch.models.traces.keys import Key
from tensormatch.models.traces.trace import Slot, Value
from tensormatch.report.entry import Entry

Kind = Literal[
    "input", "output", "result", "state", "input gradient", "output gradient", "weight gradient"
]
"""A ``result`` is an output of the whole model, and ``state`` what it leaves in a buffer."""
LAST_TOKEN = "<last token>"


class Place(NamedTuple):
    """Names a site, in the same way on every run."""

    key: Key
    kind: Kind

    @property
    def role(self) -> tuple[str, str, Kind]:
        return path_pattern(self.key.module), self.key.part, self.kind

    def __str__(self) -> str:
        if self.kind in ("output", "result"):
            return str(self.key)
        label = f"<{self.kind}>{self.key.part}" if self.kind != "input" else "<input>"
        if self.kind == "input" and self.key.part != "0":
            label += self.key.part
        return str(self.key._replace(part=label))


class Verdict(NamedTuple):
    entry: Entry
    """Its status and statistics, without where and why."""
    excess: float
    """The error as a multiple of its limit."""
    explanation: Any = None
    """For a failure, what `explain_all` needs."""

    @property
    def passed(self) -> bool:
        return self.entry.ok


@dataclass(eq=False)
class Site:
    place: Place
    owner: str
    """The module whose code made the value. For an input, that is the caller."""
    shape: Shape
    sources: list["Site"] = field(default_factory=list)
    """The nearest earlier sites from which data flows here."""
    echo_of: "Site | None" = None
    """The earlier site whose very tensor this is."""
    variable: bool = True
    """Whether it depends on the model's inputs, as a table of positions does not."""
    ranks: frozenset[int] = frozenset()
    """Those of its module's own parameters."""
    bias: View | None = None
    """For the output of a matrix product or convolution, what its module adds."""
    is_leaf: bool = False
    """Whether its module has no submodules."""
    is_float: bool = True
    is_public: bool = False
    """Whether it is a result whose layout callers rely on, as they do not on a cache's."""
    has_padding: bool = False
    """Whether the user's mask applies to it, or to a value that it is made from."""
    step: int = 0
    """For a method such as ``generate``, the call of the model that was running, from 1."""
    rough: list[str] = field(default_factory=list)
    """Why float32 could not remove all coarser rounding since `sources`."""

    match: Match | None = None
    """The port's counterpart, if one is taken to be that."""
    slot: Slot | None = None
    firm: bool = False
    """Whether the structure of the models gave the counterpart, rather than its values."""
    moved: bool = False
    """Whether the port returns that counterpart at another place of a tuple."""
    straightened: bool = False
    """Whether it takes its counterpart as that lies, though another order would match."""
    handed_on: bool = False
    """Whether it was not looked up, because the site that it repeats was."""
    expected_in_port: bool = False
    """Whether its module has a partner in the port, which should have such a value."""
    candidate: Match | None = None
    """Without a counterpart: the port's nearest value, if that is related."""
    refused: Value | None = None
    """What would be its counterpart, had later values not shown that it is something else."""
    reordered: Match | None = None
    """For a firm counterpart that fails: the layout under which it has the right values."""
    is_foldable: bool = True
    """For a counterpart that fails: whether folded weights could explain it."""
    is_stray: bool = False
    """Whether its counterpart is wrong, though the port goes on with the right value."""
    verdict: Verdict | None = None
    excess: float = 0.0
    """The error as a multiple of the floors alone, so that those of two runs can be compared."""
    view: View | None = None
    """The reference's value, which a replay keeps only while the verdict is in doubt."""

    def __post_init__(self) -> None:
        self.depth: int = 1 + max((s.depth for s in self.sources if not s.match), default=0)
        """How many sites its value went through since the port's were last put in."""
        self.cursor: int = max((s.position for s in self.sources), default=-1)
        """The place in the port's running order after which its counterpart should lie."""

    @property
    def has_weights(self) -> bool:
        """Whether it is the output of a module with parameters of its own."""
        return self.place.kind == "output" and bool(self.ranks)

    @property
    def channel_axis(self) -> int:
        is_convolved = len(self.shape) > 3 or max(self.ranks, default=0) > 2
        return 1 if is_convolved else len(self.shape) - 1

    @property
    def is_gradient(self) -> bool:
        return self.place.kind.endswith("gradient")

    @property
    def is_last_token(self) -> bool:
        return self.place.key.part.endswith(LAST_TOKEN)

    @property
    def is_norm(self) -> bool:
        return self.has_weights and self.is_leaf and self.ranks == {1}

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def position(self) -> int:
        return max(self.cursor, self.match.value.position if self.match else -1)

    @property
    def passed(self) -> bool:
        return self.verdict is not None and self.verdict.passed

    @property
    def failed(self) -> bool:
        return self.verdict is not None and not self.verdict.passed

    @property
    def error(self) -> float:
        """The relative L2 error, or zero if it has none."""
        return (self.verdict and self.verdict.entry.rel_l2) or 0.0

    @property
    def follows(self) -> bool:
        """Whether it only repeats an earlier site, on both sides."""
        earlier = self.echo_of and not self.straightened and self.echo_of.match
        return bool(earlier and self.match and earlier.value is self.match.value)


def last_token(site: Site, view: View) -> tuple[Site, View] | None:
    """A site for the last token of a result that is not found whole. A runtime may keep no more."""
    if site.match or (site.echo_of and site.echo_of.match) or not view.dtype.grid:
        return None
    if len(site.shape) not in (2, 3) or site.shape[-2] < 2:
        return None
    key, last = site.place.key, ArrayView(view.read()[..., -1:, :].copy(), view.dtype)
    place = site.place._replace(key=key._replace(part=key.part + LAST_TOKEN))
    return Site(place, site.owner, last.shape, [site], step=site.step), last


def upstream(site: Site) -> Iterator[Site]:
    """The nearest judged sites before ``site``, and all the unjudged ones between."""
    seen, pending = set(site.sources), list(site.sources)
    while pending:
        yield (source := pending.pop())
        if source.verdict is None:
            fresh = [earlier for earlier in source.sources if earlier not in seen]
            seen.update(fresh)
            pending += fresh


def healed(sites: Iterable[Site]) -> set[Site]:
    """The unjudged sites that must be right, because a value that is made from them is."""
    found: set[Site] = set()
    for site in reversed(list(sites)):
        if site.passed or site.is_stray or site in found:
            found.update(source for source in site.sources if source.verdict is None)
    return found


def remarks_before(value: Value, matched: set[Value]) -> list[str]:
    """Those on the port's way to ``value`` from the last values that were compared."""
    remarks, seen, pending = [], {value}, [value]
    while pending:
        for source in pending.pop().sources:
            if isinstance(source, str):
                remarks.append(source)
            elif source not in seen and source not in matched:
                seen.add(source)
                pending.append(source)
    return remarks


def is_fine(site: Site) -> bool:
    """Whether no coarse rounding reaches a graph's value from the last ones that were compared."""
    if not (site.match and site.match.value.sources) or site.follows:
        return False
    given = {each.match.value for each in upstream(site) if each.match}
    return not remarks_before(site.match.value, given)
