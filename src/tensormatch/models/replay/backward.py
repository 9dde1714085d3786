"""The port's side of a comparison of gradients."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tensormatch.backends import view_of
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.view import ArrayView, View
from tensormatch.models.matching.layouts import PLAIN
from tensormatch.models.matching.lookup import Match, Pool, Wanted, best_of
from tensormatch.models.matching.sites import Place, Site
from tensormatch.models.replay.gradients import backward, differentiable
from tensormatch.models.replay.visitors import Port
from tensormatch.models.runtimes import owner_of
from tensormatch.models.runtimes.torch_calls import (
    is_dense,
    modules_of,
    own_inputs,
    running,
    to_tensor,
)
from tensormatch.models.runtimes.torch_modules import Recorder, recompiled
from tensormatch.models.traces.keys import Key, lineage
from tensormatch.models.traces.trace import Trace, Value

Seeds = dict[str, Tensor]
_SAME_WEIGHT = 0.02


def seeds_for(sites: Sequence[Site], port: Port) -> tuple[Seeds, Seeds]:
    """One random gradient for each output that both have, in the port's layout and the other's."""
    random = np.random.default_rng(0)
    parts = {slot: part for part, slot in (port.trace.outputs or {}).items()}
    of_port, of_reference = {}, {}
    for site in sites:
        match = site.match
        if site.place.kind != "result" or not (match and match.layout and site.slot):
            continue
        own = match.value.view
        if own.dtype.kind == "float":
            narrow = DTYPES["bfloat16"]  # Both models' types hold its values exactly.
            drawn = narrow.decode(narrow.encode(random.normal(size=site.shape)))
            if mask := port.mask(site):
                drawn = drawn * mask.read()
            places = ArrayView(np.arange(own.size).reshape(own.shape), DTYPES["int64"])
            laid_out = np.zeros(own.size, np.float32)
            laid_out[match.layout.apply(places, site.shape).read()] = drawn
            of_port[parts[site.slot]] = torch.from_numpy(laid_out.reshape(own.shape))
            of_reference[site.place.key.part] = torch.as_tensor(drawn)
    return of_port, of_reference


def run_backward(model: Any, inputs: Any, seeds: Seeds, trace: Trace) -> dict[Tensor, Tensor]:
    """Fill ``trace`` with values and their gradients, and return the parameters' gradients."""
    root = owner_of(model)
    with running(root, grad=True), recompiled(model):
        result = Recorder(trace, None, grad=True).watch(
            model, differentiable(own_inputs(inputs, root))
        )
        trace.finish(result)
        return backward(result, seeds, list(root.parameters()), nullcontext())


def weight_gradients(
    port_root: nn.Module,
    root: nn.Module,
    partners: Mapping[str, str],
    found: Mapping[Tensor, Tensor],
) -> dict[Place, Match]:
    """The port's gradient of each of the reference's weights, laid out as its weight is.

    Where only the reference ties weights, it is the sum over the port's copies.
    """
    modules = modules_of(port_root)
    uses: dict[Tensor, dict[Tensor, Match]] = {}
    places: dict[Tensor, list[Place]] = {}
    for path, module in modules_of(root).items():
        outer = next(each for each in reversed(lineage(path)) if each in partners)
        for name, weight in module.named_parameters(recurse=False):
            places.setdefault(weight, []).append(Place(Key(path, 1, name), "weight gradient"))
            other = _counterpart(weight, name if outer == path else None, modules[partners[outer]])
            uses.setdefault(weight, {}).update(other)
    claims = Counter((other, m.part[1]) for held in uses.values() for other, m in held.items())
    matches: dict[Place, Match] = {}
    for weight, held in uses.items():
        # Where only the port ties them, its gradient is a sum that has no counterpart.
        if held and all(claims[other, match.part[1]] == 1 for other, match in held.items()):
            total = sum(_laid_out(found.get(other), other, m, weight) for other, m in held.items())
            match = Match(Value(_view(total), -1, "its gradient"), PLAIN, 0.0)
            matches |= dict.fromkeys(places[weight], match)
    return matches


def _counterpart(weight: Tensor, name: str | None, module: nn.Module) -> dict[Tensor, Match]:
    """The one parameter under ``module`` that holds the values of ``weight``, if there is one."""
    if not is_dense(weight):
        return {}
    wanted, namesake = Wanted(_view(weight), None), module._parameters.get(name or "")
    offered = [namesake] if namesake is not None else module.parameters()
    found = {}
    for other in filter(is_dense, offered):
        best = best_of(_layouts(wanted, Value(_view(other), -1)))
        if best is not None and best.score < _SAME_WEIGHT:
            found[other] = best
    return found if len(found) == 1 else {}


def _layouts(wanted: Wanted, value: Value) -> Iterator[Match]:
    pool = Pool([value])
    whole = pool.rearranged(wanted, value) if value.view.size == wanted.view.size else []
    yield from whole
    if all(match.score >= _SAME_WEIGHT for match in whole):
        yield from pool.within(wanted, value)


def _laid_out(gradient: Tensor | None, other: Tensor, match: Match, weight: Tensor) -> Tensor:
    view = _view(torch.zeros_like(other) if gradient is None else gradient)
    return to_tensor(match._replace(value=Value(view, -1)).facing(tuple(weight.shape)))


def _view(tensor: Any) -> View:
    view = view_of(tensor.detach())
    assert view is not None
    return view
