"""The commands. The library loads inside them, so that help and typos answer at once."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from tensormatch import __version__
from tensormatch.check.options import parse
from tensormatch.cli import flags, terminal
from tensormatch.core.errors import Error


class _Command(TyperCommand):
    def get_help_option(self, ctx: Any) -> Any:
        return _as_switch(super().get_help_option(ctx))


class _Group(TyperGroup):
    def get_help_option(self, ctx: Any) -> Any:
        return _as_switch(super().get_help_option(ctx))


def _as_switch(option: Any) -> Any:
    """Typer would list its own ``--help`` as taking a ``<bool>``."""
    option.metavar = " "
    return option


app = typer.Typer(
    cls=_Group,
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
    return code if arguments else terminal.TROUBLE


def _print_version(wanted: bool) -> None:
    if wanted:
        terminal.write(f"tensormatch {__version__}")
        raise typer.Exit(terminal.MATCH)


_VERSION = typer.Option(
    "--version", metavar=" ", callback=_print_version, help="Print the version."
)


@app.callback()
def tensormatch(version: Annotated[bool, _VERSION] = False) -> None:
    """Do these tensors match, and if not, where and why?

    Reads safetensors, PyTorch, GGUF, ONNX, HDF5, NumPy, Orbax, Zarr, Flax and
    text files, raw dumps, model folders (quantized too), and hf://owner/model.
    """


@app.command(
    cls=_Command, epilog="Example: tensormatch diff port.safetensors original/ --ignore-dtype"
)
@flags.with_options()
def diff(
    actual: flags.Actual,
    expected: flags.Expected,
    *,
    close: flags.Close = False,
    exact: flags.Exact = False,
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
    **given: Any,
) -> int:
    """Compare every value in two files or folders.

    By default the values must be equal, as copied weights are. Add
    --ignore-dtype after a cast or a quantization, and --close for computed
    values. If tensors were renamed, fused or sharded, run tensormatch map.

    Two models' settings, such as those in config.json, are compared too.
    A raw dump takes any dtype or shape that is not given from the other side.

    Exits 0 if all match, 1 if any differ, and 2 if they could not be compared.
    """
    from tensormatch.cli.diffing import Request

    options = flags.to_options(given)
    computed = close or (first_divergence and not exact)  # Layers' outputs are never copies.
    request = Request(
        paths=(actual, expected),
        options=options | flags.strictness(options, close=computed, exact=exact),
        dump_hints=_given(dtype=dtype, shape=shape, layout=layout),
        side_hints=(
            _given(dtype=actual_dtype, shape=actual_shape, layout=actual_layout),
            _given(dtype=expected_dtype, shape=expected_shape, layout=expected_layout),
        ),
        first_divergence=first_divergence,
        scheduler=scheduler,
    )
    return request.answer(everything=everything, as_json=json, html=html)


@app.command("map", cls=_Command, epilog="Example: tensormatch map ranks/ original/ > map.toml")
@flags.with_options("check_dtype", "include", "exclude")
def map_(actual: flags.Actual, expected: flags.Expected, **given: Any) -> int:
    """Infer how EXPECTED was renamed, fused or sharded to make ACTUAL.

    Prints a map in TOML, inferred from the values. It says what the converter
    did, not what it should have done, so review it. Then give it to diff --map.

    Exits 0 if the map accounts for every value and nothing is suspect, 1 if not
    (with the reasons on standard error), and 2 if a file could not be read.
    """
    from tensormatch.cli.mapping import print_map

    return print_map(actual, expected, parse(flags.to_options(given)))


@app.command(
    cls=_Command, epilog="Example: tensormatch show model.safetensors --stats --include 'h.0.*'"
)
@flags.with_options("include", "exclude")
def show(
    file: flags.File,
    *,
    stats: flags.Stats = False,
    json: flags.Json = False,
    dtype: flags.Dtype = None,
    shape: flags.Shape = None,
    layout: flags.Layout = None,
    **given: Any,
) -> int:
    """List the tensors in a file or folder: keys, dtypes and shapes."""
    from tensormatch.cli.listing import print_listing
    from tensormatch.formats import load

    selects = parse(flags.to_options(given)).selection.selects
    print_listing(load(file, dtype, shape, layout), selects, stats=stats, as_json=json)
    return terminal.MATCH


def _given(**values: Any) -> dict[str, Any]:
    """Only the values that were on the command line."""
    return {name: v for name, v in values.items() if v is not None}
