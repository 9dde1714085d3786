"""Runs a quantized port again, with a recording's values in place of its quantized layers' own.

No noise of quantization then reaches another layer, so none needs room for it.
"""

from collections.abc import Mapping
from typing import Any

from tensormatch.models.matching import recorded
from tensormatch.models.matching.findings import Findings
from tensormatch.models.matching.judging import Judge
from tensormatch.models.matching.layouts import PLAIN
from tensormatch.models.matching.sites import Site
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
    is_doubtful = not all(site.match for site in given.values())
    if is_doubtful and any(site.failed and site.place in guidance.paired for site in second.sites):
        return None
    views = (fault.site.view for fault in second.faults)
    if first.port.choices and any(view and not view.dtype.grid for view in views):
        return None  # Rounding may have flipped a choice of expert.
    second.notes.append("the port's quantized layers handed on the values of expected")
    return second


def _given(request: Request, first: Findings) -> Given:
    """Nothing, unless each quantized weight is in an innermost call whose output was matched."""
    ran = {call.module for call in first.port.calls}
    holders = (path for path, each in modules_of(request.port.root).items() if holds_codes(each))
    layers = {next((p for p in reversed(lineage(path)) if p in ran), "") for path in holders}
    if any(encloses(layer, path, strictly=True) for layer in layers for path in ran):
        return {}
    sites: dict[Value, Site] = {}
    # A caller that returns the same value may have left out a step, so the innermost site counts.
    for each in sorted(first.sites, key=lambda site: not site.match):
        match = each.match or each.candidate
        if match and match.layout == PLAIN and each.place.kind != "input":
            sites.setdefault(match.value, each)
    given = {}
    for call in first.port.finished:
        if call.module in layers:
            site = sites.get(call.outputs[""].value) if "" in call.outputs else None
            if site is None:
                return {}
            given[call.module, call.number] = site
    return given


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
