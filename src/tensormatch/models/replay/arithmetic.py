"""The ways to run the reference: as it is, wider, or with as much noise as the port may have."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from tensormatch.kernels.running.torch_widening import widened
from tensormatch.models.matching.precision import FILL, FLOAT32_ROUNDING
from tensormatch.models.runtimes.torch_calls import is_computable, is_dense
from tensormatch.models.runtimes.torch_flow import Flow, name_of
from tensormatch.models.traces.trace import Quantized

Convert = Callable[[Tensor], Tensor]

NUDGE = 4 * FLOAT32_ROUNDING
"""Enough to change how every later operation rounds."""
_SOFTMAXES = {"_softmax", "_safe_softmax"}
_PRODUCTS = {"mm": 0, "addmm": 1, "convolution": 0, "linear": 0, "conv1d": 0, "conv2d": 0}
"""The operations that apply weights, each with the place of its input among the arguments."""
_BATCHED_PRODUCTS = {"bmm", "matmul"}
_PERIODIC = {"sin": 0, "cos": 0, "polar": 1}
"""An angle's rounding grows with its size, and the angles of rotary embeddings pass no module."""
_STATIC_STEPS = 127
"""Static quantization rounds inside modules too, and a symmetric range may be half unused."""
_GROUP = 128
"""Weights of fewer than six bits get a scale for each group of this many."""


@dataclass
class Arithmetic:
    """The default runs a model as it is."""

    inputs: torch.dtype | None = None
    """The type of its float inputs."""
    weights: Convert | None = None
    """Gives what it reads in place of each float parameter and buffer."""
    rough: Mapping[Tensor, str] = field(default_factory=dict)
    """A remark for each weight that could not be rounded as the other model's is."""
    wide: bool = False
    """Whether it computes in float32, whatever it casts to."""
    nudge: float = 0.0
    """The largest relative change that is made at random to each value between modules."""
    quantized: Quantized | None = None
    saved: float = 0.0
    """The relative error of what a fused kernel saves for its backward pass, beyond float32's."""
    _generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))
    _noise: Tensor | None = None

    @contextmanager
    def applied(self, root: nn.Module, flow: Flow) -> Iterator[None]:
        with ExitStack() as stack:
            if self.weights is not None:
                stack.enter_context(_converted(root, partial(self._weight, self.weights, flow)))
            if self.wide:
                stack.enter_context(widened(torch.float32))
            yield

    def _weight(self, convert: Convert, flow: Flow, weight: Tensor) -> Tensor:
        converted = convert(weight)
        if weight in self.rough:
            flow.add(converted, [self.rough[weight]])
        return converted

    @property
    def disturbs(self) -> bool:
        return bool(self.nudge or (self.quantized and self.quantized.everything))

    def disturbed(self, tensor: Tensor) -> Tensor:
        """A value between two modules, with the noise that it may have in a right port."""
        if not is_computable(tensor.dtype) or not self.disturbs:
            return tensor
        if self.quantized and self.quantized.everything:
            return _coded_input(tensor, _STATIC_STEPS)
        return self._nudged(tensor, self.nudge)

    def operands(self, func: Any, args: Any) -> Any:
        """An operation's arguments, with the noise that they may have in a right port."""
        if not (self.nudge or self.quantized):
            return args
        name, args = name_of(func), list(args)
        if self.nudge and name in _PERIODIC and args[_PERIODIC[name]].is_floating_point():
            args[_PERIODIC[name]] = self._nudged(args[_PERIODIC[name]], 2 * self.nudge)
        if self.quantized and self.quantized.inputs and name in _PRODUCTS:
            args[_PRODUCTS[name]] = _coded_input(args[_PRODUCTS[name]])
        if self.quantized and self.quantized.everything and name in _BATCHED_PRODUCTS:
            args[:2] = map(_coded_input, args[:2])
        return args

    def recomputed(self, func: Any, args: Any, result: Any) -> Any:
        """An operation's result, as the backward pass of a right port may have it.

        Flash attention computes its softmax again, from rounded scores, and takes each row's sum
        from a rounded output. What the keys have in common then no longer cancels.
        """
        if not (self.nudge or self.saved) or name_of(func) not in _SOFTMAXES or not result.numel():
            return result
        top = args[0].amax(args[1], keepdim=True).abs().float()
        of_scores = 2 * NUDGE * top.where(top < FILL, 0)
        rows, each = (self._drawn(x.shape).to(top) for x in (top, result))
        return (result * (1 + (self.saved + of_scores) * rows + of_scores * each)).to(result.dtype)

    def _drawn(self, shape: torch.Size) -> Tensor:
        """From -1 to 1. Drawing takes longer than most layers do, so a draw is used many times."""
        count = shape.numel()
        if self._noise is None or len(self._noise) < count + _GROUP:
            self._noise = torch.rand(count + _GROUP, generator=self._generator).mul_(2).sub_(1)
        start = int(torch.randint(_GROUP, (), generator=self._generator))
        return self._noise[start : start + count].view(shape)

    def _nudged(self, tensor: Tensor, size: float) -> Tensor:
        nudged = torch.addcmul(tensor, tensor, self._drawn(tensor.shape).to(tensor), value=size)
        return nudged if nudged.sum().isfinite() else nudged.where(nudged.isfinite(), tensor)


def coded_weight(weight: Tensor, bits: int) -> Tensor:
    """Rounded as the coarsest common quantizer with this many bits would round it."""
    if weight.ndim < 2:
        return weight
    grouped = bits < 6 and not weight.numel() % _GROUP
    groups = weight.detach().float().reshape(-1, _GROUP if grouped else weight.numel())
    step = groups.abs().amax(1, keepdim=True).clamp(min=1e-30) / (2 ** (bits - 1) - 1)
    return ((groups / step).round() * step).reshape(weight.shape).to(weight.dtype)


def _coded_input(tensor: Tensor, steps: int = 255) -> Tensor:
    """Rounded to equal steps over its range. Huge values are a mask's, and stay as they are."""
    if not (tensor.is_floating_point() and tensor.numel()):
        return tensor
    ordinary = tensor.where(tensor.abs() < 1e9, 0)
    step = (ordinary.max().clamp(min=0) - ordinary.min().clamp(max=0)).clamp(min=1e-30) / steps
    return tensor + ((ordinary / step).round() * step - ordinary).detach()


@contextmanager
def _converted(root: nn.Module, convert: Convert) -> Iterator[None]:
    """Parameters are converted each time that they are read, so few copies exist at once."""

    def read(tensor: Tensor | None) -> Tensor | None:
        if tensor is None or not (is_computable(tensor.dtype) and is_dense(tensor)):
            return tensor
        with _disable_current_modes():
            return convert(tensor)

    with ExitStack() as stack:
        for module in root.modules():
            own = vars(module)
            if not isinstance(module, torch.jit.ScriptModule):
                stack.callback(own.update, {key: own[key] for key in ("_parameters", "_buffers")})
                # The model may write to its buffers, so those have to last.
                own["_buffers"] = {key: read(tensor) for key, tensor in module._buffers.items()}
                own["_parameters"] = _Table(module._parameters, read)
        yield


class _Table(dict[str, Any]):
    """A module's parameters, each passed through ``read`` when it is looked up."""

    def __init__(self, table: dict[str, Any], read: Callable[[Any], Any]) -> None:
        super().__init__(table)
        self._read = read

    def __getitem__(self, key: str) -> Any:
        return self._read(super().__getitem__(key))

    def items(self) -> Any:
        """`nn.Module.parameters` comes here, and with it the ``dtype`` of a Transformers model."""
        return ((key, self[key]) for key in self)
