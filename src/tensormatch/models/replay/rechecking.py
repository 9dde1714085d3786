"""Looks beneath the noise of half precision, by comparing the same two modules in float32."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from tensormatch.models.matching.sites import Site, remarks_before, upstream
from tensormatch.models.replay.arithmetic import Arithmetic
from tensormatch.models.replay.backward import Seeds, run_backward
from tensormatch.models.replay.partners import Partners, Weights
from tensormatch.models.replay.precisions import HALF
from tensormatch.models.runtimes import owner_of
from tensormatch.models.runtimes.torch_calls import (
    float_type,
    is_computable,
    is_dense,
    own_inputs,
    running,
)
from tensormatch.models.runtimes.torch_flow import dense_in
from tensormatch.models.runtimes.torch_modules import Choices, Recorder
from tensormatch.models.traces.trace import Trace, Value

_CUSTOM = "a custom kernel runs there, which may round"
_UNALIKE = "the weights there could not be rounded alike"
_CODED = "the weights there are quantized"
_KEPT = "it keeps values in half precision"
_OFF = 0.05
"""Two forms of one weight, such as with a scale folded in and without, are further apart."""


class Alike:
    """Rounds the weights of one model as the other has them, and then widens them."""

    def __init__(self, own: Weights, other: Weights, partners: Partners) -> None:
        self.own, self.other, self.partners = own, other, partners
        self.usual = float_type(other.root)
        by_value = {other.fingerprint(tensor): tensor for tensor in _floats(other.root)}
        by_name = dict(self._namesakes())
        self.twins: dict[Tensor, Tensor] = {}
        """The other model's tensor for each weight that it has too."""
        for tensor in _floats(own.root):
            namesake = by_name.get(tensor)
            if namesake is not None and _is_same_weight(tensor, namesake, own, other):
                self.twins[tensor] = namesake
            elif (found := by_value.get(own.fingerprint(tensor))) is not None:
                self.twins[tensor] = found
        self.types = {tensor: self._type_of(twin, tensor) for tensor, twin in self.twins.items()}

    def arithmetic(self, coded: Iterable[Tensor] = ()) -> Arithmetic:
        """``coded`` has the weights that the other model may have quantized."""
        exact = {*self.types, *self._fused()}
        rough = {t: _UNALIKE for t in _floats(self.own.root) if t not in exact and self._rounds(t)}
        rough |= dict.fromkeys(coded, _CODED)
        return Arithmetic(torch.float32, self._wide, rough, wide=True)

    @contextmanager
    def learning(self) -> Iterator[Arithmetic]:
        """Widens the parameters themselves for a while, so that their gradients are wide too."""
        parameters = filter(_is_float, self.own.root.parameters())
        before = {weight: (weight.data, weight.grad) for weight in parameters}
        try:
            for weight in before:
                weight.grad, weight.data = None, self._wide(weight).detach()
            yield Arithmetic(
                torch.float32, lambda t: t if t in before else self._wide(t), wide=True
            )
        finally:
            for weight, (values, gradient) in before.items():
                weight.data = values
                weight.grad = gradient

    def _type_of(self, partner: Tensor, tensor: Tensor) -> torch.dtype:
        """A model may widen a weight after it was rounded, as routers do."""
        narrow = getattr(torch, self.own.dtype.name)
        if isinstance(tensor, nn.Parameter) and narrow not in (tensor.dtype, partner.dtype):
            return narrow if torch.equal(partner, partner.to(narrow).to(partner)) else partner.dtype
        return partner.dtype

    def _type_for(self, tensor: Tensor) -> torch.dtype:
        """A buffer that the other model lacks, such as RoPE's frequencies, stays as it is."""
        usual = self.usual if isinstance(tensor, nn.Parameter) else None
        return self.types.get(tensor, usual or tensor.dtype)

    def _wide(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._type_for(tensor)).float()

    def _rounds(self, tensor: Tensor) -> bool:
        """Whole numbers, as in a mask or a gain of one, lose nothing."""
        is_half = tensor.dtype in HALF or self._type_for(tensor) in HALF
        return is_half and not torch.equal(tensor, tensor.round())

    def _namesakes(self) -> Iterator[tuple[Tensor, Tensor]]:
        for path, other in self.partners.items():
            theirs = _held(self.other.modules[other])
            for name, tensor in _held(self.own.modules[path]).items():
                if name in theirs:
                    yield tensor, theirs[name]

    def _fused(self) -> Iterator[Tensor]:
        """The weights of modules that hold the same values as their partners, in other pieces."""
        for path, other in self.partners.items():
            if self.own.totals[path] == self.other.totals[other]:
                yield from self.own.modules[path].parameters()


def _held(module: nn.Module) -> dict[str, Tensor]:
    tensors = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
    return {name: tensor for name, tensor in tensors if _is_float(tensor)}


def _floats(root: nn.Module) -> list[Tensor]:
    return [tensor for tensor in chain(root.parameters(), root.buffers()) if _is_float(tensor)]


def _is_float(tensor: Tensor) -> bool:
    return is_dense(tensor) and is_computable(tensor.dtype)


def _is_same_weight(one: Tensor, other: Tensor, own: Weights, others: Weights) -> bool:
    """Whether any difference is a fault. Rounding twice moves a few values, each by one step."""
    if own.fingerprint(one) == others.fingerprint(other):
        return True
    if one.shape != other.shape:
        return False
    dtype = getattr(torch, own.dtype.name)
    one, other = (tensor.detach().to("cpu", dtype).float() for tensor in (one, other))
    few = (one != other).sum() <= one.numel() / 4 + 1
    twice = few and torch.allclose(one, other, rtol=torch.finfo(dtype).eps, atol=1e-7)
    return not twice and bool(torch.dist(one, other) <= _OFF * other.norm())


def widened_trace(model: Any, inputs: Any, arithmetic: Arithmetic, trace: Trace) -> Trace:
    """Run the port in float32, and note which of its values coarser rounding still reaches."""
    root = owner_of(model)
    flow = _Roughness(trace, float_type(root))
    inputs = own_inputs(inputs, root, torch.float32)
    with running(root):
        with arithmetic.applied(root, flow), _Pointers(flow):
            result = Recorder(trace, flow).watch(model, inputs)
        trace.finish(result)
    return trace


def widened_backward(
    model: Any, inputs: Any, seeds: Seeds, alike: Alike, trace: Trace
) -> dict[Tensor, Tensor] | None:
    """`run_backward` in float32, or ``None`` if coarser rounding may have reached a gradient."""
    root = owner_of(model)
    flow = _Roughness(trace, float_type(root))
    inputs = own_inputs(inputs, root, torch.float32)
    with alike.learning() as arithmetic, arithmetic.applied(root, flow), _Pointers(flow):
        found = run_backward(model, inputs, seeds, trace, watched=True, flow=flow)
    return None if flow.is_rough else found


class _Roughness(Choices):
    def __init__(self, trace: Trace, dtype: torch.dtype | None) -> None:
        super().__init__(trace)
        self._narrow = partial(_narrowed, dtype if dtype in HALF else torch.bfloat16)
        self.is_rough = False
        """Whether any value has got a remark."""

    def compute(self, func: Any, args: Any, kwargs: Any, sources: frozenset[Any]) -> Any:
        reads_half = any(t.dtype in HALF for t in dense_in((*args, *kwargs.values())))
        remarks = [_KEPT] if reads_half else []
        if getattr(func, "namespace", "aten") in ("aten", "prim"):
            result = super().compute(func, args, kwargs, sources)
        else:
            remarks, result = [_CUSTOM], self._custom(func, args, kwargs)
        for tensor in dense_in([result] if remarks else []):
            self.remark(tensor, remarks)
        return result

    def remark(self, tensor: Tensor, remarks: list[str]) -> None:
        self.is_rough = True
        self.add(tensor, remarks)

    def _custom(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A kernel that takes only half precision gets it, so that the others can be checked."""
        try:
            return func(*args, **kwargs)
        except Exception:
            if not hasattr(func, "_schema") or func._schema.is_mutable:
                raise
        with _disable_current_modes():
            args, kwargs = tree_map_only(Tensor, self._narrow, (args, kwargs))
            return tree_map_only(Tensor, partial(_narrowed, torch.float32), func(*args, **kwargs))


def _narrowed(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if is_computable(tensor.dtype) else tensor


class _Pointers(TorchFunctionMode):  # type: ignore[misc]
    """Triton's kernels, like all that take pointers, show only by asking for an address."""

    def __init__(self, flow: _Roughness) -> None:
        super().__init__()
        self._flow = flow

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.data_ptr and is_dense(args[0]):
            self._flow.remark(args[0], [_CUSTOM])
        return func(*args, **kwargs or {})


def excuse_for(
    site: Site, matched: set[Value], first: Mapping[Any, Site], unit: float
) -> str | None:
    """Why a right port might fail at this site in float32, if it might."""
    unjudged = [each for each in upstream(site) if each.verdict is None]
    remarks = [remark for each in (site, *unjudged) for remark in each.rough]
    if site.match is not None:
        remarks += remarks_before(site.match.value, matched)
    before = first.get(site.place)
    if before is not None and before.passed and _error(site) > 4 * (_error(before) + unit):
        # A fault is no larger for being computed precisely.
        remarks.append("the models compute something else in that type")
    return min(remarks, default=None)


def _error(site: Site) -> float:
    error = site.verdict and site.verdict.entry.rel_l2
    return float("inf") if error is None else error
