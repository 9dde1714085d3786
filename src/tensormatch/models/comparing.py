"""The functions that users call. `docs/models.md` describes them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, Literal, NamedTuple, Unpack

from tensormatch.check.options import Keywords, parse
from tensormatch.core.errors import Error
from tensormatch.core.progress import progress_bar
from tensormatch.models.matching import recorded
from tensormatch.models.matching.findings import Findings
from tensormatch.models.matching.judging import Judge, is_explicit
from tensormatch.models.reporting import report_on
from tensormatch.models.runtimes import owner_of, trace_of
from tensormatch.models.traces.recordings import is_recording
from tensormatch.models.traces.store import Store, store_in
from tensormatch.report.layers import ModelReport
from tensormatch.tensor.tensor_map import TensorMap

_DEFAULTS = {"check_dtype": False, "equal_nan": False}
"""A port often has another type, but NaN is a fault even where the reference has it too."""
_NO_MODULES = "that takes two PyTorch modules"

Recheck = Literal["auto", "float32"] | None


class _Side(NamedTuple):
    model: Any
    inputs: Any


def compare_models(
    actual: Any,
    expected: Any,
    inputs: Any,
    *,
    actual_inputs: Any = None,
    grad: bool = False,
    recheck: Recheck = "auto",
    spill: str | os.PathLike[str] | None = None,
    **options: Unpack[Keywords],
) -> ModelReport:
    """Run two models on ``inputs``, and name the modules of the port that are wrong by themselves.

    The port needs no names in common with the reference. Both models, and the random generators,
    are left as they were.

    Args:
        actual: The port: a PyTorch module (compiled or exported too) or a method of one, any other
            callable such as a JAX function or a Flax model, an ONNX file or session, a result of
            `record`, or any mapping of names to the tensors that it computed.
        expected: The reference. With a PyTorch module or a method of one, every faulty module is
            named. With a recording, an ONNX file or a mapping in running order, the first is.
        inputs: One argument, a tuple of arguments, or a mapping of keyword arguments.
        actual_inputs: The port's inputs, if it takes them in another form.
        grad: Also compare the backward pass and the parameters' gradients, of two PyTorch modules.
        recheck: Two modules that agree only within the noise of half precision run again in
            float32, which shows the faults beneath it. ``None`` turns that off, and
            ``"float32"`` forces it.
        spill: A folder in which to keep the port's values, so that they do not fill memory.
        **options: Those of `compare`. ``mask`` applies to every output that starts with its axes.

    Example:
        >>> import copy, torch
        >>> import tensormatch as tm
        >>> reference = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.GELU())
        >>> port = copy.deepcopy(reference)
        >>> port[1] = torch.nn.GELU(approximate="tanh")
        >>> tm.compare_models(port, reference, torch.randn(16, 8)).faulty
        ['1']
    """
    judge = Judge(parse({**_DEFAULTS, **options}))
    if recheck not in (None, "auto", "float32"):
        raise Error(f"recheck must be 'auto', 'float32' or None, not {recheck!r}")
    if owner_of(actual) is None or owner_of(expected) is None:
        if recheck == "float32":
            raise Error("recheck needs two PyTorch modules, to run in float32")
        if grad:
            raise Error("grad=True needs two PyTorch modules, which may be compiled")
    port = _Side(actual, inputs if actual_inputs is None else actual_inputs)
    any_order = actual_inputs is not None
    with store_in(spill) as store:
        if owner_of(expected) is None:
            findings = _against_a_record(port, _Side(expected, inputs), judge, store, any_order)
        else:
            with _progress(owner_of(expected)) as progress:
                checks = _checks(port, _Side(expected, inputs), judge, store, any_order, progress)
                findings = _replayed(checks, grad, recheck)
        return report_on(findings, judge)


def compare_recordings(
    actual: TensorMap, expected: TensorMap, **options: Unpack[Keywords]
) -> ModelReport:
    """`compare_models`, for two results of `record`."""
    for role, tensors in ("actual", actual), ("expected", expected):
        if not is_recording(tensors, role):
            name = tensors.metadata.get("path", role)
            raise Error(
                f"{name} is not a recording, so its order means nothing; see tensormatch.record"
            )
    return compare_models(actual, expected, None, **options)


def _against_a_record(
    port: _Side, reference: _Side, judge: Judge, store: Store, any_order: bool
) -> Findings:
    actual = trace_of(port.model, _in_own_type(port, reference.model), store, "actual")
    expected = trace_of(*reference, store, "expected")
    if actual.unobserved is not None:
        actual.outputs = actual.unobserved.outputs
    findings = recorded.compare(actual, expected, judge, any_order)
    findings.unchecked = _NO_MODULES
    return findings


def _checks(
    port: _Side,
    reference: _Side,
    judge: Judge,
    store: Store,
    any_order: bool,
    progress: Callable[[], None],
) -> Any:
    from tensormatch.models.replay.checks import Checks  # It imports PyTorch.
    from tensormatch.models.replay.running import Reference

    inputs = _in_own_type(port, reference.model)
    trace = trace_of(port.model, inputs, store, "actual")
    input_type = _input_type(reference.model, port.model)
    return Checks(
        port.model, inputs, trace, Reference(*reference), input_type, judge, any_order, progress
    )


def _replayed(checks: Any, grad: bool, recheck: Recheck) -> Findings:
    findings: Findings = checks.layers()
    checks.end_to_end(findings)
    if grad:
        checks.gradients(findings)
    errors = (site.verdict.entry.max_abs for site in findings.sites if site.verdict)
    is_noisy = findings.precision.is_half and any(errors)
    if recheck == "float32":
        checks.in_float32(findings, forced=True)
    elif checks.port_root is None:
        findings.unchecked = _NO_MODULES
    elif recheck is None:
        findings.unchecked = "recheck=None"
    elif findings.precision.quantized:
        findings.unchecked = "the port is quantized"
    elif is_noisy and not is_explicit(checks.judge.options):
        checks.in_float32(findings, forced=False)
    return findings


def _input_type(model: Any, other: Any) -> Any:
    """If the two models have different float types, each gets float inputs in its own."""
    from tensormatch.models.runtimes.torch_calls import float_type

    own, others = (
        float_type(root) if root is not None else None for root in map(owner_of, (model, other))
    )
    return None if own == others else own


def _in_own_type(side: _Side, other: Any) -> Any:
    if (root := owner_of(side.model)) is None:
        return side.inputs
    from tensormatch.models.runtimes.torch_calls import own_inputs

    return own_inputs(side.inputs, root, _input_type(side.model, other))


@contextmanager
def _progress(root: Any) -> Iterator[Callable[[], None]]:
    """A function to call after each module. The number of runs is not known, so each has a bar."""
    total, done = sum(1 for _ in root.modules()), count(1)
    with progress_bar("replaying") as advance:
        yield (lambda: advance(next(done) % total, total)) if advance else (lambda: None)
