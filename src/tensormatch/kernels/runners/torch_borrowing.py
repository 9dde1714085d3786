"""`Borrower`: a PyTorch function that may take its weights from the other side's module."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from tensormatch.core.dtypes import dtype_of
from tensormatch.kernels.constants import Aliases, Holdings
from tensormatch.kernels.runners.runner import Arrays, Call, widened_type
from tensormatch.kernels.runners.torch_holdings import holdings_of, named_weights
from tensormatch.kernels.runners.torch_lending import casts_of, parameters_of
from tensormatch.kernels.running.torch_reads import Reads, noting_reads
from tensormatch.kernels.running.torch_state import saved_tensors


class Borrower:
    def __init__(self, lender: nn.Module, is_kernel: bool) -> None:
        self.lender, self._is_kernel = lender, is_kernel
        self._noted: list[tuple[Reads, dict[Tensor, Aliases]]] | None = None
        """While that is noted, what each call reads, and the lender's weights during it."""
        self._owed: set[Tensor] = set()
        """The weights that a kernel computes from, and so has to differentiate or keep up."""

    def holdings(self, run: Callable[[], object]) -> Holdings:
        """What the function holds, by what it reads in ``run``."""
        run()  # A function may pack its own copies on first use.
        self._noted = []
        try:
            run()
        finally:
            noted, self._noted = self._noted, None
        weights, touched, used = named_weights(self.lender), set(), set()
        originals = {names: weight for weight, names in weights.items()}
        for reads, lent in noted:
            own = {copy: originals[names] for copy, names in lent.items() if names in originals}
            touched |= {own.get(each, each) for each in reads.touched}
            used |= {own.get(each, each) for each in reads.used}
        parameters = touched.intersection(self.lender.parameters())
        if self._is_kernel:  # One that has copies may look a weight up only for its shape.
            borrowed = parameters | touched.intersection(self.lender.buffers())
            self._owed = borrowed if borrowed == touched else borrowed & used
        names = {weights[each] for each in touched if each in weights}
        return Holdings(
            [each for each in holdings_of(self.lender).weights if each[0] in names],
            sum(tensor.numel() for tensor in parameters),
            tuple(tensor.numel() for tensor in touched - parameters),
        )

    @contextmanager
    def running(self, inputs: Arrays) -> Iterator[None]:
        """The context of the function's forward pass."""
        if self._noted is None:
            yield
            return
        lent = named_weights(self.lender)
        with noting_reads(self.lender, inputs.values()) as reads:
            self._noted.append((reads, lent))
            yield

    def leaves(self, call: Call) -> Arrays:
        """The parameters that may get a gradient from the function."""
        return {
            p: each for p, each in parameters_of(self.lender, call).items() if each.requires_grad
        }

    def buffers(self) -> dict[str, Tensor]:
        """The saved buffers that a kernel computes from, by name."""
        saved = saved_tensors(self.lender).items()
        return {n: t for n, t in saved if t in self._owed and not isinstance(t, nn.Parameter)}

    def gradients(self, found: Arrays, call: Call) -> Arrays:
        """Those of the `leaves` among ``found``, and zeros for any other that is owed."""
        leaves = self.leaves(call)
        zeros = {p: torch.zeros_like(leaves[p]) for p in leaves if leaves[p] in self._owed}
        return self.typed(zeros | {path: found[path] for path in leaves if path in found}, call)

    def typed(self, tensors: Arrays, call: Call) -> Arrays:
        """Gradients or new values of weights, in the types that the module's copies have."""
        casts, typed = casts_of(self.lender, call), {}
        for path, tensor in tensors.items():
            own = dtype_of(tensor.dtype)
            typed[path] = tensor.to(
                getattr(torch, widened_type(casts.get(own, own), call.wide).name)
            )
        return typed
