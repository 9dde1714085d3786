"""What happens at each site: a search for its counterpart, or a repeat of an earlier search."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tensormatch.check.criteria.baseline import Rounding
from tensormatch.core.view import ArrayView, View
from tensormatch.models.matching.counterparts import Counterparts, public_parts
from tensormatch.models.matching.judging import Judge, are_identical
from tensormatch.models.matching.layouts import PLAIN
from tensormatch.models.matching.lookup import Match, Wanted
from tensormatch.models.matching.precision import Precision, typical_error, typical_size
from tensormatch.models.matching.sites import Place, Site, Verdict, upstream
from tensormatch.models.matching.trends import misfit, refuse_trend
from tensormatch.models.replay.partners import Partners
from tensormatch.models.replay.running import Arrival
from tensormatch.models.runtimes.torch_state import ARGUMENTS
from tensormatch.models.traces.keys import Key
from tensormatch.models.traces.samples import Sample
from tensormatch.models.traces.trace import Call, Kept, Slot, Trace, Value

_SURELY = 4e-4
"""A value that is nearer than this plus a few layers' noise needs no other evidence."""
_TAIL = 4.0
"""The most by which the noise of one slice may exceed that of the whole."""
_DRAW = 3.0
"""The noise of one quantized channel, as a multiple of the whole's error on a typical value."""


@dataclass
class Plan:
    """What earlier runs have shown about the counterparts of sites."""

    trusted: set[tuple[Place, Value]] = field(default_factory=set)
    """These take that value even if it is not near, since no other site is nearer to it."""
    dismissed: set[Place] = field(default_factory=set)
    """These have none, though the port has a value that looks like it."""
    stray: set[Place] = field(default_factory=set)
    """These have a wrong one under their key, which must be reported but not put in."""
    reordered: set[Place] = field(default_factory=set)
    """These have theirs in another order, though its shape is the same."""
    plain: set[Place] = field(default_factory=set)
    """These must take theirs as it lies, since that is how the port goes on to use it."""


@dataclass
class Port:
    """The side that is under test, with all that is needed to judge its values."""

    trace: Trace
    precision: Precision
    judge: Judge
    partners: Partners = field(default_factory=dict)
    any_order: bool = False
    """Whether its outputs may have their axes in any order."""
    weight_gradients: Mapping[Place, Match] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.counterparts = Counterparts(self.trace, self.judge.options.selection.renamed)
        self.calls = {(call.module, call.number): call for call in self.trace.finished}

    def verdict(self, site: Site, expected: View, yardsticks: Sequence[View] = ()) -> Verdict:
        assert site.match is not None
        actual = site.match.facing(site.shape)
        verdict = self._by_size(site, actual, expected, yardsticks)
        if yardsticks and (margin := verdict.entry.margin):
            mask = self.mask(site)
            refuse_trend(verdict.entry, site, actual, expected, mask, self.precision, margin.noise)
        return verdict

    def _by_size(
        self, site: Site, actual: View, expected: View, yardsticks: Sequence[View]
    ) -> Verdict:
        unit = self.precision.unit(actual.dtype, expected.dtype, norm=site.is_norm)
        judged = partial(self.judge.verdict, site.place, expected=expected, mask=self.mask(site))
        verdict = judged(actual, rounding=Rounding(nudged=yardsticks, unit=unit))
        margin = verdict.entry.margin
        if margin is None or margin.passed or margin.test not in ("slice", "value"):
            return verdict
        # If the tokens have much in common, a channel's quantization error is much the same for
        # all of them. It is then a single draw from the whole's noise, whatever the channel's size.
        is_drawn = self.precision.quantized is not None and _follows_weights(site)
        if not yardsticks or (margin.ratio > _TAIL and not is_drawn):
            return verdict
        floor = None
        if is_drawn:
            usual = margin.noise * typical_size(expected)
            floor = _DRAW * max(usual, typical_error(yardsticks[0], expected))
        # One rounded score moves a token's whole row, so noise has heavy tails, and the port's
        # fall on other tokens than the yardstick's. Any slice may have twice the worst of those.
        worst = max(judged(each, rounding=Rounding(unit=unit)).excess for each in yardsticks)
        unit = min(max(2 * worst * unit, unit), _TAIL * max(unit, margin.noise))
        return judged(actual, rounding=Rounding(nudged=yardsticks, unit=unit, floor=floor))

    def state(self) -> dict[Key, Kept]:
        """What the run left in the port, by the paths of the reference's modules."""
        paths = {other: path for path, other in self.partners.items()}
        return {
            key._replace(module=paths[key.module]): kept
            for key, kept in self.trace.state.items()
            if key.module in paths and not (self.any_order and key.part.startswith(ARGUMENTS))
        }

    def is_near(self, match: Match, layers: int = 4) -> bool:
        return match.score < _SURELY + layers * self.precision.noise

    def may_fold(self, site: Site, expected: View) -> bool:
        """A mapping does not show what the port did with a value, so the value itself must tell."""
        assert site.match is not None
        if self.trace.outputs is not None:
            return True
        actual = site.match.facing(site.shape)
        if not (site.is_float and site.shape and actual.shape == site.shape):
            return False
        axes = {site.channel_axis, len(site.shape) - 1}
        score = min(misfit(actual, expected, self.mask(site), axis) for axis in axes)
        return self.is_near(site.match._replace(score=score), 4 + site.depth)

    def mask(self, site: Site) -> View | None:
        if site.place.kind == "weight gradient":
            return None
        return self.judge.mask(site.place.key, site.shape)

    def replacement(self, site: Site, expected: View) -> View | None:
        """The port's value. The padding was not compared, so that stays the reference's own."""
        assert site.match is not None
        actual = site.match.facing(site.shape)
        if site.is_stray or isinstance(actual, Sample) or actual.shape != expected.shape:
            return None
        if are_identical(actual, expected):
            return None
        if (mask := self.mask(site)) is None:
            return actual
        joined = np.where(mask.read(), expected.dtype.encode(actual.values()), expected.read())
        return ArrayView(joined, expected.dtype)


class Search:
    """Gives each site a counterpart if it has one, and a verdict by the criterion's floors."""

    def __init__(self, port: Port, plan: Plan) -> None:
        self.port, self.plan, self._state = port, plan, port.state()
        self._out_of_step: set[str] = set()
        """Modules whose calls no longer pair by number: the port splits its work otherwise."""

    def visit(self, arrivals: Mapping[str, Arrival]) -> Mapping[str, View]:
        selects, public = self.port.judge.selects, public_parts(arrivals)
        arrivals = {p: a for p, a in arrivals.items() if selects(a.site.place.key)}
        if not arrivals:
            return {}
        wanted = {part: Wanted(a.view, self.port.mask(a.site)) for part, a in arrivals.items()}
        place = next(iter(arrivals.values())).site.place
        slots = self._slots(place)
        keyed = self.port.counterparts.by_key(place, wanted)
        paired = {**self._paired(place, wanted, slots), **keyed}
        replacements = {}
        for part, (site, view, forward) in arrivals.items():
            site.expected_in_port = place.kind == "output" and bool(slots) and len(wanted) == 1
            site.is_public = place.kind == "result" and part in public
            if place.kind == "state":
                self._find_state(site, wanted[part])
            elif place.kind.endswith("gradient"):
                self._find_gradient(site, forward)
            elif part in paired:
                self._take(site, wanted[part], paired[part])
                site.moved = place.kind != "input" and slots.get(part, site.slot) is not site.slot
            elif site.expected_in_port and _are_smaller(slots.values(), site):
                site.echo_of = None  # Its partner returns too little, whatever other modules have.
            elif place.kind != "result" or self.port.trace.outputs is None:
                self._look_up(site, wanted[part], slots)
            self._judge(site, wanted[part])
            if site.match and place.kind != "result" and (new := self.port.replacement(site, view)):
                replacements[part] = new
        return replacements

    def _slots(self, place: Place) -> Mapping[str, Slot]:
        if place.kind == "result":
            return self.port.trace.outputs or {}
        call = None if place.kind == "state" else self._call(place)
        return {} if call is None else call.inputs if place.kind == "input" else call.outputs

    def _call(self, place: Place) -> Call | None:
        partner = self.port.partners.get(place.key.module)
        return None if partner is None else self.port.calls.get((partner, place.key.call))

    def _paired(
        self, place: Place, wanted: Mapping[str, Wanted], slots: Mapping[str, Slot]
    ) -> Mapping[str, Slot]:
        if place.kind == "result":
            return self.port.counterparts.in_result(wanted, slots)
        if not slots or place.key.module in self._out_of_step or place.kind.endswith("gradient"):
            return {}
        paired = self.port.counterparts.in_call(wanted, slots)
        if not paired and place.kind == "output":
            self._out_of_step.add(place.key.module)
        return paired

    def _take(self, site: Site, wanted: Wanted, slot: Slot) -> None:
        counterparts, value = self.port.counterparts, slot.value
        site.firm, site.slot, site.is_stray = True, slot, site.place in self.plan.stray
        site.match = counterparts.facing(wanted, value, site, self.port.any_order)
        if site.place.kind != "result" and self._is_reordered(site):
            site.match = counterparts.reordering(wanted, value) or site.match

    def _is_reordered(self, site: Site) -> bool:
        return any(each and each.place in self.plan.reordered for each in (site, site.echo_of))

    def _look_up(self, site: Site, wanted: Wanted, slots: Mapping[str, Slot]) -> None:
        site.straightened = site.place in self.plan.plain
        earlier = None if site.straightened else site.echo_of
        if earlier is not None and self.port.judge.selects(earlier.place.key):
            site.handed_on = True
            return
        hints = [slot.value for slot in slots.values()]
        if site.is_last_token:
            match = self.port.counterparts.as_last_token(wanted)
        else:
            match = self.port.counterparts.by_value(wanted, site.cursor, hints)
        if match is None:
            return
        # A mapping seldom has an input, which may lie very near to the next sum of a residual.
        is_rare = site.place.kind == "input" and self.port.trace.outputs is None
        if (
            self.port.is_near(match, 1 if is_rare else 4)
            or (site.place, match.value) in self.plan.trusted
        ):
            site.match = match._replace(layout=PLAIN) if site.straightened else match
            site.slot = match.value.slot if site.place.kind == "output" else None
        elif site.variable and site.place not in self.plan.dismissed and wanted.kind == "float":
            site.candidate = match

    def _find_state(self, site: Site, wanted: Wanted) -> None:
        """A cache may have its channels in another order."""
        value, site.firm = self._state[site.place.key].value, True
        site.match = self.port.counterparts.reordering(wanted, value) or Match(value, PLAIN, 0.0)

    def _find_gradient(self, site: Site, forward: Site | None) -> None:
        if forward is None:
            site.match, site.firm = self.port.weight_gradients.get(site.place), True
        elif forward.match and forward.slot and forward.slot.gradient:
            site.match = forward.match._replace(value=forward.slot.gradient)
            site.firm = forward.firm

    def _is_dismissed(self, site: Site, match: Match) -> bool:
        if site.place.kind == "result" and site.firm:
            return False
        repeats = site.echo_of is not None and site.echo_of.refused is match.value
        return repeats or site.place in self.plan.dismissed

    def _judge(self, site: Site, wanted: Wanted) -> None:
        beside_padding = wanted.mask is None and any(each.has_padding for each in site.sources)
        site.has_padding = wanted.mask is not None or beside_padding
        if (match := site.match) is None:
            return
        verdict = None if self._is_dismissed(site, match) else self.port.verdict(site, wanted.view)
        if verdict is None or (beside_padding and self._may_be_padding(site, verdict)):
            site.refused, site.match, site.slot = match.value, None, None
            return
        site.verdict, site.excess = verdict._replace(explanation=None), verdict.excess
        if not verdict.passed:
            site.view = self.port.trace.store.keep(wanted.view)
            if site.firm and site.place.kind != "result":
                site.reordered = self.port.counterparts.reordering(wanted, match.value)
                site.is_foldable = bool(site.reordered) or self.port.may_fold(site, wanted.view)

    def _may_be_padding(self, site: Site, verdict: Verdict) -> bool:
        """The mask does not fit tokens that were regrouped, as for an expert. Later values tell."""
        error = verdict.entry.rel_l2
        is_gross = error is None or error > 4 * self.port.precision.noise
        return site.place.kind != "result" and not verdict.passed and is_gross


class Repeat:
    """Gives each site the counterpart that a search found, and shows the visit to ``watch``."""

    def __init__(
        self,
        port: Port,
        sites: Sequence[Site],
        watch: Callable[[Site, View], None],
        withheld: Collection[Site] = (),
    ) -> None:
        self.port, self.watch, self.withheld = port, watch, withheld
        self.earlier = {site.place: site for site in sites}

    def visit(self, arrivals: Mapping[str, Arrival]) -> Mapping[str, View]:
        replacements = {}
        for part, (site, view, _) in arrivals.items():
            earlier = self.earlier.get(site.place)
            if earlier is None or earlier.match is None or earlier.shape != site.shape:
                continue
            self.watch(earlier, view)
            if earlier in self.withheld or (earlier.follows and earlier.echo_of in self.withheld):
                continue
            site.match = earlier.match
            if not earlier.follows and (new := self.port.replacement(earlier, view)):
                replacements[part] = new
        return replacements


def _are_smaller(slots: Iterable[Slot], site: Site) -> bool:
    return all(slot.value.view.size < site.size for slot in slots)


def _follows_weights(site: Site) -> bool:
    """Whether its own module has weights, or one since the last values that were compared."""
    return site.has_weights or any(s.has_weights and not s.match for s in upstream(site))
