"""From the sites that fail to the modules whose code is at fault.

The two differ where the port has no counterpart of some values. The fault then lies somewhere in
the gap between the last values that matched and the site that fails.
"""

import math
from collections.abc import Collection, Sequence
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
        self.present = {site.place.role for site in sites if site.match}
        self.absent = {site.place.role for site in self.healed} - self.present
        taken = {site.match.value for site in sites if site.match}
        self.spare = [value for value in port.values if value not in taken]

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
        unjudged = (s for s in upstream(site) if s.verdict is None and s not in self.healed)
        return sorted((s for s in unjudged if s.variable), key=self.order.__getitem__)

    def _fault(self, site: Site, gap: list[Site]) -> Fault:
        lost = next((each for each in gap if self._is_lost(each, site)), None)
        last = lost or site
        gap = self._gap(last)
        owners = [each.owner for each in gap]
        if all(encloses(last.owner, owner) for owner in owners):
            return Fault(last.owner, site, lost, gap)
        products = [s.owner for s in (*gap, last) if _is_a_product(s)]
        if len(products) == 1 and gap[0].cursor >= 0 and self.port.outputs is not None:
            # The port made one layer of these, as of a convolution and its batch norm.
            return Fault(products[0], site, lost, gap)
        around = [path for path in lineage(last.owner) if all(encloses(path, o) for o in owners)]
        return Fault(around[-1], site, lost, gap)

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
        role = site.place.role
        if role in self.present or role in self.absent:
            return role in self.present
        if site.expected_in_port:
            return True
        if self.port.outputs is None or site.place.kind not in ("input", "output"):
            return False
        until = failing.match and failing.match.value.position
        between = (v for v in self.spare if site.cursor < v.position < (until or math.inf))
        return any(value.view.size == site.size for value in between)


def _is_a_product(site: Site) -> bool:
    return site.has_weights and not site.is_norm


def _inherits_nan(site: Site) -> bool:
    def has_nan(each: Site) -> bool:
        return each.verdict is not None and each.verdict.entry.nonfinite_mismatched > 0

    return has_nan(site) and any(map(has_nan, upstream(site)))
