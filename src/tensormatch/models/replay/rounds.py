"""Replays the reference until every site has the right counterpart and a final verdict.

A value that differs is not always a fault. The port may have folded a scale into the next layer,
or the value may only resemble the one that was sought. What follows it tells which: after a fault,
the later values agree if the port's value is put in, and otherwise they agree if it is left out.
So each run puts in only values that pass or that are reported, and no error goes unaccounted for.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensormatch.core.view import View
from tensormatch.models.matching.counterparts import mutual
from tensormatch.models.matching.layouts import PLAIN
from tensormatch.models.matching.mixed import may_be_fine
from tensormatch.models.matching.sites import Place, Site, healed, upstream
from tensormatch.models.replay.arithmetic import Arithmetic
from tensormatch.models.replay.choices import Chooser, Repeater
from tensormatch.models.replay.running import Opposite, Reference, Run, Visitor
from tensormatch.models.replay.visitors import Plan, Port, Repeat, Search
from tensormatch.models.traces.trace import Value

_ROUNDS, _CLAIMING_ROUNDS = 10, 5
_BETTER, _NO_BETTER, _WORSE = 0.5, 0.9, 1.5
"""Factors on a later value's error that show it to be better or worse without the port's value."""
_NOTICEABLE = 0.05
"""The share of its limit from which an error can be evidence."""
_DILUTION = 2000
"""An error of this many times the noise cannot leave the next value within rounding."""


class Ways(NamedTuple):
    """The arithmetic of each kind of run."""

    search: Arithmetic
    yardsticks: Sequence[Arithmetic]
    """With the port's kind of noise. The first one that the reference can run in is used."""
    exact: Arithmetic | None = None
    """For a reference in half precision. Its own results are then a yardstick."""


@dataclass
class Rounds:
    reference: Reference
    port: Port
    ways: Ways
    progress: Callable[[], None]
    coarse: float = 0.0
    """The noise of a port's coarser layers, if only its float32 ones are being judged."""

    def __post_init__(self) -> None:
        self.plan = Plan()
        self.chooser = Chooser(self.port.trace, self.reference.inputs)
        """That of the latest search."""
        self.compensated: list[Site] = []
        """Paired values that differ, and that later modules make up for."""

    def search(self, plan: Plan | None = None) -> Run:
        """One run that looks for every site's counterpart. With ``plan``, it is only a trial."""
        chooser = Chooser(self.port.trace, self.reference.inputs)
        if plan is None:
            self.chooser = chooser
        run = self._prepared(self.ways.search, Search(self.port, plan or self.plan), chooser)
        try:
            run.start()
        except Exception:
            # Wrong indices from the port can make the reference raise. It then keeps its own.
            unfit = {s.place for s in run.sites if s.failed and s.view and not s.view.dtype.grid}
            if not unfit:
                raise
            (plan or self.plan).dismissed |= unfit
            return self.search(plan)
        return run

    def settled(self, run: Run | None = None) -> Run:
        """The last search. ``run`` is the first, if that has been made."""
        for number in range(1, _ROUNDS + 1):
            run = run or self.search()
            if number > _CLAIMING_ROUNDS or not self.claim(run):
                self.confirm(run)
                if number == _ROUNDS or not (self._dismiss(run) or self._straighten(run)):
                    break
            run = None
        assert run is not None
        return run

    def claim(self, run: Run) -> bool:
        """Trust each candidate that no other site is nearer to. Returns whether any is new."""
        winners = mutual(run.sites, lambda site: site.match or site.candidate)
        # A norm hides a wrong scale, so beside a failure no value counts as sound.
        sound = set() if any(site.failed for site in run.sites) else healed(run.sites)
        diluted = _DILUTION * self.port.precision.noise
        passed = (site for site in run.sites if site.passed)
        whole = {s.match.value for s in passed if s.match and s.match.value.view.size == s.size}
        new = {
            (site.place, site.candidate.value)
            for site in run.sites
            if site.candidate and site.place in winners
            # Some part of another site's value resembles a small one by chance.
            if site not in sound
            or (site.candidate.score < diluted and site.candidate.value not in whole)
        }
        self.plan.trusted |= new
        return bool(new)

    def confirm(self, run: Run) -> None:
        """Judge again what misses the floors, now against the noise that the reference shows."""
        explicit, store = self.port.judge.is_explicit, self.port.trace.store
        failing = {site: site.view for site in run.sites if site.view is not None}
        doubtful = {
            s for s, view in failing.items() if view.dtype.grid and not explicit(s.place.key)
        }
        yardsticks: dict[Site, list[View]] = defaultdict(list)

        def make_exact(site: Site, view: View) -> None:
            if site in doubtful:
                yardsticks[site].append(failing[site])
                failing[site] = store.keep(view)

        def judge(site: Site, view: View | None) -> None:
            if site in doubtful and view is not None:
                yardsticks[site].append(store.keep(view))
            if site in failing:
                site.verdict = self.port.verdict(site, failing.pop(site), yardsticks.pop(site, ()))
                site.view = None

        if doubtful and self.ways.exact:
            self._repeat(run, self.ways.exact, make_exact)
        for way in self.ways.yardsticks if doubtful else ():
            try:
                self._repeat(run, way, judge)
                break
            except Exception:  # Not every operation exists in every type.
                if way is self.ways.yardsticks[-1]:
                    raise
        for site in list(failing):
            judge(site, None)

    def _dismiss(self, run: Run) -> bool:
        """Drop the failing counterparts that later values speak against. Returns whether any."""
        failing = [s for s in run.sites if s.failed and s.place.kind != "result" and not s.is_stray]
        later = _later(run.sites, failing)
        watched = {site for sites in later.values() for site in sites}
        without = self._excess_without(run, [*failing, *filter(_is_carrier, watched)], watched)
        right = {site.match.part for site in run.sites if site.match and site.passed}
        dropped: set[Site] = set()
        for site in failing:
            if not dropped.isdisjoint(upstream(site)):
                continue  # Its own error is not known yet.
            effects = {each: without[each] for each in later[site]}
            if _is_compensated(site, effects):
                dropped.add(site)
                if site.firm and not (site.reordered or self._is_stray(site, effects)):
                    self.compensated.append(site)
            elif not (self._is_certain(site, effects, right) or _is_confirmed(site, effects)):
                dropped.add(site)
        for site in dropped:
            if site.reordered and site.place not in self.plan.reordered:
                self.plan.reordered.add(site.place)
            elif self._is_stray(site, later[site]):
                self.plan.stray.add(site.place)
            else:
                self.plan.dismissed.add(site.place)
        return bool(dropped)

    def _is_stray(self, site: Site, later: Iterable[Site]) -> bool:
        """Whether a mapping has it under its key, and no folding explains that it differs.

        None does if the mapping has the same tensor right under another module's name.
        """
        if self.port.trace.outputs is not None or not site.firm:
            return False
        is_right_before = site.echo_of is not None and site.echo_of.passed
        is_right_after = any(each.echo_of is site and each.failed for each in later)
        return is_right_before or is_right_after or not site.is_foldable

    def _is_certain(
        self, site: Site, without: Mapping[Site, float], right: Collection[tuple[Value, int]]
    ) -> bool:
        """Whether the port must have this very value, even if nothing later shows it.

        ``right`` has the values that pass at some site. A mapping may end with one of those, and
        the next step may change it only a little.
        """
        if self.port.trace.outputs is None and not without:  # It is where a mapping ends.
            match = None if site.firm else site.match
            return not (match and match.part in right and self.port.is_near(match))
        roles = {each.place.role for each in self.compensated}
        is_product = site.place.kind in ("output", "state", "input gradient", "weight gradient")
        is_sure = (site.firm and is_product) or self._is_drowned(site, without)
        return is_sure and site.place.role not in roles

    def _is_drowned(self, site: Site, without: Mapping[Site, float]) -> bool:
        """Whether its error is too small to show in the next layers, which are far noisier."""
        coded = self.port.precision.quantized
        if site.firm and coded and not coded.everything:
            noise = self.port.precision.noise
        else:
            noise = self.coarse if self.coarse and may_be_fine(site, self.port.trace) else 0.0
        is_folded = any(without[each] < _NO_BETTER * each.excess for each in without)
        return 0 < site.error < noise and not (is_folded or site.reordered)

    def _excess_without(
        self, run: Run, withheld: Collection[Site], watched: Collection[Site]
    ) -> dict[Site, float]:
        found = {site: site.excess for site in watched}

        def watch(site: Site, view: View) -> None:
            if site in found:
                found[site] = self.port.verdict(site, view).excess
            if not site.is_foldable:  # An earlier folded value may have distorted it.
                site.is_foldable = self.port.may_fold(site, view)

        if watched:
            self._repeat(run, self.ways.search, watch, set(withheld))
        return found

    def _straighten(self, run: Run) -> bool:
        """Find values that the port has in another order by mistake. Returns whether any.

        They are right as a set, so it is the next module that seems wrong. But it is right on the
        values as they lie.
        """
        if not any(site.failed for site in run.sites):
            return False
        near = {s.place for s in run.sites if s.match and not s.firm and self.port.is_near(s.match)}
        suspects = {
            place: after
            for place, after in _rearranged_before_trouble(run.sites)
            if self.plan.plain.isdisjoint((place, after)) and after not in near
        }
        if not suspects:
            return False
        trial = self.search(replace(self.plan, plain=self.plan.plain | suspects.keys()))
        cured = {
            site.place
            for site in trial.sites
            if site.match and (site.passed or not site.firm) and self.port.is_near(site.match)
        }
        found = {place for place, after in suspects.items() if after in cured}
        self.plan.plain |= found
        return bool(found)

    def _repeat(
        self,
        run: Run,
        way: Arithmetic,
        watch: Callable[[Site, View], None],
        withheld: Collection[Site] = (),
    ) -> None:
        # A yardstick takes the other side of each tie, which excuses the rows that it changes.
        is_yardstick = any(way is each for each in self.ways.yardsticks)
        chooser = Repeater(
            made.other if is_yardstick else made.chosen for made in self.chooser.made
        )
        self._prepared(way, Repeat(self.port, run.sites, watch, withheld), chooser).start()

    def _prepared(self, way: Arithmetic, visitor: Visitor, chooser: Chooser | Repeater) -> Run:
        port = Opposite(self.port.precision, self.port.state(), len(self.port.trace.outputs or ()))
        run = Run(self.reference, way, visitor, chooser, port)
        run.progress = self.progress
        return run


def _is_compensated(site: Site, without: Mapping[Site, float]) -> bool:
    """Whether a later value fails only because the port's value of ``site`` was put in.

    ``without`` has the excess of each later site in a run that leaves that value out.
    """
    failing = [each for each in without if each.failed]
    if site.reordered:
        return bool(failing)
    return any(without[each] < _BETTER * each.excess for each in failing)


def _is_confirmed(site: Site, without: Mapping[Site, float]) -> bool:
    """Whether a later value is worse without the port's value, by as much as its error implies."""
    least = min(max(site.excess / _DILUTION, _NOTICEABLE), 1.0)
    telling = (each for each in without if not each.follows or each.place.kind != "input")
    return any(without[each] > max(_WORSE * each.excess, least) for each in telling)


def _later(sites: Sequence[Site], failing: Collection[Site]) -> dict[Site, list[Site]]:
    """For each failing site, the nearest judged sites that are computed from it."""
    later: dict[Site, list[Site]] = defaultdict(list)
    reaching: dict[Site, set[Site]] = {}
    members = set(failing)
    for site in sites:
        found = members.intersection(site.sources)
        found.update(*(reaching.get(source, ()) for source in site.sources))
        if site.verdict is None or _is_carrier(site):
            reaching[site] = found
        for source in found if site.verdict else ():
            later[source].append(site)
    return later


def _is_carrier(site: Site) -> bool:
    """An activation hands on a folded scale or an order of channels, for a later layer to undo.

    One that the port has fused with the layer before it is that layer's output.
    """
    is_activation = site.is_leaf and site.place.kind == "output" and not site.has_weights
    fused = (each.has_weights and each.verdict is None for each in upstream(site))
    return site.passed and is_activation and not any(fused)


def _rearranged_before_trouble(sites: Sequence[Site]) -> Iterator[tuple[Place, Place]]:
    """Each value that passed in another order, with a value made from it that did not pass.

    If the reference reshapes it on the way, the port must have meant to reorder it there.
    """
    sound, reshaped = healed(sites), {}
    for site in sites:
        if site.handed_on and site.echo_of:
            is_reshaped = site.shape != site.echo_of.shape and site.place.kind == "input"
            reshaped[site.echo_of] = site if is_reshaped else site.echo_of
        elif site.failed or not (site.match or site.echo_of or site in sound):
            for source in filter(_is_rearranged, site.sources):
                yield reshaped.get(source, source).place, site.place


def _is_rearranged(site: Site) -> bool:
    """Whether it passed by value, with all of a value of the port's in another order."""
    if site.match is None or site.firm or not site.passed or site.match.layout == PLAIN:
        return False
    is_whole = site.match.value.view.size == site.size
    return is_whole and not any(source.failed for source in upstream(site))
