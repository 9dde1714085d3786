"""Runs PyTorch's functions and modules, on any device."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from tensormatch.core.dtypes import DType
from tensormatch.core.errors import Error
from tensormatch.core.paths import joined
from tensormatch.kernels.constants import Holdings
from tensormatch.kernels.memory.guarded import Filler, Placement
from tensormatch.kernels.memory.torch_allocations import GuardedAllocations
from tensormatch.kernels.runners.runner import (
    Arrays,
    Call,
    Outputs,
    Runner,
    blurred,
    flattened,
    parameter_path,
)
from tensormatch.kernels.runners.torch_borrowing import Borrower
from tensormatch.kernels.runners.torch_holdings import holdings_of, is_plain
from tensormatch.kernels.runners.torch_lending import lend_copies, lend_in_place, parameters_of
from tensormatch.kernels.running.callables import module_behind
from tensormatch.kernels.running.torch_state import SharedState, saved_tensors
from tensormatch.kernels.running.torch_tf32 import is_tf32_chosen, without_tf32
from tensormatch.kernels.running.torch_widening import Draws, NotingDraws, uncompiled, widened
from tensormatch.kernels.specification import Given, Specification
from tensormatch.tensor.frameworks import Framework

_RECOMPILATIONS = 256
"""Past Dynamo's usual limit of 8, varied cases would silently run without the compiler."""
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class TorchRunner(Runner):
    def __init__(
        self, framework: Framework, device: torch.device, specification: Specification
    ) -> None:
        super().__init__(framework, device)
        kernel, reference = map(module_behind, (specification.kernel, specification.reference))
        self._state = SharedState(saved_tensors(kernel), saved_tensors(reference))
        modules = [each for each in (kernel, reference) if each is not None]
        self._borrower = Borrower(modules[0], kernel is None) if len(modules) == 1 else None
        self.has_strides = device.type in ("cpu", "cuda")
        self._watcher: GuardedAllocations | None = None
        self._draws: dict[DType, Draws] = defaultdict(Draws)

    @property
    def has_buffers(self) -> bool:
        return self._state.has_buffers

    def own_dtype(self, dtype: DType) -> Any:
        return self.framework.dtype(dtype)

    def holdings(self, function: Callable[..., Any]) -> Holdings:
        module = module_behind(function)
        return super().holdings(function) if module is None else holdings_of(module)

    def borrowed(self, run: Callable[[], object]) -> Holdings | None:
        if self._borrower is None:
            return None
        holdings, buffers = self._borrower.holdings(run), self._borrower.buffers()
        self._state = SharedState(buffers, buffers)
        return holdings

    def taken(self, value: Any) -> torch.Tensor | None:
        return value.detach().resolve_conj().resolve_neg() if is_plain(value) else None

    def from_host(self, values: np.ndarray, beside: Any = None) -> torch.Tensor:
        return self.framework.from_numpy(values, self.device if beside is None else beside.device)

    def moved(self, array: torch.Tensor) -> torch.Tensor:
        return array.to(self.device)

    def joined(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        return torch.cat([first, second])

    def cast(self, array: torch.Tensor, dtype: DType) -> torch.Tensor:
        return array.to(self.own_dtype(dtype), copy=True)

    def snapshot(self, output: Any) -> Any:
        is_tensor = isinstance(output, torch.Tensor)
        return _copy(output) if is_tensor else super().snapshot(output)

    def placement(self, array: torch.Tensor) -> Placement | None:
        return None if array.is_contiguous() else Placement(array.stride())

    def device_of(self, array: torch.Tensor) -> Any:
        return array.device

    def write(self, destination: torch.Tensor, values: torch.Tensor) -> None:
        once = tuple(slice(None) if stride else slice(1) for stride in destination.stride())
        destination[once].copy_(values[once])  # An expanded axis can be written only once.

    def same_bits(self, one: torch.Tensor, other: torch.Tensor) -> bool:
        if one.dtype != other.dtype or one.shape != other.shape:
            return False
        return torch.equal(*_as_integers(one.detach(), other.detach()))

    @contextmanager
    def watching(self, filler: Filler) -> Iterator[list[str]]:
        overruns: list[str] = []
        self._watcher = watcher = GuardedAllocations(filler)
        try:
            yield overruns
        finally:
            self._watcher = None
        self.wait()
        overruns += watcher.overruns()

    def draws(self, dtype: DType, narrow_run: Callable[[], object]) -> bool:
        draws = self._draws[dtype]
        if draws.seen and not draws.types:
            with uncompiled(), NotingDraws(draws):
                narrow_run()
        return draws.seen

    def wait(self) -> None:
        if self.device.type != "cpu" and torch.accelerator.is_available():
            torch.accelerator.synchronize(self.device)

    def call(self, function: Callable[..., Any], call: Call) -> Outputs:
        module = module_behind(function)
        borrower = self._borrower if module is None else None
        with ExitStack() as stack:
            if not is_tf32_chosen():  # In the reference, it would excuse 1,000 times the error.
                stack.enter_context(without_tf32())
            if call.differentiated is not None:
                stack.enter_context(torch.enable_grad())
            if module is not None:
                lend_copies(stack, module, call, self.device)
            elif borrower:
                lend_in_place(stack, borrower.lender, call)
            parameters = {} if module is None else parameters_of(module, call)
            arrays, leaves = _tracked(call)
            arguments = call.arguments(arrays)
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch._dynamo.config.patch(recompile_limit=_RECOMPILATIONS))
            if self.device.type == "cuda":  # Triton launches on the current device.
                stack.enter_context(torch.cuda.device(self.device))

            with (
                self._state.watching(borrower.lender if borrower else module) as written,
                self._computing(call),
                _saving(call.saved_error),
                borrower.running(arrays) if borrower else ExitStack(),
            ):
                returned = flattened(function(*arguments))
            mutated = call.mutated(arguments)
            state = {parameter_path(name, call): tensor for name, tensor in written.items()}
            state = borrower.typed(state, call) if borrower else state
            if call.differentiated is None:
                changed = _detached(mutated) | state
                return Outputs(_detached(returned), changed, {}, _detached(parameters))

            # A backward pass may reuse the memory of the inputs and outputs that it has saved.
            kept, kept_inputs = _detached(returned, copy=True), _detached(mutated, copy=True)
            leaves |= {path: each for path, each in parameters.items() if each.requires_grad}
            ends = dict(returned or mutated)
            for path in filter(mutated.__contains__, call.unreturned):
                ends[joined("input", path) if path in returned else path] = mutated[path]
            lent = borrower.leaves(call) if borrower else {}
            found, overwrote = self._gradients(ends, leaves | lent, call)
            gradients = {
                path: found[path] if path in found else torch.zeros_like(leaf.detach())
                for path, leaf in leaves.items()
            }
            gradients |= borrower.gradients(found, call) if borrower else {}
            detached = not any(getattr(end, "requires_grad", False) for end in ends.values())
            weights = _detached(parameters)
            return Outputs(kept, kept_inputs | state, gradients, weights, detached, overwrote)

    def _computing(self, call: Call) -> Any:
        """The context of the user's code alone: in a wide type, or with guarded allocations."""
        if call.wide is None:
            return self._watcher or ExitStack()
        half = torch.float16 if call.dtype.name == "float16" else torch.bfloat16
        return widened(self.own_dtype(call.wide), half, self._draws[call.dtype])

    def _gradients(
        self, outputs: dict[str, Any], leaves: Arrays, call: Call
    ) -> tuple[Arrays, bool]:
        """The gradient of each leaf that an output depends on, and whether a seed changed."""
        shapes = {p: tuple(t.shape) for p, t in outputs.items() if isinstance(t, torch.Tensor)}
        ends, seeds = [], []
        for path, seed in call.upstream(shapes).items():
            if outputs[path].requires_grad:
                ends.append(outputs[path])
                seeds.append(_cast_in_place_of(seed, outputs[path]))
        if not (ends and leaves):
            return {}, False
        before = [seed.clone() for seed in seeds] if call.wide is None else []
        with self._computing(call):
            every = torch.autograd.grad(ends, list(leaves.values()), seeds, allow_unused=True)
        found = {p: x.detach() for p, x in zip(leaves, every, strict=True) if x is not None}
        return found, not all(map(self.same_bits, seeds, before))


def create(framework: Framework, device: Any, specification: Specification) -> Runner:
    """By default the device is that of the kernel's weights, or of an input that is given."""
    if device is None:
        module = module_behind(specification.kernel)
        given = [each.value for each in specification.inputs.values() if isinstance(each, Given)]
        tensors = filter(is_plain, [*(module.parameters() if module is not None else ()), *given])
        device = next((t.device for t in tensors if not t.is_cpu), torch.get_default_device())
    try:
        probe = torch.empty(1, device=device)
    except (AssertionError, RuntimeError, TypeError) as error:  # A CPU-only build asserts.
        cause = str(error).partition("\n")[0]
        raise Error(f"the device {device!r} cannot be used: {cause}") from error
    if probe.is_meta:
        raise Error("the meta device has no values to check")
    return TorchRunner(framework, probe.device, specification)


def _tracked(call: Call) -> tuple[Arrays, Arrays]:
    """The arrays to pass, and the leaves that get their gradients."""
    arrays, leaves = dict(call.arrays), {}
    for path in call.differentiated or ():
        if path in call.mutable:  # Autograd forbids overwriting a leaf.
            leaves[path] = arrays[path].clone().requires_grad_()
            arrays[path].copy_(leaves[path])
        else:
            leaves[path] = arrays[path].requires_grad_()
    return arrays, leaves


def _saving(error: float) -> Any:
    """Blur a saved tensor when it is read. RReLU fills its slopes only after it has saved them."""

    def unpack(tensor: torch.Tensor) -> torch.Tensor:
        return blurred(tensor, error, torch) if tensor.dtype is torch.float64 else tensor

    hooks = torch.autograd.graph.saved_tensors_hooks
    return hooks(torch.Tensor.detach, unpack) if error else ExitStack()


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype is torch.bool and is_plain(tensor):  # A clone would turn poison into True.
        return tensor.view(torch.uint8).clone().view(torch.bool)
    return tensor.detach().clone()


def _detached(outputs: dict[str, Any], copy: bool = False) -> dict[str, Any]:
    def detach(tensor: torch.Tensor) -> torch.Tensor:
        return _copy(tensor) if copy else tensor.detach()

    return {p: detach(v) if isinstance(v, torch.Tensor) else v for p, v in outputs.items()}


def _cast_in_place_of(seed: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
    """An upstream gradient in the output's type and on its device, with the strides that it has."""
    if (seed.dtype, seed.device) == (output.dtype, output.device):
        return seed
    return output.detach().new_empty_strided(seed.shape, seed.stride()).copy_(seed)


def _as_integers(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """The bits of tensors of one type and shape, in words as wide as possible, which are quick."""
    real = [torch.view_as_real(t) if t.is_complex() else t for t in tensors]
    if all(t.is_contiguous() and t.nbytes % 8 == 0 and not t.storage_offset() for t in real):
        return [t.view(-1).view(torch.int64) for t in real if t.numel()] or real
    return [t.view(_BITS[t.element_size()]) for t in real]
