"""Runs a quantized port again, with a recording's values in place of its quantized layers' own.

No noise of quantization then reaches another layer, so none needs room for it.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tensormatch.models.matching import recorded
from tensormatch.models.matching.findings import Findings
from tensormatch.models.matching.layouts import PLAIN
from tensormatch.models.matching.sites import Site
from tensormatch.models.request import Request
from tensormatch.models.runtimes.torch_calls import modules_of, own_inputs, running, to_tensor
from tensormatch.models.runtimes.torch_modules import Recorder, has_compiled_parts
from tensormatch.models.runtimes.torch_quantized import holds_codes
from tensormatch.models.traces.keys import encloses, lineage
from tensormatch.models.traces.trace import Trace

Given = Mapping[tuple[str, int], tuple[Tensor, Tensor | None]]
"""For each call of a quantized layer, the reference's output and the mask over it."""


def compare(request: Request, reference: Trace, first: Findings) -> Findings | None:
    """``first`` has the pairs of an ordinary run. Not every port can be guided."""
    if has_compiled_parts(request.port.model) or not (given := _given(request, first)):
        return None
    trace, root = Trace(request.store, quantized=first.port.quantized), request.port.root
    model, inputs = request.port.beside(request.reference)
    with running(root):
        trace.finish(_Guide(trace, given).watch(model, own_inputs(inputs, root)))
    calls = (call for call in trace.finished if (call.module, call.number) in given)
    coded = {slot.value for call in calls for slot in call.outputs.values()}
    second = recorded.compare(trace, reference, request.judge, request.any_order, coded)
    second.notes.append("the port's quantized layers handed on the values of expected")
    return second


def _given(request: Request, first: Findings) -> Given:
    """Nothing, unless each quantized weight is in an innermost call whose output was matched."""
    ran = {call.module for call in first.port.calls}
    holders = (path for path, each in modules_of(request.port.root).items() if holds_codes(each))
    layers = {next((p for p in reversed(lineage(path)) if p in ran), "") for path in holders}
    if any(encloses(layer, path, strictly=True) for layer in layers for path in ran):
        return {}
    sites = {site.match.value: site for site in first.sites if site.match and _is_plain(site)}
    given = {}
    for call in first.port.finished:
        if call.module in layers:
            site = sites.get(call.outputs[""].value) if "" in call.outputs else None
            if site is None or site.view is None:
                return {}
            mask = request.judge.mask(site.place.key, site.shape)
            given[call.module, call.number] = to_tensor(site.view), mask and to_tensor(mask)
    return given


def _is_plain(site: Site) -> bool:
    return site.place.kind != "input" and site.match is not None and site.match.layout == PLAIN


class _Guide(Recorder):
    """Records what a layer returns, and then puts the given value in its place."""

    def __init__(self, trace: Trace, given: Given) -> None:
        super().__init__(trace, None)
        self.given = given

    def record(self, path: str, returning: bool, held: Any) -> Any:
        held = super().record(path, returning, held)
        found = self.given.get((path, self.trace.finished[-1].number)) if returning else None
        if found is None or found[0].numel() != held.numel():
            return held
        right, mask = found
        right = right.reshape(held.shape).to(held, copy=True)
        return (
            right if mask is None else right.where(mask.reshape(held.shape).to(held.device), held)
        )
