"""Where a running model's outputs are kept: in memory, or in a file."""

import json
from collections import Counter
from collections.abc import Hashable
from typing import IO, Any

from tensormatch.backends.containers import Other, Unreadable, leaves
from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DType
from tensormatch.core.errors import Error
from tensormatch.core.view import ArrayView, View
from tensormatch.engine.cpu.reductions import same_bytes
from tensormatch.formats.io.source import File
from tensormatch.formats.io.views import Stored, row_major_blocks
from tensormatch.models.keys import INPUT, Key
from tensormatch.models.objects import opened
from tensormatch.models.samples import Sample, packed
from tensormatch.tensor.tensor_map import TensorMap

VERSION = "1"
"""Of the keys and the metadata. Changing what either means starts the next."""
_SAMPLED = 64


class Recorder:
    """Takes copies at once, since a later layer may overwrite an output in place."""

    def __init__(self, layer_inputs: bool) -> None:
        self.layer_inputs = layer_inputs
        self.views: dict[str, View] = {}
        self.opaque: dict[str, str] = {}
        """The objects in the model's own output that hold no tensors: their types, by key."""
        self._samples: dict[str, Sample] = {}
        self._calls: Counter[str] = Counter()
        self._copies: dict[Hashable, ArrayView] = {}

    def enter(self, module: str, argument: View) -> None:
        key = str(Key(module, self._calls[module] + 1, INPUT))
        if key in self.views or key in self._samples:  # A module may call itself.
            return
        if self.layer_inputs:
            self.views[key] = self._keep(argument)
        elif sample := Sample.of(argument):
            self._samples[key] = sample

    def leave(self, module: str, output: Any) -> None:
        self._calls[module] += 1
        for part, leaf in leaves(output).items() if module else opened(output):
            key = str(Key(module, self._calls[module], part))
            if isinstance(leaf, Unreadable):
                raise Error(f"cannot record {key or 'the output'}: {leaf.error}")
            if not isinstance(leaf, Other):
                self.views[key] = self._keep(leaf)
            elif not module and leaf.value is not None:
                self.opaque[key] = type(leaf.value).__name__

    def recording(self, runtime: str) -> TensorMap:
        metadata = {"recording": VERSION, "runtime": runtime, "opaque": json.dumps(self.opaque)}
        if self._samples:
            metadata["samples"] = packed(self._samples)
        return TensorMap(self.views, metadata=metadata)

    def _keep(self, view: View) -> View:
        # Modules often hand on what another returned. Only the values can tell: a custom kernel
        # changes a tensor without raising its version.
        values = view.read()
        flat = values.ravel("K")
        sample = flat[:: flat.size // _SAMPLED | 1].tobytes()
        likeness = view.dtype, values.shape, values.strides, sample
        kept = self._copies.get(likeness)
        if kept is None or not same_bytes(flat, kept.data.ravel("K")):
            kept = self._copies[likeness] = ArrayView(values.copy("K"), view.dtype)
        return kept


class FileRecorder(Recorder):
    """Appends each tensor to a scratch file, and holds none in memory."""

    def __init__(self, layer_inputs: bool, scratch: IO[bytes]) -> None:
        super().__init__(layer_inputs)
        self._scratch = scratch

    def recording(self, runtime: str) -> TensorMap:
        self._scratch.flush()
        file = File(self._scratch.name)
        for key, view in self.views.items():
            if isinstance(view, _Written):
                self.views[key] = Stored(file, view.offset, view.dtype, view.shape)
        return super().recording(runtime)

    def _keep(self, view: View) -> View:
        written = _Written(view.dtype, view.shape, self._scratch.tell())
        for block in row_major_blocks(view):
            self._scratch.write(block.data)
        return written


class _Written(View):
    """A place in a file that is still growing, and so cannot be read yet."""

    def __init__(self, dtype: DType, shape: Shape, offset: int) -> None:
        super().__init__(dtype, shape)
        self.offset = offset
