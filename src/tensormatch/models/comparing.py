"""The functions that users call. `docs/models.md` describes them."""

import os
from collections.abc import Mapping
from typing import Any, Unpack

from tensormatch.check.options import Keywords, parse
from tensormatch.core.errors import Error
from tensormatch.models.matching import recorded
from tensormatch.models.matching.findings import Findings
from tensormatch.models.matching.judging import Judge, are_identical
from tensormatch.models.reporting import report_on
from tensormatch.models.request import NO_MODULES, Recheck, Request, Side
from tensormatch.models.runtimes import trace_of
from tensormatch.models.traces.recordings import is_recording
from tensormatch.models.traces.store import store_in
from tensormatch.models.traces.trace import Slot, Trace
from tensormatch.report.layers import ModelReport
from tensormatch.tensor.tensor_map import TensorMap

_DEFAULTS = {"check_dtype": False, "equal_nan": False}
"""A port often has another type, but NaN is a fault even where the reference has it too."""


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
    port = Side(actual, inputs if actual_inputs is None else actual_inputs)
    reference = Side(expected, inputs)
    if port.root is None or reference.root is None:
        if recheck == "float32":
            raise Error("recheck needs two PyTorch modules, to run in float32")
        if grad:
            raise Error("grad=True needs two PyTorch modules, which may be compiled")
    with store_in(spill) as store:
        request = Request(port, reference, judge, store, actual_inputs is not None, grad, recheck)
        if reference.root is None:
            findings = _against_a_record(request)
            findings.unchecked = NO_MODULES
            return report_on(findings, judge)
        return report_on(_replayed(request, request.run_port()), judge)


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


def _replayed(request: Request, port: Trace) -> Findings:
    from tensormatch.models.replay import checks  # It imports PyTorch.

    return checks.compare(request, port)


def _against_a_record(request: Request) -> Findings:
    port, reference = request.run_port(), trace_of(*request.reference, request.store, "expected")
    watched = port.outputs
    if port.unobserved is not None:
        port.outputs = port.unobserved.outputs
    findings = recorded.compare(port, reference, request.judge, request.any_order)
    guided = _guided(request, reference, findings)
    if guided and (guided.faults or not _hooks_matter(watched or {}, port.outputs or {})):
        return guided
    may_flip = port.choices and port.has_modules and not request.judge.options.has_criterion
    if findings.faults and may_flip and reference.has_modules:
        return _excusing_flips(request, reference, findings)
    if findings.tie and request.port.root is None:
        raise Error(
            f"actual cannot be compared past {findings.tie.place}: it first differs in tokens "
            "whose scores nearly tie there, so rounding may have flipped a choice of expert; give "
            "expected as a PyTorch module, which follows such choices, or run both in float32"
        )
    return findings


def _guided(request: Request, reference: Trace, first: Findings) -> Findings | None:
    """A second run of a coarse port, in which its layers inherit no noise."""
    if request.port.root is None or reference.quantized or not request.judge.is_automatic:
        return None
    from tensormatch.models.replay import guiding  # It imports PyTorch.

    return guiding.compare(request, reference, first)


def _hooks_matter(watched: Mapping[str, Slot], bare: Mapping[str, Slot]) -> bool:
    """Whether a port's run without hooks gave other outputs."""
    pairs = ((slot.value.view, bare[part].value.view) for part, slot in watched.items())
    return watched.keys() != bare.keys() or not all(are_identical(*pair) for pair in pairs)


def _excusing_flips(request: Request, reference: Trace, findings: Findings) -> Findings:
    """After one flipped expert, no later value can be compared. But the port can be replayed."""
    swapped = request._replace(port=request.reference, reference=request.port)
    try:
        replayed = _replayed(swapped, reference)
    except Error:  # The user's patterns are written for the paths of the reference.
        return findings
    is_whole = all(site.match for site in replayed.sites if site.place.kind == "result")
    if is_whole and not replayed.faults:
        replayed.notes.append("the port was replayed on the recording's values, to follow it")
        return replayed
    return findings
