"""``diff`` and ``show``. The library loads inside them, so that help and typos answer at once."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from tensormatch import __version__
from tensormatch.cli import flags, terminal
from tensormatch.cli.terminal import MATCH, TROUBLE
from tensormatch.core.errors import Error

app = typer.Typer(
    add_completion=False,
    rich_markup_mode="rich",
    context_settings={"help_option_names": ["-h", "--help"]},
)


def run(arguments: Sequence[str]) -> int:
    command = typer.main.get_command(app)
    try:
        code = command.main(list(arguments or ["--help"]), "tensormatch", standalone_mode=False)
    except Exception as error:
        # The base class of usage errors is Click's or Typer's own, depending on Typer's version.
        if hasattr(error, "format_message"):
            raise Error(f"{error.format_message()} (see --help)") from error
        raise
    return code if arguments else TROUBLE


def _print_version(wanted: bool) -> None:
    if wanted:
        terminal.write(f"tensormatch {__version__}")
        raise typer.Exit(MATCH)


_VERSION = typer.Option(
    "--version", metavar=" ", callback=_print_version, help="Print the version."
)


@app.callback()
def tensormatch(version: Annotated[bool, _VERSION] = False) -> None:
    """Do these tensors match, and if not, where and why?

    Reads safetensors, npy, npz, PyTorch, GGUF, ONNX, HDF5, raw dumps, and folders of them.
    """


@app.command(epilog="Example: tensormatch diff port.safetensors original/ --ignore-dtype")
def diff(
    actual: flags.Actual,
    expected: flags.Expected,
    rtol: flags.Rtol = None,
    atol: flags.Atol = None,
    exact: flags.Exact = False,
    bitwise: flags.Bitwise = False,
    max_ulp: flags.MaxUlp = None,
    max_rel_l2: flags.MaxRelL2 = None,
    baseline: flags.Baseline = None,
    outliers: flags.Outliers = None,
    outlier_atol: flags.OutlierAtol = None,
    no_equal_nan: flags.NoEqualNan = False,
    mask: flags.Mask = None,
    override: flags.Override = None,
    ignore_dtype: flags.IgnoreDtype = False,
    flatten: flags.Flatten = False,
    names: flags.Names = None,
    align: flags.Align = False,
    check_stride: flags.CheckStride = False,
    check_layout: flags.CheckLayout = False,
    include: flags.Include = None,
    exclude: flags.Exclude = None,
    rename_keys: flags.RenameKeys = None,
    ignore_missing: flags.IgnoreMissing = False,
    ignore_unexpected: flags.IgnoreUnexpected = False,
    dtype: flags.Dtype = None,
    shape: flags.Shape = None,
    layout: flags.Layout = None,
    actual_dtype: flags.ActualDtype = None,
    actual_shape: flags.ActualShape = None,
    actual_layout: flags.ActualLayout = None,
    expected_dtype: flags.ExpectedDtype = None,
    expected_shape: flags.ExpectedShape = None,
    expected_layout: flags.ExpectedLayout = None,
    first_divergence: flags.FirstDivergence = False,
    scheduler: flags.Scheduler = None,
    everything: flags.Everything = False,
    json: flags.Json = False,
    html: flags.Html = None,
) -> int:
    """Compare every value in two files or folders.

    A value matches when |actual - expected| <= atol + rtol * |expected|.
    The default tolerances follow each tensor's dtype.
    A raw dump takes any dtype or shape that is not given from the other side.

    Exits 0 if all match, 1 if any differ, and 2 if they could not be compared.
    """
    from tensormatch.cli.diffing import Request

    options = _given(
        rtol=rtol,
        atol=atol,
        bitwise=bitwise,
        max_ulp=max_ulp,
        max_rel_l2=max_rel_l2,
        baseline=baseline,
        outliers=outliers,
        outlier_atol=outlier_atol,
        mask=mask,
        overrides=flags.overrides(override),
        flatten=flatten,
        names=names and names.replace(",", " "),
        align=align,
        check_stride=check_stride,
        check_layout=check_layout,
        include=include or None,
        exclude=exclude or None,
        rename_keys=flags.renames(rename_keys),
        ignore_missing=ignore_missing,
        ignore_unexpected=ignore_unexpected,
    )
    options |= {"equal_nan": False} if no_equal_nan else {}
    options |= {"check_dtype": False} if ignore_dtype else {}
    if exact:
        for name in ("rtol", "atol", "max_ulp", "max_rel_l2", "baseline", "outliers"):
            if name in options:
                raise Error(f"--exact allows no error, so it takes no --{name.replace('_', '-')}")
        options |= {"rtol": 0, "atol": 0}
    request = Request(
        paths=(actual, expected),
        options=options,
        dump_hints=_given(dtype=dtype, shape=shape, layout=layout),
        side_hints=(
            _given(dtype=actual_dtype, shape=actual_shape, layout=actual_layout),
            _given(dtype=expected_dtype, shape=expected_shape, layout=expected_layout),
        ),
        first_divergence=first_divergence,
        scheduler=scheduler,
    )
    return request.answer(everything=everything, as_json=json, html=html)


@app.command(epilog="Example: tensormatch show model.safetensors --stats --include 'h.0.*'")
def show(
    file: flags.File,
    stats: flags.Stats = False,
    json: flags.Json = False,
    include: flags.Include = None,
    exclude: flags.Exclude = None,
    dtype: flags.Dtype = None,
    shape: flags.Shape = None,
    layout: flags.Layout = None,
) -> int:
    """List the tensors in a file or folder: keys, dtypes and shapes."""
    from tensormatch.check.options import parse
    from tensormatch.cli.listing import print_listing
    from tensormatch.formats import load

    selects = parse({"include": include or None, "exclude": exclude or None}).selection.selects
    print_listing(load(file, dtype, shape, layout), selects, stats=stats, as_json=json)
    return MATCH


def _given(**values: Any) -> dict[str, Any]:
    """Only what was on the command line, so that the defaults stay the library's."""
    return {name: v for name, v in values.items() if v is not None and v is not False}
