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


def compare_models(
    actual: Any,
    expected: Any,
    inputs: Any,
    *,
    recheck: Literal["float32"] | None = None,
    **options: Unpack[Keywords],
) -> ModelReport:
    """Run two models on ``inputs``, and find the first layer that differs by more than noise.

    Each is a PyTorch module, an ONNX file or a recording. ``mask`` applies to every output that
    starts with its axes. ``recheck="float32"`` also runs float32 copies with equally rounded
    weights, which shows faults that a narrow type's noise hides.
    """
    parsed = _parse(options)
    if recheck not in (None, "float32"):
        raise Error(f"recheck must be 'float32' or None, not {recheck!r}")
    if recheck and not (is_module(actual) and is_module(expected)):
        raise Error("recheck needs two PyTorch modules, to make float32 copies of")
    mine, theirs = _recordings((actual, expected), inputs)
    report = report_on(mine, theirs, parsed)
    del mine, theirs
    return _rechecked(report, actual, expected, inputs, parsed) if recheck else report


def compare_recordings(
    actual: TensorMap, expected: TensorMap, **options: Unpack[Keywords]
) -> ModelReport:
    """`compare_models`, for two results of `record`."""
    return report_on(actual, expected, _parse(options))


def _parse(options: Mapping[str, Any]) -> Options:
    return parse({**_DEFAULTS, **options})


def _recordings(models: tuple[Any, Any], inputs: Any) -> Iterator[TensorMap]:
    """One set of inputs serves both. Modules of one type take them as they are, mixed or not."""
    types = [_float_type(model) for model in models]
    for model, dtype in zip(models, types, strict=True):
        own = inputs
        if dtype is not None and types[0] != types[1]:
            from tensormatch.models.torch_models import cast

            own = cast(inputs, dtype)
        yield model if isinstance(model, TensorMap) else record(model, own, layer_inputs=True)


def _float_type(model: Any) -> Any:
    if not is_module(model):
        return None
    from tensormatch.models.torch_models import float_type

    return float_type(model)


def _rechecked(
    first: ModelReport, actual: Any, expected: Any, inputs: Any, options: Options
) -> ModelReport:
    """Both runs have to agree: an overflow, for one, shows only in the narrow type."""
    import torch

    from tensormatch.models.torch_models import cast, float_type, types_of, widened

    def recording(model: Any, other: Any) -> TensorMap:
        types = {options.renamed(name): dtype for name, dtype in types_of(other).items()}
        usual = float_type(other)
        copy = widened(model, lambda name: types.get(options.renamed(name), usual))
        return record(copy, cast(inputs, torch.float32), layer_inputs=True)

    recordings = recording(actual, expected), recording(expected, actual)
    second = report_on(*recordings, options)
    if second.ok and not first.ok:
        first.notes.append("float32 copies agree, so this comes from the models' own types")
        return first
    outcome = f"are within a noise of {number(first.noise)}" if first.ok else "differ too"
    second.notes.append(
        f"these are float32 copies with equally rounded weights; the models themselves {outcome}"
    )
    return second
