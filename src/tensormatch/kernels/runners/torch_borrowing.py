"""`Borrower`: a PyTorch function that may take its weights from the other side's module."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from tensormatch.core.dtypes import dtype_of
from tensormatch.kernels.constants import Holdings
from tensormatch.kernels.runners.runner import Arrays, Call, widened_type
from tensormatch.kernels.runners.torch_holdings import holdings_of, named_weights
from tensormatch.kernels.runners.torch_lending import casts_of, parameters_of
from tensormatch.kernels.running.torch_reads import noting_reads


class Borrower:
    def __init__(self, lender: nn.Module) -> None:
        self.lender = lender
        self._read: set[Tensor] | None = None
        """While that is noted, the tensors that the function takes from around it."""

    def holdings(self, run: Callable[[], object]) -> Holdings:
        """What the function holds, by what it reads in ``run``."""
        run()  # A function may pack its own copies on first use.
        read: set[Tensor] = set()
        self._read = read
        try:
            run()
        finally:
            self._read = None
        names = {aliases for w, aliases in named_weights(self.lender).items() if w in read}
        parameters = read.intersection(self.lender.parameters())
        return Holdings(
            [each for each in holdings_of(self.lender).weights if each[0] in names],
            sum(tensor.numel() for tensor in parameters),
            tuple(tensor.numel() for tensor in read - parameters),
        )

    @contextmanager
    def running(self, inputs: Arrays) -> Iterator[None]:
        """The context of the function's forward pass."""
        if self._read is None:
            yield
            return
        with noting_reads(self.lender, inputs.values(), self._read):
            yield

    def leaves(self, call: Call) -> Arrays:
        """The parameters that may get a gradient from the function."""
        return {
            p: each for p, each in parameters_of(self.lender, call).items() if each.requires_grad
        }

    def gradients(self, found: Arrays, call: Call) -> Arrays:
        """Those of the `leaves` among ``found``, in the types that the module's copies have."""
        casts, gradients = casts_of(self.lender, call), {}
        for path, leaf in self.leaves(call).items():
            if path in found:
                own = dtype_of(leaf.dtype)
                dtype = widened_type(casts.get(own, own), call.wide)
                gradients[path] = found[path].to(getattr(torch, dtype.name))
        return gradients
