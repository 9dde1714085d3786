"""Collects the intermediate values of a JAX function, by evaluating its jaxpr step by step."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from tensormatch.backends import view_of
from tensormatch.core.imported import is_instance
from tensormatch.kernels.running.jax_widening import called_jaxpr
from tensormatch.models.runtimes.inputs import called
from tensormatch.models.traces.trace import COARSE, Quantized, Trace

_REARRANGING = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "copy"}
"""Primitives whose results the search for a value can make for itself."""
_QUANTIZED = {"int8": 8, "uint8": 8, "int4": 4, "uint4": 4, "float8_e4m3fn": 6, "float8_e5m2": 5}
_LIBRARIES = re.compile(r"[/\\](flax|equinox|haiku|tensormatch[/\\]models)[/\\]")
_FRAMES = 12
"""How far out from an operation the port's own line is sought."""


class _Held(NamedTuple):
    array: Any
    variable: bool
    """Whether it depends on the inputs. Weights, and what is made of them alone, are not kept."""
    sources: frozenset[Any] = frozenset()


def run_if_jax(function: Any, inputs: Any, trace: Trace) -> bool:
    """Only tracing a function tells whether it is written in JAX."""
    given = dict(inputs) if isinstance(inputs, Mapping) else inputs
    leaves, structure = jax.tree.flatten(given)
    places = [place for place, leaf in enumerate(leaves) if _is_array(leaf)]

    def flat(*arrays: Any) -> Any:
        filled = dict(enumerate(leaves)) | dict(zip(places, arrays, strict=True))
        # A model that is a pytree is copied, so that its state stays as it is.
        own = jax.tree.map(lambda leaf: leaf, function)
        return called(own, jax.tree.unflatten(structure, filled.values()))

    try:
        arrays = [_to_jax(leaves[place]) for place in places]
        traced, shapes = jax.make_jaxpr(flat, return_shape=True)(*arrays)
    except jax.errors.ConcretizationTypeError:
        return _run_untraced(flat, arrays, trace)
    except Exception:  # It is another framework's, or else it will raise again when it is called.
        return False
    if not traced.jaxpr.eqns:
        return False
    arguments = [_kept(_Held(array, True), "an input", trace) for array in arrays]
    results, trace.has_flow = _Evaluator(trace).evaluate(traced, arguments), True
    results = [_kept(held, "", trace) for held in results]  # It may only be rearranged.
    trace.finish(jax.tree.unflatten(jax.tree.structure(shapes), [r.array for r in results]))
    trace.unobserved = Trace(trace.store, quantized=trace.quantized)
    trace.unobserved.finish(flat(*arrays))  # XLA compiles it whole, and may fuse wrongly.
    return True


def _run_untraced(flat: Any, arrays: list[Any], trace: Trace) -> bool:
    """Code that branches on values, as a sampling loop does, shows only its result."""
    try:
        result = flat(*arrays)
    except Exception:  # It only looked at an input before it met another framework.
        return False
    trace.finish(result)
    return True


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) or is_instance(leaf, "torch", "Tensor")


def _to_jax(array: Any) -> Any:
    view = None if isinstance(array, jax.Array) else view_of(array)
    return array if view is None else jnp.asarray(view.read().view(view.dtype.to_numpy()))


def _kept(held: _Held, origin: str, trace: Trace) -> _Held:
    if isinstance(getattr(held.array, "dtype", None), np.dtype) and (view := view_of(held.array)):
        return held._replace(sources=trace.add(view, origin).made_from(held.sources))
    return held


def _joined(array: Any, operands: Sequence[_Held]) -> _Held:
    """The result of an operation."""
    types = [getattr(each, "dtype", None) for each in (array, *(held.array for held in operands))]
    is_coarse = any(isinstance(t, np.dtype) and t.itemsize <= 2 and t.kind != "b" for t in types)
    sources = frozenset([COARSE] if is_coarse else []).union(*(held.sources for held in operands))
    return _Held(array, any(held.variable for held in operands), sources)


def _line_of(equation: Any) -> str:
    """The innermost line of the port's own source: one inside a library of layers says little."""
    frames = source_info_util.summarize(equation.source_info, _FRAMES).splitlines()
    own = [frame for frame in frames if not _LIBRARIES.search(frame)]
    return str((own or frames or [equation.primitive.name])[-1])


class _Evaluator:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    def evaluate(self, jaxpr: Any, arguments: Sequence[_Held]) -> list[_Held]:
        constants = []
        if isinstance(jaxpr, core.ClosedJaxpr):
            jaxpr, constants = jaxpr.jaxpr, [_Held(array, False) for array in jaxpr.consts]
        held = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(name: Any) -> _Held:
            return _Held(name.val, False) if isinstance(name, core.Literal) else held[name]

        for equation in jaxpr.eqns:
            results = self._apply(equation, list(map(read, equation.invars)))
            held.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _apply(self, equation: Any, operands: list[_Held]) -> list[_Held]:
        name, parameters = equation.primitive.name, equation.params
        if (jaxpr := called_jaxpr(equation)) is not None:
            return self.evaluate(jaxpr, operands)
        if name == "cond":
            return self.evaluate(parameters["branches"][int(operands[0].array)], operands[1:])
        if name == "while":
            return self._while(parameters, operands)
        if name == "scan" and parameters["length"] and "num_carry" in parameters:
            return self._scan(parameters, operands)
        return self._bind(equation, operands)

    def _bind(self, equation: Any, operands: list[_Held]) -> list[_Held]:
        primitive = equation.primitive
        if primitive.name in ("convert_element_type", "dot_general"):
            self._note_quantization(operands)
        with equation.ctx.manager:
            results = primitive.bind(*(held.array for held in operands), **equation.params)
        results = results if primitive.multiple_results else [results]
        made = [_joined(result, operands) for result in results]
        if primitive.name in _REARRANGING:
            return made
        return [_kept(m, _line_of(equation), self.trace) if m.variable else m for m in made]

    def _note_quantization(self, operands: list[_Held]) -> None:
        for array, variable, _ in operands:
            bits = _QUANTIZED.get(str(getattr(array, "dtype", "")))
            if bits and not variable and array.ndim > 1 and abs(array.astype("float32")).max() > 1:
                self.trace.quantized = Quantized(bits, inputs=len(operands) > 1)

    def _while(self, parameters: Mapping[str, Any], operands: list[_Held]) -> list[_Held]:
        middle = parameters["cond_nconsts"]
        end = middle + parameters["body_nconsts"]
        carried = operands[end:]
        while self.evaluate(parameters["cond_jaxpr"], operands[:middle] + carried)[0].array:
            carried = self.evaluate(parameters["body_jaxpr"], operands[middle:end] + carried)
        return carried

    def _scan(self, parameters: Mapping[str, Any], operands: list[_Held]) -> list[_Held]:
        fixed, count = parameters["num_consts"], parameters["num_carry"]
        carried, steps = operands[fixed : fixed + count], {}
        for step in range(parameters["length"])[:: -1 if parameters["reverse"] else 1]:
            sliced = [held._replace(array=held.array[step]) for held in operands[fixed + count :]]
            results = self.evaluate(parameters["jaxpr"], operands[:fixed] + carried + sliced)
            carried, steps[step] = results[:count], results[count:]
        stacked = []
        for series in zip(*(steps[step] for step in sorted(steps)), strict=True):
            made = _joined(jnp.stack([held.array for held in series]), series)
            stacked.append(
                _kept(made, "the result of a scan", self.trace) if made.variable else made
            )
        return carried + stacked
