"""One run of the reference, in which a visitor may replace each value between two modules."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from tensormatch.backends import view_of
from tensormatch.core.view import View
from tensormatch.kernels.running.torch_widening import uncompiled
from tensormatch.models.matching.precision import Precision
from tensormatch.models.matching.sites import Kind, Place, Site, last_token
from tensormatch.models.replay.arithmetic import Arithmetic
from tensormatch.models.replay.choices import Choice, Chooser, Repeater
from tensormatch.models.replay.gradients import backward, differentiable, is_continuous
from tensormatch.models.runtimes import owner_of, require_output
from tensormatch.models.runtimes.inputs import called
from tensormatch.models.runtimes.torch_calls import (
    each_tensor,
    hooked,
    is_computable,
    is_dense,
    modules_of,
    own_inputs,
    running,
    tensors_in,
    to_tensor,
)
from tensormatch.models.runtimes.torch_flow import Flow, chosen_by
from tensormatch.models.runtimes.torch_state import ARGUMENTS, State
from tensormatch.models.traces.keys import Key
from tensormatch.models.traces.trace import Kept, opened

_INPUT = object()
"""Marks what is made from the model's inputs."""
_CODED = object()
"""Marks what is made from a weight that the port may have quantized."""
_SCORE_NOISE = 4.0
"""Rounding may swap scores that are this many times a layer's noise apart, of the largest score."""
_GRADIENTS: dict[Kind, Kind] = {"input": "input gradient", "output": "output gradient"}


class Arrival(NamedTuple):
    site: Site
    view: View
    forward: Site | None = None
    """For a gradient, the site of the value that it belongs to."""


class Visitor(Protocol):
    def visit(self, arrivals: Mapping[str, Arrival]) -> Mapping[str, View]:
        """Take the tensors that cross one boundary together, and return any replacements."""


class Reference(NamedTuple):
    """The model to replay, and what to run it on."""

    model: Any
    inputs: Any
    seeds: Mapping[str, Tensor] | None = None
    """The gradient of each output, if there is to be a backward pass."""
    unquantized: frozenset[Tensor] = frozenset()
    """The weights that a quantized port is known to keep as floats."""

    @property
    def root(self) -> nn.Module:
        return owner_of(self.model)

    def coded(self, port: Precision) -> list[Tensor]:
        """The weights that the port may have quantized."""
        weights = [*self.root.parameters(), *self.root.buffers()] if port.quantized else []
        return [w for w in weights if is_dense(w) and w.ndim > 1 and w not in self.unquantized]


class Opposite(NamedTuple):
    """What a run needs to know of the port."""

    precision: Precision
    state: Mapping[Key, Kept]
    outputs: int


class _Frame(NamedTuple):
    module: str
    number: int
    lent: list[tuple[Tensor, Tensor, int]]
    """Each replaced argument, with its replacement and that one's version."""


class Run(Flow):
    """After `start`, `sites` has every site in running order."""

    def __init__(
        self,
        reference: Reference,
        arithmetic: Arithmetic,
        visitor: Visitor,
        chooser: Chooser | Repeater,
        port: Opposite,
    ) -> None:
        super().__init__()
        self.reference, self.arithmetic, self.visitor = reference, arithmetic, visitor
        self.chooser, self.port = chooser, port
        self.sites: list[Site] = []
        self.opaque: dict[str, str] = {}
        self.progress: Callable[[], None] = lambda: None
        self._modules = modules_of(reference.root)
        self._weights = {path: _own_weights(module) for path, module in self._modules.items()}
        self._is_method = not isinstance(reference.model, nn.Module)
        self._counts: Counter[str] = Counter()
        self._stack: list[_Frame] = []
        self._steps = 0
        self._unreached: dict[Site, Tensor] = {}
        """The model's inputs that no gradient has come to yet."""

    def start(self) -> None:
        root, seeds = self.reference.root, self.reference.seeds
        inputs = own_inputs(self.reference.inputs, root, self.arithmetic.inputs)
        parameters = list(root.parameters())
        with running(root, grad=seeds is not None), ExitStack() as stack:
            if seeds is not None:
                inputs = differentiable(inputs)
            for tensor in tensors_in(inputs).values():
                self.add(tensor, [_INPUT])
            for weight in self.reference.coded(self.port.precision):
                self.add(weight, [_CODED])
            stack.enter_context(uncompiled())
            stack.enter_context(self.arithmetic.applied(root, self))
            with _disable_current_modes():
                state = State(root, inputs) if self.port.state else None
            with hooked(root, self._entering, self._leaving), self:
                result = called(self.reference.model, inputs)
            with _disable_current_modes():
                self._finish(result)
                if state is not None:
                    self._visit_state(state)
            if seeds is not None:
                self.tags.clear()
                gradients = backward(result, seeds, parameters, self)
                with _disable_current_modes():
                    self._visit_unreached_inputs()
                    self._visit_weights(gradients)

    def compute(self, func: Any, args: Any, kwargs: Any, sources: frozenset[Any]) -> Any:
        result = func(*self.arithmetic.operands(func, args), **kwargs)
        if self.reference.seeds is not None:
            result = self.arithmetic.recomputed(func, args, result)
        indices = chosen_by(func, args, result)
        if indices is None or not indices.numel():
            return result
        unchecked = (s.depth for s in sources if isinstance(s, Site) and not s.match)
        tolerance = (
            _SCORE_NOISE * self._noise(sources) * math.sqrt(1 + max(unchecked, default=0) / 4)
        )
        choice = Choice(func, args, kwargs, indices)
        chosen = self.chooser.choose(choice, tolerance, between_steps=not self._stack)
        return result if torch.equal(chosen, choice.own) else choice.result(chosen, result)

    def _noise(self, sources: frozenset[Any]) -> float:
        """Scores have no noise of quantization if they come straight from the port's own values."""
        precision = self.port.precision
        is_own = all(source.firm and source.match for source in sources if isinstance(source, Site))
        if precision.quantized and not precision.quantized.everything:
            return precision.unit() if is_own and _CODED not in sources else precision.noise
        return precision.noise

    @property
    def _caller(self) -> str:
        """The path of the module that is running."""
        return self._stack[-1].module if self._stack else ""

    def _entering(self, path: str, arguments: Any) -> Any:
        caller = self._caller
        if self._is_method and not self._stack:
            self._steps += 1
        self._counts[path] += 1
        self._stack.append(frame := _Frame(path, self._counts[path], []))
        return self._crossing(frame, "input", caller, arguments)

    def _leaving(self, path: str, output: Any) -> Any:
        while (frame := self._stack.pop()).module != path:  # Those inside it have raised.
            pass
        for original, replacement, version in frame.lent:
            if replacement._version != version and not replacement.requires_grad:
                original.copy_(replacement)  # The caller counts on the change in place.
        self.progress()
        if not path and not self._is_method:
            return output
        return self._crossing(frame, "output", self._caller, output)

    def _crossing(self, frame: _Frame, kind: Kind, caller: str, held: Any) -> Any:
        """Visit the tensors that go into a call or come out of it."""
        if not (tensors := tensors_in(held)):
            return held
        owner, other = (caller, frame.module) if kind == "input" else (frame.module, caller)
        with _disable_current_modes():
            places = {p: Place(Key(frame.module, frame.number, p), kind) for p in tensors}
            arrivals = {p: self._arrival(places[p], owner, tensors[p]) for p in tensors}
            replacements = self.visitor.visit(arrivals)
            passed = {}
            for part, tensor in tensors.items():
                site = arrivals[part].site
                passed[part] = new = self._passed_on(site, tensor, replacements.get(part))
                if new.requires_grad and self.reference.seeds is not None:
                    new.register_hook(partial(self._gradient, site, other))
                    if kind == "input" and not frame.module and is_continuous(arrivals[part].view):
                        self._unreached[site] = new
                if kind == "input" and new is not tensor and not new.is_inference():
                    frame.lent.append((tensor, new, new._version))
        return each_tensor(held, lambda part, _: passed[part])

    def _arrival(
        self, place: Place, owner: str, tensor: Tensor, forward: Site | None = None
    ) -> Arrival:
        tag = self.tag_of(tensor)
        sources = [source for source in tag.sources if isinstance(source, Site)]
        site = Site(place, owner, tuple(tensor.shape), sources, tag.own, step=self._steps)
        site.variable = _is_variable(tag.sources) or forward is not None
        site.rough = [source for source in tag.sources if isinstance(source, str)]
        site.ranks = frozenset(weight.ndim for weight in self._weights[place.key.module].values())
        site.is_float = tensor.is_floating_point()
        site.is_leaf = not self._modules[place.key.module]._modules
        if site.has_weights and site.is_leaf and not site.is_norm and self.port.precision.quantized:
            bias = self._weights[place.key.module].get("bias")
            site.bias = None if bias is None else view_of(bias)
        self.sites.append(site)
        view = view_of(tensor if self.arithmetic.nudge else self.arithmetic.disturbed(tensor))
        assert view is not None
        return Arrival(site, view, forward)

    def _passed_on(self, site: Site, tensor: Tensor, replacement: View | None) -> Tensor:
        """The tensor with which the run goes on. Its gradient reaches the original unchanged."""
        repeats = site.echo_of is not None and (site.follows or site.match is None)
        passed = tensor
        if replacement is not None or (tensor.requires_grad and torch.is_grad_enabled()):
            passed = tensor.clone()
        if replacement is not None:
            passed.detach().copy_(to_tensor(replacement))
        if not repeats:
            passed = self.arithmetic.disturbed(passed)
            self.mark(passed, site)
        elif passed is not tensor:
            self.mark(passed, site.echo_of)
        return passed

    def _finish(self, result: Any) -> None:
        tensors, arrivals = tensors_in(result), {}
        for part, leaf in opened(result):
            place = Place(Key("", 1, part), "result")
            if part in tensors:
                arrivals[part] = self._arrival(place, "", tensors[part])
            elif isinstance(leaf, View):
                self.sites.append(site := Site(place, "", leaf.shape))
                arrivals[part] = Arrival(site, leaf)
            elif leaf.value is not None:
                self.opaque[str(place)] = type(leaf.value).__name__
        require_output(arrivals, self.opaque, "expected")
        self.visitor.visit(arrivals)
        if not self.port.outputs:  # It is a mapping.
            for part, (site, view, _) in arrivals.items():
                if last := last_token(site, view):
                    self.sites.append(last[0])
                    self.visitor.visit({part: Arrival(*last)})

    def _gradient(self, forward: Site, owner: str, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or gradient.layout is not torch.strided:
            return None
        self._unreached.pop(forward, None)
        with _disable_current_modes():
            place = Place(forward.place.key, _GRADIENTS[forward.place.kind])
            arrival = self._arrival(place, owner, gradient, forward)
            replacements = self.visitor.visit({"": arrival})
            return self._passed_on(arrival.site, gradient, replacements.get(""))

    def _visit_state(self, state: State) -> None:
        for key, tensor in state.tensors().items():
            if self._is_state(state, key, tensor):
                arrival = self._arrival(Place(key, "state"), key.module, tensor)
                arrival.site.echo_of = None
                self.visitor.visit({"": arrival})

    def _is_state(self, state: State, key: Key, tensor: Tensor) -> bool:
        """Whether the port must leave the same values. A table made on demand may vary."""
        kept = self.port.state.get(key)
        if kept is None or kept.value.view.shape != tuple(tensor.shape):
            return False
        changed = state.has_changed(key, tensor)
        if key.part.startswith(ARGUMENTS):  # A port may return the new state instead.
            results = sum(site.place.kind == "result" for site in self.sites)
            return changed and (kept.changed or self.port.outputs <= results)
        if not (changed or kept.changed):
            return False
        is_counter = kept.value.view.dtype.kind == "int"
        return state.is_saved(key) or is_counter or _is_variable(self.tag_of(tensor).sources)

    def _visit_unreached_inputs(self) -> None:
        for site, tensor in list(self._unreached.items()):
            self._gradient(site, "", torch.zeros_like(tensor))

    def _visit_weights(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """A weight without a gradient has zeros, unless the whole reference was frozen."""
        weights = [w for own in self._weights.values() for w in own.values() if gradients]
        left = {w: w.new_zeros(()).expand(w.shape) for w in weights if _may_learn(w)}
        left |= gradients
        for path in reversed(self._modules):
            for name, weight in self._weights[path].items():
                if (gradient := left.pop(weight, None)) is not None:
                    place = Place(Key(path, 1, name), "weight gradient")
                    arrival = self._arrival(place, path, gradient)
                    arrival.site.echo_of = None
                    self.visitor.visit({"": arrival})


def _is_variable(sources: frozenset[Any]) -> bool:
    return _INPUT in sources or any(each.variable for each in sources if isinstance(each, Site))


def _may_learn(weight: Tensor) -> bool:
    return is_dense(weight) and is_computable(weight.dtype)


def _own_weights(module: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in module._parameters.items() if weight is not None}
