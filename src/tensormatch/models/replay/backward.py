"""The port's side of a comparison of gradients."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tensormatch.backends import view_of
from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.view import ArrayView, View
from tensormatch.kernels.running.torch_widening import uncompiled
from tensormatch.models.matching.layouts import PLAIN
from tensormatch.models.matching.lookup import Match, Pool, Wanted, best_of
from tensormatch.models.matching.sites import Place, Site
from tensormatch.models.replay.gradients import backward, differentiable, is_continuous
from tensormatch.models.replay.visitors import Port
from tensormatch.models.runtimes import owner_of
from tensormatch.models.runtimes.torch_calls import (
    is_dense,
    modules_of,
    own_inputs,
    running,
    to_tensor,
)
from tensormatch.models.runtimes.torch_flow import Flow
from tensormatch.models.runtimes.torch_modules import Recorder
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
            laid_out = np.zeros(own.size, np.float32)
            laid_out[_places(match, site.shape)] = drawn
            of_port[parts[site.slot]] = torch.from_numpy(laid_out.reshape(own.shape))
            of_reference[site.place.key.part] = torch.as_tensor(drawn)
    return of_port, of_reference


def run_backward(
    model: Any, inputs: Any, seeds: Seeds, trace: Trace, watched: bool, flow: Flow | None = None
) -> dict[Tensor, Tensor]:
    """Fill ``trace`` with values and their gradients, and return the parameters' gradients.

    No hook sees the gradients inside compiled code. So a ``watched`` model runs uncompiled, and
    any other runs as it is and shows only its arguments and its result.
    """
    root = owner_of(model)
    with running(root, grad=True), uncompiled() if watched else nullcontext():
        recorder = Recorder(trace, flow, grad=True)
        inputs = differentiable(own_inputs(inputs, root))
        result = recorder.watch(model if watched else _Closed(model), inputs)
        trace.finish(result)
        found = backward(result, seeds, list(root.parameters()), flow or nullcontext())
    for slot in (slot for call in trace.calls if not call.module for slot in call.inputs.values()):
        if slot.gradient is None and is_continuous(view := slot.value.view):
            zeros = ArrayView(np.zeros(view.shape, view.dtype.carrier), view.dtype)
            slot.gradient = Value(zeros, -1)
    return found


class _Closed(nn.Module):  # type: ignore[misc]
    """Calls a model without having its submodules, so that none of them gets a hook."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.forward = partial(model)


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
    holders: dict[Tensor, nn.Module] = {}
    for path, module in modules_of(root).items():
        outer = next(each for each in reversed(lineage(path)) if each in partners)
        for name, weight in module.named_parameters(recurse=False):
            places.setdefault(weight, []).append(Place(Key(path, 1, name), "weight gradient"))
            holder = holders[weight] = modules[partners[outer]]
            other = _counterpart(weight, name if outer == path else None, holder)
            uses.setdefault(weight, {}).update(other)
    claims = Counter((other, m.part[1]) for held in uses.values() for other, m in held.items())
    claimed = {other for other, _ in claims}
    matches: dict[Place, Match] = {}
    for weight, held in uses.items():
        if not held:
            spare = [other for other in holders[weight].parameters() if other not in claimed]
            total = _assembled(weight, spare, found)
        elif all(claims[other, match.part[1]] == 1 for other, match in held.items()):
            total = sum(_laid_out(found.get(other), other, m, weight) for other, m in held.items())
        else:  # Only the port ties it, so the port's gradient is a sum that has no counterpart.
            total = None
        if total is not None:
            match = Match(Value(_view(total), -1, "its gradient"), PLAIN, 0.0)
            matches |= dict.fromkeys(places[weight], match)
    return matches


def _assembled(
    weight: Tensor, offered: Sequence[Tensor], found: Mapping[Tensor, Tensor]
) -> Tensor | None:
    """The gradient of a fused weight, if the port has all of it in pieces."""
    pieces = [
        o for o in offered if is_dense(o) and o.ndim == weight.ndim and o.numel() < weight.numel()
    ]
    if not (pieces and is_dense(weight)):
        return None
    whole, count = Value(_view(weight), -1), weight.numel()
    wide = torch.promote_types(pieces[0].dtype, torch.float32)  # A recheck's gradients are wide.
    total, uses = torch.zeros(count, dtype=wide, device="cpu"), np.zeros(count, np.uint8)
    for piece in pieces:
        gradient = found.get(piece, torch.zeros_like(piece))
        forms = (
            [(piece, gradient), (piece.T, gradient.T)] if piece.ndim == 2 else [(piece, gradient)]
        )
        for values, gradient in forms:
            match = best_of(Pool([whole]).within(Wanted(_view(values), None), whole))
            if match and match.score < _SAME_WEIGHT:
                places = _places(match, tuple(values.shape)).reshape(-1)
                total[torch.from_numpy(places)] = gradient.reshape(-1).to(total)
                uses[places] += 1
                break
    return total.reshape(weight.shape) if (uses == 1).all() else None


def _places(match: Match, shape: Shape) -> np.ndarray:
    """For each value that the match shows in this shape, its row-major index in the whole."""
    own = match.value.view
    indices = ArrayView(np.arange(own.size).reshape(own.shape), DTYPES["int64"])
    return match._replace(value=Value(indices, -1)).facing(shape).read()


def _counterpart(weight: Tensor, name: str | None, module: nn.Module) -> dict[Tensor, Match]:
    """The one tensor under ``module`` that holds the values of ``weight``, if there is one.

    It may be a buffer, which never gets a gradient.
    """
    if not is_dense(weight):
        return {}
    wanted, namesake = Wanted(_view(weight), None), module._parameters.get(name or "")
    if namesake is None:
        found = _holding(wanted, module.parameters()) or _holding(wanted, module.buffers())
    elif _is_off_by_one(namesake, weight):
        found = {namesake: Match(Value(_view(namesake), -1), PLAIN, 0.0)}
    else:
        found = _holding(wanted, [namesake])
    return found if len(found) == 1 else {}


def _holding(wanted: Wanted, offered: Iterable[Tensor]) -> dict[Tensor, Match]:
    found = {}
    for other in filter(is_dense, offered):
        best = best_of(_layouts(wanted, Value(_view(other), -1)))
        if best is not None and best.score < _SAME_WEIGHT:
            found[other] = best
    return found


def _is_off_by_one(one: Tensor, other: Tensor) -> bool:
    """Some norms store their gain minus one, which has the same gradient."""
    if not is_dense(one) or one.shape != other.shape or one.ndim != 1:
        return False
    gap = one.detach().to("cpu", torch.float32) - other.detach().to("cpu", torch.float32)
    return any(bool(((gap - step).abs() < _SAME_WEIGHT).all()) for step in (1, -1))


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
