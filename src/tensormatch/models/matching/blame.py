"""From the sites that fail to the modules whose code is at fault.

The two differ where the port has no counterpart of some values. The fault then lies somewhere in
the gap between the last values that matched and the site that fails.
"""

import math
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from tensormatch.models.matching.sites import Site, healed, upstream
from tensormatch.models.traces.keys import encloses, lineage
from tensormatch.models.traces.trace import Trace


class Fault(NamedTuple):
    module: str
    site: Site
    """Where the error was measured."""
    lost: Site | None = None
    """The earlier value that the port should have had, and did not."""
    gap: Sequence[Site] = ()
    """The values before it that the port does not show, so that they could not be checked."""
    remark: str | None = None
    """Under which conditions it shows."""


class Blame:
    """Finds the faults among the sites of one run, which are in running order."""

    def __init__(self, sites: Sequence[Site], port: Trace) -> None:
        self.sites, self.port = sites, port
        self.order = {site: place for place, site in enumerate(sites)}
        self.healed = healed(sites)
        self.shown: dict[Hashable, bool] = {}
        """Whether the port shows values of a kind, as far as the other layers tell."""
        for site in sites:
            for kind in _kinds(site) if site.match or site in self.healed else ():
                self.shown[kind] = self.shown.get(kind, False) or site.match is not None
        taken = {site.match.value for site in sites if site.match}
        self.spare = [value for value in port.values if value not in taken]
        """The port's values that are the counterpart of no site."""

    def faults(self, ignoring: Collection[Site] = ()) -> list[Fault]:
        """One for each faulty module.

        Until the port's true values are found again after a fault, errors may be inherited, and
        name no further module.
        """
        found: dict[str, Fault] = {}
        unreliable: set[Site] = set()
        confirmed = {
            s for site in self.sites if site.passed and not site.follows for s in upstream(site)
        }
        for site in self.sites:
            if not site.failed or site in ignoring or _inherits_nan(site):
                continue
            is_untraced = site.place.kind == "result" and not site.sources
            inherits = not unreliable.isdisjoint(upstream(site)) or (is_untraced and bool(found))
            gap = self._gap(site)
            if not inherits:
                fault = self._fault(site, gap)
                found.setdefault(fault.module, fault)
            unreliable.update(gap)
            if not (site.firm or site in confirmed):
                unreliable.add(site)
        return list(found.values())

    def _gap(self, site: Site) -> list[Site]:
        """The values that ``site`` is made from, and that nothing has shown to be right."""
        unjudged = (s for s in upstream(site) if s.verdict is None and s not in self.healed)
        return sorted((s for s in unjudged if s.variable), key=self.order.__getitem__)

    def _fault(self, site: Site, gap: list[Site]) -> Fault:
        lost = next((each for each in gap if self._is_lost(each, site)), None)
        last = lost or site
        gap = self._gap(last)
        return Fault(self._culprit(last, gap), site, lost, gap)

    def _culprit(self, last: Site, gap: list[Site]) -> str:
        """The innermost module that holds all the unchecked code on the way to ``last``."""
        around = last.owner
        while not all(encloses(around, each.owner) for each in gap):
            around = lineage(around)[-2]
        if around != last.owner and (product := self._fused_product([*gap, last])):
            return product.owner
        return around

    def _fused_product(self, chain: list[Site]) -> Site | None:
        """The layer that the port folded the others into, as a convolution takes in a batch norm.

        There is none if the caller computes something after it, such as a residual sum.
        """
        products = [site for site in chain if site.has_weights and not site.is_norm]
        if len(products) != 1 or chain[0].cursor < 0 or self.port.outputs is None:
            return None
        folded = chain[chain.index(products[0]) :]
        is_direct = all(site.echo_of for site in folded if site.place.kind == "input")
        return products[0] if is_direct else None

    def _is_handed_on(self, site: Site) -> bool:
        """Whether the port, like the reference, may have made the value before it got here."""
        if site.match is None or not self.port.has_modules:
            return True
        first = site.match.value.slot
        return first not in (None, site.slot) and bool(site.match.value.origin)

    def _is_lost(self, site: Site, failing: Site) -> bool:
        """Whether the port has this value, but so wrong that it could not be recognized."""
        if site is failing.echo_of and self._is_handed_on(failing):
            return True
        spare = self._spare_sizes(site, failing)
        if spare is not None and not self.port.has_modules and max(spare, default=0) < site.size:
            return False  # A graph has every value, so this one was fused away.
        for kind in _kinds(site):
            if kind in self.shown:
                return self.shown[kind]
        return site.expected_in_port or site.size in (spare or ())

    def _spare_sizes(self, site: Site, failing: Site) -> set[int] | None:
        """Those of the port's unmatched values between the two, if its values have an order."""
        if self.port.outputs is None or site.place.kind not in ("input", "output"):
            return None
        until = failing.match.value.position if failing.match else math.inf
        return {value.view.size for value in self.spare if site.cursor < value.position < until}


def _kinds(site: Site) -> tuple[Hashable, Hashable]:
    """What it shares with its like in other layers: the same call of a module, or else any."""
    return (site.place.role, site.place.key.call), site.place.role


def _inherits_nan(site: Site) -> bool:
    def has_nan(each: Site) -> bool:
        return each.verdict is not None and each.verdict.entry.nonfinite_mismatched > 0

    return has_nan(site) and any(map(has_nan, upstream(site)))
