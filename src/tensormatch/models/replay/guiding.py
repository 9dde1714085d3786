"""Runs a quantized port again, with a recording's values in place of its quantized layers' own.

No noise of quantization then reaches another layer, so none needs room for it.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tensormatch.models.matching import recorded
from tensormatch.models.matching.findings import Findings
from tensormatch.models.matching.judging import Judge
from tensormatch.models.matching.layouts import PLAIN
from tensormatch.models.matching.sites import Place, Site
from tensormatch.models.request import Request
from tensormatch.models.runtimes.torch_calls import modules_of, own_inputs, running, to_tensor
from tensormatch.models.runtimes.torch_modules import Recorder, has_compiled_parts
from tensormatch.models.runtimes.torch_quantized import holds_codes
from tensormatch.models.traces.keys import encloses, lineage
from tensormatch.models.traces.trace import Trace, Value

Given = Mapping[tuple[str, int], Site]
"""For each call of a quantized layer, the site whose value takes the place of its output."""


def compare(request: Request, reference: Trace, first: Findings) -> Findings | None:
    """``first`` has the pairs of an ordinary run. Not every port can be guided."""
    if has_compiled_parts(request.port.model) or not (given := _given(request, first)):
        return None
    trace, root = Trace(request.store, quantized=first.port.quantized), request.port.root
    model, inputs = request.port.beside(request.reference)
    with running(root):
        trace.finish(_Guide(trace, given, request.judge).watch(model, own_inputs(inputs, root)))
    outputs = {(call.module, call.number): call.outputs.get("") for call in trace.finished}
    coded = {site.place: slot.value for call, site in given.items() if (slot := outputs.get(call))}
    if len(coded) < len(given) or any(coded[s.place].view.size != s.size for s in given.values()):
        return None  # It took another path, as to another expert.
    guidance = recorded.Guidance(coded, {site.place for site in first.sites if site.match})
    second = recorded.compare(trace, reference, request.judge, request.any_order, guidance)
    # A layer that only resembles its site, as with folded weights, makes later values wrong.
    failed = {site.place for site in second.sites if site.failed}
    if not failed.isdisjoint(guidance.paired) and not _are_sure(given, first, failed):
        return None
    views = (fault.site.view for fault in second.faults)
    if first.port.choices and any(view and not view.dtype.grid for view in views):
        return None  # Rounding may have flipped a choice of expert.
    second.notes.append("the port's quantized layers handed on the values of expected")
    return second


def _are_sure(given: Given, first: Findings, failed: Collection[Place]) -> bool:
    """Whether each layer was paired by its values, and is right once it inherits no error."""
    matched = {site.match.value for site in first.sites if site.match}
    calls = {(call.module, call.number): call for call in first.port.finished}
    values = ((calls[call].outputs[""].value, site) for call, site in given.items())
    return all(
        value is _value_of(site) and (value in matched or site.place not in failed)
        for value, site in values
    )


def _given(request: Request, first: Findings) -> Given:
    """Nothing, unless each quantized weight is in an innermost call whose output has a site."""
    ran = {call.module for call in first.port.calls}
    holders = (path for path, each in modules_of(request.port.root).items() if holds_codes(each))
    layers = {next((p for p in reversed(lineage(path)) if p in ran), "") for path in holders}
    if any(encloses(layer, path, strictly=True) for layer in layers for path in ran):
        return {}
    calls = [call for call in first.port.finished if call.module in layers]
    if not all("" in call.outputs for call in calls):
        return {}
    sites = [site for site in first.sites if site.place.kind != "input"]
    found: dict[Value | None, Site] = {}
    # A caller that returns the same value may have left out a step, so the innermost site counts.
    for each in sorted(sites, key=lambda site: not site.match):
        found.setdefault(_value_of(each), each)
    given: dict[tuple[str, int], Site] = {}
    for call in calls:
        value = call.outputs[""].value
        if not (site := found.get(value) or _next_in_line(value, sites, set(given.values()))):
            return {}
        given[call.module, call.number] = site
    return given


def _value_of(site: Site) -> Value | None:
    match = site.match or site.candidate
    return match.value if match and match.layout == PLAIN else None


def _next_in_line(value: Value, sites: Sequence[Site], taken: Collection[Site]) -> Site | None:
    """A value that resembles none may be the next of its shape, gone wrong. Later values tell."""
    inner = (site for site in sites if site.match and site.place.kind == "output")
    earlier = [site for site in inner if site.position < value.position]
    last = max(earlier, key=lambda site: site.position, default=None)
    start = max(
        (at + 1 for at, site in enumerate(sites) if site is last or site in taken), default=0
    )
    fitting = (site for site in sites[start:] if site.variable and site.shape == value.view.shape)
    return next((site for site in fitting if not (site.firm or site in earlier)), None)


class _Guide(Recorder):
    """Records what a layer returns, and then puts the given value in its place."""

    def __init__(self, trace: Trace, given: Given, judge: Judge) -> None:
        super().__init__(trace, None)
        self.given, self.judge = given, judge

    def record(self, path: str, returning: bool, held: Any) -> Any:
        held = super().record(path, returning, held)
        site = self.given.get((path, self.trace.finished[-1].number)) if returning else None
        if site is None or site.view is None or site.size != held.numel():
            return held
        right = to_tensor(site.view).reshape(held.shape).to(held, copy=True)
        if mask := self.judge.mask(site.place.key, site.shape):
            return right.where(to_tensor(mask).reshape(held.shape).to(held.device), held)
        return right
