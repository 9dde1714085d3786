"""`Inputs`: the values of a case's inputs, which the kernel and the reference both get."""

import copy
import math
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tensormatch.backends.members import attributes_of
from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.core.errors import Error
from tensormatch.core.paths import joined
from tensormatch.core.view import Array
from tensormatch.kernels.cases import UPSTREAM, Case, Probe
from tensormatch.kernels.factory import Factory
from tensormatch.kernels.outputs import LONE_OUTPUT
from tensormatch.kernels.runners.runner import Arrays, Call, Runner, is_computable
from tensormatch.kernels.running.generators import forked_generators
from tensormatch.kernels.specification import Built, Drawn, Specification
from tensormatch.tensor.frameworks import is_array

_DICTS = dict, OrderedDict
_JITTER = 2**-6
_PROBE_SCALE = 4
"""A probed slice gets values this much larger than the rest, so that its effects stand out."""


class Inputs(NamedTuple):
    """The inputs of one case. No function gets these arrays themselves, only copies."""

    arrays: Arrays
    labels: dict[str, str]
    """The label of the input that holds each array."""
    arguments: Callable[[Arrays], list[Any]]
    """The positional arguments, with the given arrays in the places of `arrays`."""
    tracked: list[str]
    """The paths of the arrays that have gradients: the drawn ones, and any that requires grad."""


class Source:
    """Makes the inputs of any case. The same case always gets the same values."""

    def __init__(self, specification: Specification, runner: Runner) -> None:
        self._specification, self._runner = specification, runner
        self._streams: dict[tuple[str, DType], tuple[Factory, Array]] = {}
        """Normal values by their use. Cases take the first of them, so few are ever drawn."""
        self.unreturned: list[str] = []
        """As in `Call`. A run of the reference shows them."""

    def inputs(self, case: Case) -> Inputs:
        values = {label: self._value(label, case) for label in self._specification.inputs}
        arrays: Arrays = {}
        labels: dict[str, str] = {}
        tracked = []
        for label, value in values.items():
            for path, leaf in _leaves(value, label).items():
                if (array := self._runner.taken(leaf)) is not None:
                    arrays[path], labels[path] = array, label
                    if path in self._specification.drawn or getattr(leaf, "requires_grad", False):
                        tracked.append(path)
        if case.probe is not None:
            arrays[case.probe.path] = self._probed(arrays[case.probe.path], case.probe, case)

        def arguments(copies: Arrays) -> list[Any]:
            return [_replaced(value, label, copies) for label, value in values.items()]

        return Inputs(arrays, labels, arguments, tracked)

    def upstream(self, shapes: Mapping[str, Shape], dtype: DType, signs: int = 0) -> Arrays:
        """The gradients to feed to outputs. They are random, since ones would hide many faults.

        ``signs``, if not 0, is the seed of other signs for the same values.
        """
        selection, gradients = self._specification.options.selection, {}
        for path, shape in shapes.items():
            name = selection.renamed(path or LONE_OUTPUT)
            if selection.selects(name) or len(shapes) == 1:
                use = f"{UPSTREAM} {name if len(shapes) > 1 else ''}"
                values = self._normal(use, shape, dtype)
                if signs:
                    other = self._normal(f"{use} signs {signs}", shape, dtype, keep=False)
                    values = values * (1 - 2 * (other < 0))
                gradients[path] = self._runner.cast(values, dtype)
        return gradients

    def _weights(self, case: Case, of_kernel: bool) -> dict[str, np.ndarray]:
        """The values that replace constant weights of the kernel or of the reference, by name."""
        weights: dict[str, np.ndarray] = {}
        for each in case.constants:
            values = each.drawn(self.seed("weight", each.theirs), self._specification.grad)
            weights |= dict.fromkeys(each.ours if of_kernel else each.theirs, values)
        return weights

    def call(
        self, case: Case, inputs: Inputs, copies: Arrays, of_kernel: bool, wide: DType | None = None
    ) -> Call:
        """How to call the kernel or the reference on its own ``copies`` of the inputs."""
        specification = self._specification
        return Call(
            arrays=copies,
            arguments=inputs.arguments,
            dtype=case.dtype,
            wide=wide,
            weights=self._weights(case, of_kernel),
            mutable=[p for p, label in inputs.labels.items() if label in specification.mutates],
            mutated=self._mutated,
            differentiated=inputs.tracked if specification.grad else None,
            unreturned=self.unreturned,
            upstream=partial(self.upstream, dtype=case.dtype, signs=case.signs),
        )

    def _mutated(self, arguments: list[Any]) -> dict[str, Any]:
        """The arrays and counters that the inputs in ``mutates`` hold, by path."""
        return {
            path: leaf
            for label, argument in zip(self._specification.inputs, arguments, strict=True)
            if label in self._specification.mutates
            for path, leaf in _leaves(argument, label).items()
            if is_array(leaf) or type(leaf) is int
        }

    def nudged(self, inputs: Inputs, amount: float, draw: int, wide: DType) -> Arrays:
        """The float inputs in ``wide``, each value changed by a share of up to ``amount``.

        Draws 0 and 1 move in opposite directions, as do 2 and 3, and so on.
        """
        generator = np.random.default_rng(self.seed("nudge", draw // 2))
        arrays = dict(inputs.arrays)
        for path, array in arrays.items():
            if is_computable(self._runner.dtype_of(array)):
                shares = _shares(generator, tuple(array.shape)) * (-1) ** draw
                if inputs.labels[path] not in self._specification.drawn:
                    shares += 1  # Away from zero, so that a whole number still truncates to itself.
                factors = np.asarray(1 + amount * shares, wide.to_numpy())
                product = self._runner.cast(array, wide) * self._runner.from_host(factors, array)
                arrays[path] = self._runner.cast(product, wide)
        return arrays

    def favoring(
        self, inputs: Inputs, indices: np.ndarray, amount: float
    ) -> Iterator[list[Arrays]]:
        """Pairs of inputs whose values at ``indices`` are nudged up, and down, the first the most.

        There is one for each axis that the indices could be those of. A tie among hundreds cannot
        be drawn out, but these make a maximum or a sort choose the indices if they are tied.
        """
        runner, wide = self._runner, DTYPES["float64"]
        for path, array in inputs.arrays.items():
            if not is_computable(runner.dtype_of(array)):
                continue
            for shares in _ranks(indices, tuple(array.shape)):
                values = runner.cast(array, wide)
                away = values * (1 + amount)  # From zero, as in `nudged`.
                step = abs(values) * runner.from_host(amount * shares, array)
                yield [inputs.arrays | {path: each} for each in (away + step, away - step)]

    def seed(self, *use: object) -> int:
        """A seed for one use, which depends on nothing else but the user's seed."""
        return zlib.crc32(repr((self._specification.seed, *use)).encode())

    def run_seed(self, case: Case) -> int:
        """The seed of the global generators, while the kernel and the reference run a case."""
        variation = replace(case, constants=()).variation
        return self.seed("run", *case.sizes.values(), case.attempt, variation)

    def _value(self, label: str, case: Case) -> Any:
        described = self._specification.inputs[label]
        if isinstance(described, Drawn):
            return self._drawn(label, described.shape(case.sizes), case)
        if isinstance(described, Built):
            return self._built(label, described, case)
        return described.value

    def _drawn(self, label: str, shape: Shape, case: Case) -> Array:
        use = f"{label} {case.redraw}" if case.redraw else label
        values = self._normal(use, shape, case.dtype, keep=not case.redraw)
        if case.values is not None and case.values.only in (None, label):
            values = values * case.values.scale + case.values.shift
        if case.jitter:
            noise = self._normal(f"jitter {case.jitter} {label}", shape, case.dtype, keep=False)
            values = values * (1 + _JITTER * noise)
        return self._runner.cast(values, case.dtype)

    def _built(self, label: str, built: Built, case: Case) -> Any:
        runner = self._runner
        known = {**case.sizes, "dtype": runner.own_dtype(case.dtype), "device": runner.device}
        try:
            with forked_generators(runner.device, self.seed(label, case.redraw)):
                value = built.build(**{name: known[name] for name in built.names})
        except Exception as error:
            raise Error(
                f"building the input {label!r} failed at {case}: {raised(error)}"
            ) from error
        if "device" in built.names:
            return value
        return _replaced(value, label, self._moved(_leaves(value, label)))

    def _moved(self, leaves: Mapping[str, Any]) -> Arrays:
        """Those leaves that are arrays, on the device of the other inputs."""
        runner = self._runner
        return {path: runner.moved(x) for path, x in leaves.items() if runner.taken(x) is not None}

    def _probed(self, array: Array, probe: Probe, case: Case) -> Array:
        """An input with other values in one slice. One with structure gets its own, from afar."""
        dtype = self._runner.dtype_of(array)
        probed, before = self._runner.cast(array, dtype), (slice(None),) * probe.axis
        if probe.path in self._specification.drawn:
            shape = tuple(n for axis, n in enumerate(array.shape) if axis != probe.axis)
            fresh = self._normal("probe", shape, case.dtype, keep=False) * _PROBE_SCALE
            values = self._runner.cast(fresh, dtype)
        else:
            length = array.shape[probe.axis]
            values = array[(*before, (probe.position + length // 2) % length)]
        probed[(*before, probe.position)] = values
        return probed

    def _normal(self, use: str, shape: Shape, dtype: DType, keep: bool = True) -> Array:
        """The first standard normal values of a stream, in float32 or float64, to read only."""
        count, wide = math.prod(shape), DTYPES["float64" if dtype.bits == 64 else "float32"]
        factory, drawn = self._streams.get((use, wide), (None, None))
        factory = factory or Factory(wide, seed=self.seed(use))
        if drawn is None or len(drawn) < count:
            missing = count if drawn is None else count - len(drawn)
            more = self._runner.from_host(factory.normal(missing).array)
            drawn = more if drawn is None else self._runner.joined(drawn, more)
        if keep:
            self._streams[use, wide] = factory, drawn
        return drawn[:count].reshape(shape)


def raised(error: BaseException) -> str:
    """An exception in one line."""
    lines = str(error).strip().splitlines()
    return ": ".join([type(error).__name__, *lines[:1]])[:300]


def _shares(generator: np.random.Generator, shape: Shape) -> np.ndarray:
    """Random numbers from -1 to 1, half of each shared by the slices that it lies in.

    Independent changes would average out in a long sum, whose rounding does not.
    """
    shares = generator.uniform(-0.5, 0.5, shape)
    for axis, length in enumerate(shape):
        along = generator.uniform(-0.5, 0.5, length) / len(shape)
        shares += along.reshape(-1, *[1] * (len(shape) - axis - 1))
    return shares


def _ranks(indices: np.ndarray, shape: Shape) -> Iterator[np.ndarray]:
    """Numbers that fall from 1 at ``indices`` and are 0 elsewhere, along each axis that fits."""
    for lengths in dict.fromkeys([shape, (math.prod(shape),)]):
        for axis, length in enumerate(lengths):
            if indices.ndim not in (len(lengths), len(lengths) - 1):
                break
            rows = (
                np.moveaxis(indices, axis, -1)
                if indices.ndim == len(lengths)
                else indices[..., None]
            )
            shares = np.zeros((*lengths[:axis], *lengths[axis + 1 :], length))
            if rows.shape[:-1] == shares.shape[:-1] and np.all((rows >= 0) & (rows < length)):
                np.put_along_axis(shares, rows, np.linspace(1, 0, rows.shape[-1], False), -1)
                yield np.moveaxis(shares, -1, axis).reshape(shape)


def _items(value: Any) -> Any:
    """The keys and items of a container that `_replaced` can rebuild."""
    if type(value) in _DICTS:
        return value.items()
    if type(value) is SimpleNamespace or (is_dataclass(value) and not isinstance(value, type)):
        return attributes_of(value).items()
    is_sequence = type(value) in (list, tuple) or _is_named_tuple(value)
    return enumerate(value) if is_sequence else None


def _is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_make")


def _leaves(value: Any, path: str) -> dict[str, Any]:
    if (items := _items(value)) is None:
        return {path: value}
    return {at: x for key, item in items for at, x in _leaves(item, joined(path, key)).items()}


def _replaced(value: Any, path: str, arrays: Arrays) -> Any:
    """``value`` with ``arrays`` at their paths, in new containers."""
    if (items := _items(value)) is None:
        if path not in arrays and type(value) is np.ndarray:  # Another backend's input.
            return value.copy("K")
        return arrays.get(path, value)
    replaced = {key: _replaced(item, joined(path, key), arrays) for key, item in items}
    if type(value) in _DICTS:
        return type(value)(replaced)
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(replaced.values())
    if all(replaced[name] is held for name, held in items):
        return value
    rebuilt = copy.copy(value)
    for name, held in replaced.items():
        object.__setattr__(rebuilt, name, held)
    return rebuilt
