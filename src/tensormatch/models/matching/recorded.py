"""Compares a port with a reference that cannot be replayed, such as a recording.

Errors then accumulate, so only the first fault can be found. Noise grows by small steps, and a
fault is a jump: each value may have a few times the error of those before it.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import takewhile
from typing import NamedTuple

from tensormatch.core.view import View
from tensormatch.models.matching.accounting import (
    require_accounted,
    require_last_step,
    require_like_other_layers,
)
from tensormatch.models.matching.blame import Fault
from tensormatch.models.matching.counterparts import FEW, Counterparts, mutual, public_parts
from tensormatch.models.matching.findings import Findings, names_of
from tensormatch.models.matching.judging import Judge, are_identical
from tensormatch.models.matching.layouts import PLAIN
from tensormatch.models.matching.lookup import Match, Wanted
from tensormatch.models.matching.mixed import SAVED_FINE, before_hidden_products
from tensormatch.models.matching.precision import (
    FLOAT32,
    Precision,
    before_rounding,
    precision_of,
    rounding_at,
)
from tensormatch.models.matching.sites import Kind, Place, Site, Verdict, last_token
from tensormatch.models.matching.ties import tie_behind
from tensormatch.models.matching.trends import carries, refuse_trend
from tensormatch.models.traces.keys import Key, lineage
from tensormatch.models.traces.recordings import events
from tensormatch.models.traces.samples import Sample
from tensormatch.models.traces.trace import Slot, Trace, Value
from tensormatch.report.words import number

_JUMP = 3.0
"""How many times the error of the values before it a value may have."""
_TAIL = 2.0
"""The room of one channel over the whole. In trained models, some channels mostly cancel."""
DRIFT = {"bfloat16": 1e-1, "float16": 2e-2, "float32": 1e-4, "float64": 1e-6}
"""The relative L2 error that a model's output may have, however slowly it builds up."""
_HEADROOM = 3.0
"""Inner layers, and the outputs of quantized models, may have this many times as much."""
_AMPLE = 0.2
"""A limit of this size need not grow for a quantized layer that inherits no error."""
_CERTAIN = 1e-2
"""A value that was found by its values, and is this near, is the same one."""
_CLEARER = 1.5
"""A value clears a small error before it only if it is this many times nearer."""
_TRAILING = 4
"""A mapping's logits are among this many of its last values."""


class _Crossing(NamedTuple):
    """The reference's tensors that enter one call or leave it."""

    key: Key
    kind: Kind
    slots: Mapping[str, Slot]


class Guidance(NamedTuple):
    """Describes a run in which the port's quantized layers handed on the reference's values."""

    coded: Mapping[Place, Value]
    """What those layers computed, by the site that replaced it. No other value has their noise."""
    paired: Collection[Place]
    """The sites that have a counterpart in an ordinary run."""

    def settle(self, sites: Iterable[Site]) -> None:
        """The port now holds copies of right values, which must not stand for a wrong one."""
        for site in sites:
            if site.place in self.coded:
                site.match, site.firm = Match(self.coded[site.place], PLAIN, 0.0), True
            site.firm |= site.match is not None and site.place in self.paired


def compare(
    port: Trace, reference: Trace, judge: Judge, any_order: bool, guidance: Guidance | None = None
) -> Findings:
    own, other = precision_of(reference), precision_of(port)
    precision = precision_of(port, own.dtype)._replace(quantized=other.quantized or own.quantized)
    views = _matched(port, reference, judge, any_order)
    sites = list(views)
    floats = []
    if guidance:
        guidance.settle(sites)
        coded = set(guidance.coded.values())
        floats = [site for site in sites if site.match and site.match.value not in coded]
    fine = _fine_start(views, port, reference, precision)
    precisions = dict.fromkeys(floats, Precision(precision.dtype)) | dict.fromkeys(fine, FLOAT32)
    precisions = defaultdict(lambda: precision, precisions)
    units = _judge_in_order(views, port, judge, precisions, inherits=not guidance)
    tie = tie_behind(views, units, judge)
    require_like_other_layers(sites, port, judge)
    if port.outputs is None or reference.outputs is None:
        results = port if port.outputs is None else Trace(values=_results(port))
        require_accounted(sites, results, judge)
    if port.outputs is not None and reference.outputs is None:
        require_last_step(sites, _results(port), judge)
    remark = SAVED_FINE if port.outputs is None else None
    faults = [f._replace(remark=remark) if f.site in fine else f for f in _first_fault(sites)]
    return Findings(sites, port, precision, faults, reference.opaque, replayed=False, tie=tie)


def _results(port: Trace) -> list[Value]:
    return [slot.value for slot in (port.outputs or {}).values()][:1]


def _crossings(reference: Trace) -> Iterator[_Crossing]:
    for call, returning in events(reference):
        if call.module:
            slots = call.outputs if returning else call.inputs
            kind: Kind = "output" if returning else "input"
            yield _Crossing(Key(call.module, call.number), kind, slots)
    yield _Crossing(Key(""), "result", reference.outputs or {})


def _matched(port: Trace, reference: Trace, judge: Judge, any_order: bool) -> dict[Site, View]:
    """Every site of the reference with its value, and with a counterpart if it has one."""
    modules = {call.module for call in reference.calls}
    names = {} if port.inferred or reference.inferred else names_of(port, modules, judge.options)
    calls = {(call.module, call.number): call for call in port.finished}
    counterparts, views, cursor = Counterparts(port, judge.options.selection.renamed), {}, -1
    for key, kind, own in _crossings(reference):
        call = calls.get((names[key.module], key.call)) if key.module in names else None
        slots = port.outputs or {} if kind == "result" else getattr(call, f"{kind}s", {})
        keys = {part: key._replace(part=part) for part in own}
        wanted = {
            part: Wanted(slot.value.view, judge.mask(keys[part], slot.value.view.shape))
            for part, slot in own.items()
        }
        selected = {part: each for part, each in wanted.items() if judge.selects(keys[part])}
        if kind == "input":  # A recording keeps only the first argument.
            slots = dict(list(slots.items())[:1])
        pair = counterparts.in_result if kind == "result" else counterparts.in_call
        paired = pair(selected, slots) | counterparts.by_key(Place(key, kind), selected)
        public = public_parts(own) if kind == "result" else ()
        for part, each in wanted.items():
            site = Site(Place(keys[part], kind), _owner(key.module, kind, modules), each.shape)
            views[site] = site.view = each.view
            site.is_public = part in public
            site.variable = each.kind == "float" and each.view.size >= FEW
            site.expected_in_port = kind == "output" and bool(slots) and len(wanted) == 1
            if part in paired:
                site.firm, site.slot = True, paired[part]
                site.match = counterparts.facing(each, paired[part].value, site, any_order)
            elif part in selected and _is_sought(site, each.view, port):
                site.match = counterparts.by_value(each, cursor)
            cursor = site.match.value.position if site.match else cursor
    unmatched = takewhile(lambda site: not site.match, reversed(views))
    ends = [site for site in views if site.is_public] or list(unmatched)[:_TRAILING][::-1]
    for end in ends if port.outputs is None else ():
        if judge.selects(end.place.key) and (last := last_token(end, views[end])):
            site, views[site] = last
            site.match = counterparts.as_last_token(Wanted(views[site], None))
    _drop_rivals(views)
    return views


def _drop_rivals(views: Mapping[Site, View]) -> None:
    """A value belongs to the site that it is named after or nearest to.

    A result that repeats a named site shares it.
    """
    nearest = mutual(list(views), lambda site: site.match)
    named: dict[Value, View] = {}
    for site, view in views.items():
        if site.match and site.firm and not isinstance(view, Sample):
            named[site.match.value] = view
        elif site.match and not site.firm and site.place not in nearest:
            earlier = named.get(site.match.value) if site.is_public else None
            site.match = site.match if earlier and are_identical(earlier, view) else None


def _is_sought(site: Site, view: View, port: Trace) -> bool:
    if site.place.kind == "result":
        return port.outputs is None
    return site.place.kind == "output" and not isinstance(view, Sample)


def _owner(module: str, kind: Kind, modules: set[str]) -> str:
    if kind != "input":
        return module
    return next(path for path in reversed(lineage(module)[:-1]) if not path or path in modules)


def _fine_start(
    views: Mapping[Site, View], port: Trace, reference: Trace, precision: Precision
) -> set[Site]:
    """The sites that come before either model first rounds more coarsely than float32 does."""
    fine = {id(value.view) for trace in (port, reference) for value in before_rounding(trace)}
    if not (fine and (precision.is_half or precision.quantized)):
        return set()

    def is_fine(view: View) -> bool:
        return view.dtype.bits > 16 if isinstance(view, Sample) else id(view) in fine

    def is_unrounded(site: Site) -> bool:
        """An embedding may have the digits of a checkpoint in half precision, on both sides."""
        pair = views[site], site.match.facing(site.shape) if site.match else views[site]
        if site.match is None or (is_fine(pair[0]) and is_fine(site.match.value.view)):
            return True
        is_whole = not any(isinstance(view, Sample) for view in pair)
        return is_whole and pair[0].dtype.bits > 16 and are_identical(*pair)

    start = list(takewhile(is_unrounded, views))
    return set(before_hidden_products(start, views, precision) if port.outputs is None else start)


def _judge_in_order(
    views: Mapping[Site, View],
    port: Trace,
    judge: Judge,
    precisions: Mapping[Site, Precision],
    inherits: bool,
) -> dict[Site, float]:
    """Returns the relative error that was allowed at each site with a counterpart."""
    units: dict[Precision, float] = {}
    allowed: dict[Site, float] = {}
    doubtful: list[Site] = []  # These fail, but may only resemble their counterparts.
    passed_over: list[Site] = []
    is_settled, may_flip = False, bool(port.choices) or not port.has_modules
    for site, expected in views.items():
        if site.match is None:
            continue
        precision = precisions[site]
        unit = units.setdefault(precision, precision.noise * (2 if precision.is_half else 1))
        allowed[site] = unit
        site.verdict = _verdict(site, expected, judge, precision, unit, inherits)
        site.excess = site.verdict.excess * unit / precision.noise
        if precision.is_half and not doubtful and _fails_in_a_channel(site, expected):
            site.verdict = _verdict(site, expected, judge, precision, _TAIL * unit, inherits)
        is_whole = not isinstance(expected, Sample) and site.place.kind != "input"
        if is_settled:
            continue
        if site.failed:
            doubtful.append(site)
            is_within_noise = site.verdict.excess <= 1 and not precision.quantized
            is_settled = is_whole and (site.firm or site.match.score < _CERTAIN or is_within_noise)
            is_settled |= site.firm and port.outputs is None  # It was saved under this very key.
            continue
        mask = judge.mask(site.place.key, site.shape) if doubtful else None
        if any(
            _is_drowned(s, site, precisions) or carries(site, s, mask, may_flip) for s in doubtful
        ):
            is_settled = True
        elif is_whole and _can_clear(site, expected):
            passed_over += doubtful
            doubtful.clear()
        if expected.dtype.grid and (inherits or precision.noise < _AMPLE):
            given = site.error * judge.is_explicit(site.place.key)
            units[precision] = max(unit, _JUMP * site.verdict.excess * unit, _JUMP * given)
    # A right value after a wrong one clears it, unless more go wrong and no other layer is like it.
    roles = Counter(site.place.role for site in passed_over)
    for site in passed_over:
        if not doubtful or roles[site.place.role] > 1 or site.place.kind == "input":
            site.candidate, site.match, site.verdict = site.match, None, None
    return allowed


def _can_clear(site: Site, view: View) -> bool:
    """Integers hide an error, and a cache holds values from before it."""
    return view.dtype.grid is not None and (site.place.kind != "result" or site.is_public)


def _is_drowned(site: Site, later: Site, precisions: Mapping[Site, Precision]) -> bool:
    """Whether a later value is too noisy to show the error of this one, and so to clear it."""
    own, noise = precisions[site].noise, precisions[later].noise
    if 0 < site.error < min(_CLEARER * later.error, _AMPLE):
        return True
    return site.firm and own < noise and 0 < site.error < noise


def _verdict(
    site: Site, expected: View, judge: Judge, precision: Precision, unit: float, inherits: bool
) -> Verdict:
    assert site.match is not None
    mask = judge.mask(site.place.key, site.shape)
    actual = site.match.facing(site.shape)
    verdict = judge.verdict(site.place, actual, expected, mask, rounding_at(expected, unit))
    refuse_trend(verdict.entry, site, actual, expected, mask, precision, inherits=inherits)
    limit = DRIFT["bfloat16" if precision.quantized else precision.dtype.name]
    limit *= _HEADROOM if site.place.kind != "result" or precision.quantized else 1
    error = verdict.entry.rel_l2 or 0.0
    if verdict.passed and error > limit and judge.is_automatic and verdict.entry.count >= 16:
        verdict.entry.agreement = None
        verdict.entry.fail("values", f"its relative L2 error has drifted to {number(error)}")
    return verdict


def _fails_in_a_channel(site: Site, expected: View) -> bool:
    """In a sample, a single value stands for its channel."""
    if not (margin := site.verdict and site.verdict.entry.margin) or margin.passed:
        return False
    if isinstance(expected, Sample):
        return margin.test == "value"
    return margin.test == "slice" and margin.axis == site.channel_axis


def _first_fault(sites: list[Site]) -> Iterator[Fault]:
    """Before the first failure, a value that other layers have may have been lost altogether."""
    present = {site.place.role for site in sites if site.match}
    lost = None
    for site in sites:
        if site.failed:
            yield Fault((lost or site).owner, site, lost)
            return
        if site.match and site.place.kind != "input":
            lost = None
        elif not (lost or site.match) and site.place.kind == "output":
            lost = site if site.expected_in_port or site.place.role in present else None
