"""`Request`: the arguments of one call of `compare_models`, checked."""

from typing import Any, Literal, NamedTuple

from tensormatch.models.matching.judging import Judge
from tensormatch.models.runtimes import owner_of, trace_of
from tensormatch.models.traces.store import Store
from tensormatch.models.traces.trace import Trace

Recheck = Literal["auto", "float32"] | None
NO_MODULES = "that takes two PyTorch modules"


class Side(NamedTuple):
    model: Any
    inputs: Any

    @property
    def root(self) -> Any:
        """The PyTorch module that hooks can watch, if there is one."""
        return owner_of(self.model)

    def input_type(self, other: "Side") -> Any:
        """If the two models have different float types, each gets float inputs in its own."""
        from tensormatch.models.runtimes.torch_calls import float_type  # It imports PyTorch.

        own = float_type(self.root)
        return None if other.root is not None and float_type(other.root) == own else own

    def beside(self, other: "Side") -> "Side":
        """With its inputs in the type that it takes."""
        if self.root is None:
            return self
        from tensormatch.models.runtimes.torch_calls import own_inputs  # It imports PyTorch.

        return self._replace(inputs=own_inputs(self.inputs, self.root, self.input_type(other)))


class Request(NamedTuple):
    port: Side
    reference: Side
    judge: Judge
    store: Store
    any_order: bool
    """Whether the port's outputs may have their axes in any order."""
    grad: bool
    recheck: Recheck

    def run_port(self) -> Trace:
        return trace_of(*self.port.beside(self.reference), self.store, "actual")
