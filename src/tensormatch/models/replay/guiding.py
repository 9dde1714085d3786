"""Runs a coarse port again, with a recording's values in place of its layers' own.

No noise of quantization or half precision then reaches another layer, so none needs room for it.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tensormatch.models.matching import recorded
from tensormatch.models.matching.findings import Findings
from tensormatch.models.matching.layouts import PLAIN
from tensormatch.models.matching.sites import Place, Site
from tensormatch.models.request import Request
from tensormatch.models.runtimes.torch_calls import (
    each_tensor,
    modules_of,
    own_inputs,
    running,
    tensors_in,
    to_tensor,
)
from tensormatch.models.runtimes.torch_flow import Flow
from tensormatch.models.runtimes.torch_modules import Choices, Recorder, has_compiled_parts
from tensormatch.models.runtimes.torch_quantized import holds_codes
from tensormatch.models.traces.keys import Key, encloses, lineage
from tensormatch.models.traces.trace import Call, Slot, Trace, Value

Given = Mapping[Key, Site]
"""For some of the port's outputs, the site whose value takes their place."""


def compare(request: Request, reference: Trace, first: Findings) -> Findings | None:
    """``first`` has the pairs of an ordinary run. Not every port can be guided."""
    if has_compiled_parts(request.port.model):
        return None
    if coded := first.port.quantized:
        return None if coded.everything else _of_quantized(request, reference, first)
    return _of_half(request, reference, first) if first.precision.is_half else None


def _of_half(request: Request, reference: Trace, first: Findings) -> Findings | None:
    """``first`` stands, unless this run finds another fault or clears the one that it found."""
    sites = {site.slot: site for site in first.sites if _is_namesake(site)}
    given = {key: sites[slot] for key, slot in _outputs(first.port).items() if slot in sites}
    if not given:
        return None
    trace = Trace(request.store)
    _Guide(trace, Choices(trace), given, request).run()
    second = recorded.compare(trace, reference, request.judge, request.any_order)
    second.notes.append("the port's layers handed on the values of expected")
    if not second.faults:
        return second if first.faults and _is_inherited(first, second) else None
    fault = second.faults[0]
    may_have_flipped = any(choice.position <= fault.site.position for choice in trace.choices)
    is_known = [each.module for each in first.faults] == [fault.module]
    return None if may_have_flipped or is_known else second


def _is_inherited(first: Findings, second: Findings) -> bool:
    """Whether the failing value got most of its error from others, and the result is still near."""
    failed = first.faults[0].site
    again = next(site for site in second.sites if site.place == failed.place)
    limit = recorded.DRIFT[first.precision.dtype.name]
    is_near = all(site.error <= limit for site in first.sites if site.is_public)
    return is_near and again.passed and again.excess < failed.excess / 2


def _of_quantized(request: Request, reference: Trace, first: Findings) -> Findings | None:
    if not (given := _quantized_outputs(request, first)):
        return None
    trace = Trace(request.store, quantized=first.port.quantized)
    _Guide(trace, None, given, request).run()
    outputs = _outputs(trace)
    coded = {site.place: outputs[key].value for key, site in given.items() if key in outputs}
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


def _outputs(trace: Trace) -> dict[Key, Slot]:
    return {
        Key(call.module, call.number, part): slot
        for call in trace.finished
        for part, slot in call.outputs.items()
    }


def _is_namesake(site: Site) -> bool:
    """Whether a float of the port's has this site's name and layout."""
    is_float = site.view is not None and site.view.dtype.grid is not None
    return is_float and site.firm and site.place.kind == "output" and _value_of(site) is not None


def _are_sure(given: Given, first: Findings, failed: Collection[Place]) -> bool:
    """Whether each layer was paired by its values, and is right once it inherits no error."""
    matched = {site.match.value for site in first.sites if site.match}
    outputs = _outputs(first.port)
    values = ((outputs[key].value, site) for key, site in given.items())
    return all(
        value is _value_of(site) and (value in matched or site.place not in failed)
        for value, site in values
    )


def _quantized_outputs(request: Request, first: Findings) -> Given:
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
    given: dict[Key, Site] = {}
    for call in calls:
        value = call.outputs[""].value
        if not (site := found.get(value) or _next_in_line(value, sites, set(given.values()))):
            return {}
        given[Key(call.module, call.number)] = site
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
    """Records what a layer returns, and then puts the given values in its place."""

    def __init__(self, trace: Trace, flow: Flow | None, given: Given, request: Request) -> None:
        super().__init__(trace, flow)
        self.given, self.request = given, request
        self._modules = modules_of(request.port.root)
        self._arguments: dict[str, Any] = {}

    def run(self) -> None:
        (model, inputs), root = self.request.port.beside(self.request.reference), self._modules[""]
        with running(root):
            self.trace.finish(self.watch(model, own_inputs(inputs, root)))

    def record(self, path: str, returning: bool, held: Any) -> Any:
        held = super().record(path, returning, held)
        if not returning:
            self._arguments[path] = held
            return held
        known = tensors_in([self._arguments.pop(path, ()), vars(self._modules[path])]).values()
        return each_tensor(held, partial(self._replaced, self.trace.finished[-1], known))

    def _replaced(self, call: Call, known: Iterable[Tensor], part: str, own: Tensor) -> Tensor:
        """A view of a ``known`` tensor stays, since the port may write through it.

        So does the padding, and a mask's fill that the port's type cannot hold.
        """
        site = self.given.get(Key(call.module, call.number, part))
        if site is None or site.view is None or site.size != own.numel():
            return own
        if any(own.untyped_storage() is each.untyped_storage() for each in known):
            return own
        right = torch.empty_like(own).copy_(to_tensor(site.view).reshape(own.shape))
        kept = right.isfinite()
        if mask := self.request.judge.mask(site.place.key, site.shape):
            kept &= to_tensor(mask).reshape(own.shape).to(own.device)
        return right.copy_(right.where(kept, own))
