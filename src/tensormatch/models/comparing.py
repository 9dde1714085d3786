"""The functions that users call. `docs/models.md` describes them."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, Unpack

from tensormatch.check.options import Keywords, Options, parse
from tensormatch.core.errors import Error
from tensormatch.models.divergence import report_on
from tensormatch.models.recording import is_module, record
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

    Each is a PyTorch module, an ONNX file or a recording. ``mask`` applies to every output that
    starts with its axes. Two modules that agree only within the noise of half precision are run
    again in float32, which shows the faults beneath it. ``recheck=None`` turns that off, and
    ``recheck="float32"`` insists on it.
    """
    parsed = _parse(options)
    if recheck not in (None, "auto", "float32"):
        raise Error(f"recheck must be 'auto', 'float32' or None, not {recheck!r}")
    modules = is_module(actual) and is_module(expected)
    if recheck == "float32" and not modules:
        raise Error("recheck needs two PyTorch modules, to run in float32")
    mine, theirs = _recordings((actual, expected), inputs)
    report = report_on(mine, theirs, parsed)
    del mine, theirs
    if recheck != "float32":
        if not _is_noisy(report) or parsed.has_criterion or parsed.outliers is not None:
            return report
        if not (recheck and modules):
            return _unchecked(report, "recheck=None" if modules else _NO_MODULES)

    from tensormatch.models import rechecking

    if recheck == "float32":
        return rechecking.insisted(report, actual, expected, inputs, parsed)
    if not report.ok:
        return rechecking.traced_back(report, actual, expected, inputs, parsed)
    outcome = rechecking.attempted(report, actual, expected, inputs, parsed)
    return _unchecked(report, outcome) if isinstance(outcome, str) else outcome


def compare_recordings(
    actual: TensorMap, expected: TensorMap, **options: Unpack[Keywords]
) -> ModelReport:
    """`compare_models`, for two results of `record`."""
    return _unchecked(report_on(actual, expected, _parse(options)), _NO_MODULES)


def _parse(options: Mapping[str, Any]) -> Options:
    return parse({**_DEFAULTS, **options})


def _recordings(models: tuple[Any, Any], inputs: Any) -> Iterator[TensorMap]:
    """One set of inputs serves both. Modules of one type take them as they are, mixed or not."""
    types = [_float_type(model) for model in models]
    for model, dtype in zip(models, types, strict=True):
        own = inputs
        if dtype is not None and types[0] != types[1]:
            from tensormatch.models.runtimes.torch_models import cast

            own = cast(inputs, dtype)
        yield model if isinstance(model, TensorMap) else record(model, own, layer_inputs=True)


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
