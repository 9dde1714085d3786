"""What a run leaves behind in a module and its arguments, such as statistics or a cache."""

from typing import Any

from torch import Tensor, nn

from tensormatch.kernels.running.torch_state import BOOKKEEPING, same_values
from tensormatch.models.runtimes.torch_calls import is_dense, modules_of, tensors_in
from tensormatch.models.traces.keys import Key

ARGUMENTS = "inputs."
"""What the key of an argument starts with."""


class State:
    """The tensors that a run may overwrite. It is made before the run."""

    def __init__(self, root: nn.Module, inputs: Any) -> None:
        self._modules, self._inputs = modules_of(root), inputs
        self._before = {key: tensor.detach().clone() for key, tensor in self.tensors().items()}

    def tensors(self) -> dict[Key, Tensor]:
        """Buffers, attributes, and the arguments but the first, which models use as scratch."""
        arguments = list(tensors_in(self._inputs).items())[1:]
        found = {Key("", 1, ARGUMENTS + part): tensor for part, tensor in arguments}
        for path, module in self._modules.items():
            for name, held in (*module._buffers.items(), *vars(module).items()):
                if type(held) is Tensor and is_dense(held) and name != BOOKKEEPING:
                    found[Key(path, 1, name)] = held
        return found

    def has_changed(self, key: Key, tensor: Tensor) -> bool:
        return key not in self._before or not same_values(tensor, self._before[key])

    def is_saved(self, key: Key) -> bool:
        """Whether the tensor is in the model's ``state_dict``."""
        module = self._modules[key.module]
        return key.part in module._buffers and key.part not in module._non_persistent_buffers_set
