"""The flags: their spellings and help, and the library's options that they stand for."""

from typing import Annotated, Any

import typer

from tensormatch.core.errors import Error

_TOLERANCE, _ATTRIBUTES, _PAIRING = "What counts as a match", "Types, shapes and axes", "Paths"
_DUMPS, _OUTPUT = "Raw dumps", "Output"


def _flag(panel: str | None, spelling: str, help: str) -> Any:
    name, _, metavar = spelling.partition(" ")
    return typer.Option(  # Typer would show a switch's type, as if it took a value.
        name, metavar=metavar or " ", help=help, show_default=False, rich_help_panel=panel
    )


def _file(name: str, help: str) -> Any:
    return typer.Argument(metavar=name, help=help, show_default=False)


Number = float | None
Text = str | None
Texts = list[str] | None

Actual = Annotated[str, _file("ACTUAL", "The file or folder under test.")]
Expected = Annotated[str, _file("EXPECTED", "The reference. Relative errors are relative to it.")]
File = Annotated[str, _file("FILE", "A file or folder of tensors.")]

Rtol = Annotated[Number, _flag(_TOLERANCE, "--rtol X", "Relative tolerance. Alone, atol is 0.")]
Atol = Annotated[Number, _flag(_TOLERANCE, "--atol X", "Absolute tolerance. Alone, rtol is 0.")]
Exact = Annotated[bool, _flag(_TOLERANCE, "--exact", "No tolerance: equal by value.")]
Bitwise = Annotated[bool, _flag(_TOLERANCE, "--bitwise", "Equal bits: -0 differs from +0.")]
MaxUlp = Annotated[int | None, _flag(_TOLERANCE, "--max-ulp N", "Allow N units in the last place.")]
MaxRelL2 = Annotated[
    Number, _flag(_TOLERANCE, "--max-rel-l2 X", "Allow each tensor this relative L2 error.")
]
Baseline = Annotated[
    Text, _flag(_TOLERANCE, "--baseline FILE", "Allow a few times this trusted result's error.")
]
Outliers = Annotated[
    Number, _flag(_TOLERANCE, "--outliers SHARE", "Let this share (0 to 1) of the values miss.")
]
OutlierAtol = Annotated[
    Number, _flag(_TOLERANCE, "--outlier-atol X", "By how much. Needed with --outliers.")
]
NoEqualNan = Annotated[bool, _flag(_TOLERANCE, "--no-equal-nan", "NaN matches nothing.")]
Mask = Annotated[Text, _flag(_TOLERANCE, "--mask FILE", "Compare only where this is true.")]
Override = Annotated[
    Texts,
    _flag(_TOLERANCE, "--override GLOB:OPTIONS", "Options by path: '*.bias:rtol=0,atol=1e-3'."),
]

IgnoreDtype = Annotated[
    bool, _flag(_ATTRIBUTES, "--ignore-dtype", "Accept a cast or a quantization.")
]
Flatten = Annotated[bool, _flag(_ATTRIBUTES, "--flatten", "Ignore shapes: row-major order.")]
Names = Annotated[Text, _flag(_ATTRIBUTES, "--names NAMES", "Label the axes: 'N C H W'.")]
Align = Annotated[bool, _flag(_ATTRIBUTES, "--align", "Pair axes by name, in any order.")]
CheckStride = Annotated[bool, _flag(_ATTRIBUTES, "--check-stride", "Require equal strides.")]
CheckLayout = Annotated[
    bool, _flag(_ATTRIBUTES, "--check-layout", "Require one storage format and shape.")
]

Include = Annotated[Texts, _flag(_PAIRING, "--include GLOB", "Only these paths. Repeatable.")]
Exclude = Annotated[Texts, _flag(_PAIRING, "--exclude GLOB", "Not these paths. Repeatable.")]
RenameKeys = Annotated[
    Texts, _flag(_PAIRING, "--rename-keys REGEX=NEW", r"Rename first: '^module\.='. Repeatable.")
]
IgnoreMissing = Annotated[
    bool, _flag(_PAIRING, "--ignore-missing", "Accept tensors that only EXPECTED has.")
]
IgnoreUnexpected = Annotated[
    bool, _flag(_PAIRING, "--ignore-unexpected", "Accept tensors that only ACTUAL has.")
]

Dtype = Annotated[Text, _flag(_DUMPS, "--dtype TYPE", "A dump's type: float16, bf16...")]
Shape = Annotated[Text, _flag(_DUMPS, "--shape SIZES", "A dump's logical shape: 1,3,224,224.")]
Layout = Annotated[Text, _flag(_DUMPS, "--layout NAME", "A dump's layout: NC1HWC0, NCHW16c...")]
ActualDtype = Annotated[Text, _flag(_DUMPS, "--actual-dtype TYPE", "For ACTUAL alone.")]
ActualShape = Annotated[Text, _flag(_DUMPS, "--actual-shape SIZES", "For ACTUAL alone.")]
ActualLayout = Annotated[Text, _flag(_DUMPS, "--actual-layout NAME", "For ACTUAL alone.")]
ExpectedDtype = Annotated[Text, _flag(_DUMPS, "--expected-dtype TYPE", "For EXPECTED alone.")]
ExpectedShape = Annotated[Text, _flag(_DUMPS, "--expected-shape SIZES", "For EXPECTED alone.")]
ExpectedLayout = Annotated[Text, _flag(_DUMPS, "--expected-layout NAME", "For EXPECTED alone.")]

FirstDivergence = Annotated[
    bool, _flag(None, "--first-divergence", "Name the layer where two recordings part.")
]
Scheduler = Annotated[Text, _flag(None, "--scheduler ADDRESS", "Scan on this Dask cluster.")]
Everything = Annotated[bool, _flag(_OUTPUT, "--all", "Give every failure in full.")]
Json = Annotated[bool, _flag(_OUTPUT, "--json", "Print JSON instead of text.")]
Html = Annotated[Text, _flag(_OUTPUT, "--html FILE", "Also write a self-contained page.")]
Stats = Annotated[bool, _flag(_OUTPUT, "--stats", "Read the values: range, NaN and infinities.")]

FILES = ("mask", "baseline")
"""The options whose values are tensors, and so come from files."""
_TRUTHS = {"true": True, "false": False}


def renames(given: Texts) -> list[tuple[str, str]] | None:
    pairs = []
    for text in given or ():
        pattern, equals, replacement = text.rpartition("=")
        if not equals:
            raise Error(f"--rename-keys takes REGEX=NEW, as in '^module\\.=', not '{text}'")
        pairs.append((pattern, replacement))
    return pairs or None


def overrides(given: Texts) -> dict[str, dict[str, Any]] | None:
    found: dict[str, dict[str, Any]] = {}
    for text in given or ():
        glob, colon, listed = text.rpartition(":")
        settings = [setting.partition("=") for setting in listed.split(",")]
        if not colon or not all(equals for _, equals, _ in settings):
            raise Error(
                f"--override takes GLOB:OPTION=VALUE, as in '*.bias:atol=1e-3', not '{text}'"
            )
        changes = {name.strip().replace("-", "_"): _value(value) for name, _, value in settings}
        if files := changes.keys() & FILES:
            raise Error(f"--override takes no file; in the file of --{min(files)}, keys are paths")
        found[glob] = found.pop(glob, {}) | changes  # Later overrides win, so it moves to the end.
    return found or None


def _value(text: str) -> Any:
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            pass
    return _TRUTHS.get(text.strip().lower(), text)
