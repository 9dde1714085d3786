"""Tells which values of a port in mixed precision it computed wholly in float32."""

from collections.abc import Iterable, Sequence

from tensormatch.models.matching.precision import FLOAT32, Precision, is_rounded
from tensormatch.models.matching.sites import Place, Site, is_fine, upstream
from tensormatch.models.traces.trace import Trace

SAVED_FINE = "it was saved with float32's digits; if half precision made it, save it in that type"
_ONE_ROUNDING = 0.55
"""In units. Rounding a result gives an error of 0.42, and rounding its operands too gives 0.73."""


def fine_sites(sites: Sequence[Site], trace: Trace, precision: Precision) -> set[Site]:
    """A graph tells by its flow of data. Saved values tell by their own digits."""
    if trace.has_flow:
        return set(filter(is_fine, sites))
    judged = [site for site in sites if site.match and site.verdict and not site.follows]
    rounded = {s for s in judged if s.match and s.error and is_rounded(s.match.value.view)}
    # The unsaved outputs of a call, such as a router's weights, are as coarse as its saved one.
    calls = {_call_of(site) for site in rounded if site.place.kind == "output"}
    coarse = rounded | {site for site in sites if not site.match and _call_of(site) in calls}
    fine = [site for site in judged if coarse.isdisjoint([site, *upstream(site)])]
    shows_half = any(site.error > _ONE_ROUNDING * precision.unit() for site in rounded)
    shows_float32 = any(site.passed and _products(site) for site in fine)
    if shows_half and not shows_float32:
        # Under autocast, a sum has float32 though the products that it hides have not.
        first = min(map(judged.index, rounded))
        earlier = set(judged[:first])
        return {s for s in fine if s in earlier and _products(s) <= ({s} if s.is_leaf else set())}
    return set(fine)


def before_hidden_products(
    start: Sequence[Site], sites: Iterable[Site], precision: Precision
) -> Sequence[Site]:
    """Under autocast, ``start`` ends at the first inexact value that follows an unsaved one.

    This is for a recording, which does not tell which of its modules have weights.
    """
    matches = (site.match for site in sites if site.match)
    limit = _ONE_ROUNDING * precision.unit()
    if not any(match.score > limit and is_rounded(match.value.view) for match in matches):
        return start
    is_hidden = False
    for place, site in enumerate(start):
        if site.match is None:
            is_hidden |= site.place.kind == "output"
        elif is_hidden and site.match.score > FLOAT32.noise:
            return start[:place]
        else:
            is_hidden = False
    return start


def may_be_fine(site: Site, trace: Trace) -> bool:
    """As far as this site alone tells."""
    if trace.has_flow:
        return is_fine(site)
    return site.match is not None and not is_rounded(site.match.value.view)


def _call_of(site: Site) -> Place:
    return site.place._replace(key=site.place.key._replace(part=""))


def _products(site: Site) -> set[Site]:
    """The layers with weights since the last values that were compared."""
    unjudged = (each for each in upstream(site) if each.verdict is None)
    return {s for s in (site, *unjudged) if s.has_weights and not s.is_norm and _reads_floats(s)}


def _reads_floats(site: Site) -> bool:
    """An embedding does not, and is exact in any arithmetic."""
    return any(source.is_float for source in site.sources)
