"""The functions that users call. `docs/models.md` describes them."""

from collections.abc import Mapping
from typing import Any, Literal, Unpack

from tensormatch.check.options import Keywords, Options, parse
from tensormatch.core.errors import Error
from tensormatch.models.divergence import report_on
from tensormatch.models.recording import record
from tensormatch.models.runtimes import is_module
from tensormatch.report.layers import ModelReport
from tensormatch.report.words import number
from tensormatch.tensor.tensor_map import TensorMap

_DEFAULTS = {"check_dtype": False, "equal_nan": False}
"""A port often has another type, but NaN is a fault even where the reference has it too."""
_NO_MODULES = "that takes two PyTorch modules"


def compare_models(
    actual: Any,
    expected: Any,
    inputs: Any,
    *,
    recheck: Literal["auto", "float32"] | None = "auto",
    **options: Unpack[Keywords],
) -> ModelReport:
    """Run two models on ``inputs``, and find the first layer that differs by more than noise.

    Args:
        actual: The port: a PyTorch module, the path of an ONNX file, or a result of `record`.
        expected: The reference, in any of those forms.
        inputs: One argument, a tuple of arguments, or a mapping of keyword arguments.
        recheck: Two modules that agree only within the noise of half precision run again in
            float32, which shows the faults beneath it. ``None`` turns that off, and
            ``"float32"`` forces it.
        **options: Those of `compare`. ``mask`` applies to every output that starts with its axes.

    Example:
        >>> import copy, torch
        >>> import tensormatch as tm
        >>> reference = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.GELU())
        >>> port = copy.deepcopy(reference)
        >>> port[1] = torch.nn.GELU(approximate="tanh")
        >>> tm.compare_models(port, reference, torch.randn(16, 8)).first_divergence
        '1'
    """
    parsed = _parse(options)
    if recheck not in (None, "auto", "float32"):
        raise Error(f"recheck must be 'auto', 'float32' or None, not {recheck!r}")
    modules = is_module(actual) and is_module(expected)
    if recheck == "float32" and not modules:
        raise Error("recheck needs two PyTorch modules, to run in float32")
    report = report_on(
        _recorded(actual, expected, inputs), _recorded(expected, actual, inputs), parsed
    )
    if recheck != "float32":
        if not _is_noisy(report) or parsed.has_criterion or parsed.outliers is not None:
            return report
        if not (recheck and modules):
            return _unchecked(report, "recheck=None" if modules else _NO_MODULES)

    from tensormatch.models import rechecking

    if recheck == "float32":
        return rechecking.force_recheck(report, actual, expected, inputs, parsed)
    if not report.ok:
        return rechecking.find_earlier_fault(report, actual, expected, inputs, parsed)
    outcome = rechecking.try_recheck(report, actual, expected, inputs, parsed)
    return _unchecked(report, outcome) if isinstance(outcome, str) else outcome


def compare_recordings(
    actual: TensorMap, expected: TensorMap, **options: Unpack[Keywords]
) -> ModelReport:
    """`compare_models`, for two results of `record`."""
    return _unchecked(report_on(actual, expected, _parse(options)), _NO_MODULES)


def _parse(options: Mapping[str, Any]) -> Options:
    return parse({**_DEFAULTS, **options})


def _recorded(model: Any, other: Any, inputs: Any) -> TensorMap:
    """If the two models have different float types, each gets float inputs in its own."""
    if isinstance(model, TensorMap):
        return model
    if (dtype := _float_type(model)) not in (None, _float_type(other)):
        from tensormatch.models.runtimes.torch_models import cast

        inputs = cast(inputs, dtype)
    return record(model, inputs, layer_inputs=True)


def _float_type(model: Any) -> Any:
    if not is_module(model):
        return None
    from tensormatch.models.runtimes.torch_models import float_type

    return float_type(model)


def _is_noisy(report: ModelReport) -> bool:
    """Whether any layer passed only within a noise that is large enough to hide a fault."""
    return report.precision.endswith("16") and report.noise > 0


def _unchecked(report: ModelReport, why: str) -> ModelReport:
    if report.ok and _is_noisy(report):
        noise = f"{report.precision} noise of {number(report.noise)}"
        report.notes.append(f"{noise} can hide a fault, and was not rechecked in float32: {why}")
    return report
