"""The command's flags. Those for the library's options are derived from `check.options`."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any

import typer

from tensormatch.check import option_values
from tensormatch.check.options import DEFAULTS, INEXACT, MATCHING, OPTIONS
from tensormatch.core.errors import Error

_DUMPS, _OUTPUT = "Raw dumps", "Output"


def _flag(heading: str | None, spelling: str, help: str) -> Any:
    name, _, metavar = spelling.partition(" ")
    return typer.Option(  # Without a metavar, Typer would show a switch as if it took a value.
        name, metavar=metavar or " ", help=help, show_default=False, rich_help_panel=heading
    )


def _file(name: str, help: str) -> Any:
    return typer.Argument(metavar=name, help=help, show_default=False)


Text = str | None

Actual = Annotated[str, _file("ACTUAL", "The file or folder under test.")]
Expected = Annotated[str, _file("EXPECTED", "The original, or the reference.")]
File = Annotated[str, _file("FILE", "A file or folder of tensors.")]

Close = Annotated[bool, _flag(MATCHING, "--close", "Accept each dtype's usual tolerances.")]
Exact = Annotated[bool, _flag(MATCHING, "--exact", "With --ignore-dtype, allow no rounding.")]

Dtype = Annotated[Text, _flag(_DUMPS, "--dtype TYPE", "A dump's type, such as float16 or bf16.")]
Shape = Annotated[Text, _flag(_DUMPS, "--shape SIZES", "A dump's logical shape: 1,3,224,224.")]
Layout = Annotated[Text, _flag(_DUMPS, "--layout NAME", "A dump's layout, such as NC1HWC0.")]
ActualDtype = Annotated[Text, _flag(_DUMPS, "--actual-dtype TYPE", "For ACTUAL alone.")]
ActualShape = Annotated[Text, _flag(_DUMPS, "--actual-shape SIZES", "For ACTUAL alone.")]
ActualLayout = Annotated[Text, _flag(_DUMPS, "--actual-layout NAME", "For ACTUAL alone.")]
ExpectedDtype = Annotated[Text, _flag(_DUMPS, "--expected-dtype TYPE", "For EXPECTED alone.")]
ExpectedShape = Annotated[Text, _flag(_DUMPS, "--expected-shape SIZES", "For EXPECTED alone.")]
ExpectedLayout = Annotated[Text, _flag(_DUMPS, "--expected-layout NAME", "For EXPECTED alone.")]

FirstDivergence = Annotated[
    bool, _flag(None, "--first-divergence", "Name the first faulty layer in two recordings.")
]
Scheduler = Annotated[Text, _flag(None, "--scheduler ADDRESS", "Scan on this Dask cluster.")]
Everything = Annotated[
    bool, _flag(_OUTPUT, "--all", "List every tensor, and each failure in full.")
]
Json = Annotated[bool, _flag(_OUTPUT, "--json", "Print JSON instead of text.")]
Html = Annotated[Text, _flag(_OUTPUT, "--html FILE", "Also write a self-contained page.")]
Stats = Annotated[
    bool, _flag(_OUTPUT, "--stats", "Also show ranges, and count NaN and infinities.")
]

_FLAGS = {name: option.flag for name, option in OPTIONS.items() if option.flag}
FILES = [name for name, flag in _FLAGS.items() if flag.metavar == "FILE"]
"""The options whose values are tensors, and so come from files."""
_REPEATABLE = "include", "exclude", "rename_keys", "overrides"
_TYPES: dict[Callable[..., Any], Any] = {
    option_values.switch: bool,
    option_values.amount: float | None,
    option_values.share: float | None,
    option_values.count: int | None,
}
"""The type that Typer parses, by the option's reader. Any other option is text."""
_TRUTHS = {"true": True, "false": False}

Command = Callable[..., int]


def with_options(*names: str) -> Callable[[Command], Command]:
    """A decorator that turns a command's ``**given`` into flags for these options, or for all."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        *own, _ = signature.parameters.values()
        parameters = own + [_parameter(name) for name in names or _FLAGS]
        # The help lists the flags in this order: the arguments, the options, the command's own.
        parameters.sort(key=lambda each: (each.kind, each.name not in _FLAGS))
        vars(command)["__signature__"] = signature.replace(parameters=parameters)
        return command

    return decorate


def to_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """The library's keywords for the flags that were given. Those in `FILES` are still paths."""
    options: dict[str, Any] = {}
    for name, value in given.items():
        if value is True:
            options[name] = not getattr(DEFAULTS, name)
        elif value is not None and value is not False and value != []:
            options[name] = _PARSERS[name](value) if name in _PARSERS else value
    return options


def strictness(options: Mapping[str, Any], *, close: bool, exact: bool) -> dict[str, Any]:
    """The keywords for ``--close`` and ``--exact``. With neither, the values must be copies."""
    if not exact:
        return {"close": close}
    refused = ["--close"] if close else [_FLAGS[name].name for name in INEXACT if name in options]
    if refused:
        raise Error(f"--exact allows no error, so it takes no {refused[0]}")
    return {"rtol": 0, "atol": 0}


def _parameter(name: str) -> inspect.Parameter:
    flag = _FLAGS[name]
    kind: Any = list[str] | None if name in _REPEATABLE else _TYPES.get(OPTIONS[name].read, Text)
    declared = _flag(flag.heading, f"{flag.name} {flag.metavar or ''}", flag.help)
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=False if kind is bool else None,
        annotation=Annotated[kind, declared],
    )


def _renames(given: list[str]) -> list[tuple[str, str]]:
    pairs = []
    for text in given:
        pattern, equals, replacement = text.rpartition("=")
        if not equals:
            raise Error(f"--rename-keys takes REGEX=NEW, as in '^module\\.=', not '{text}'")
        pairs.append((pattern, replacement))
    return pairs


def _overrides(given: list[str]) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for text in given:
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
    return found


def _value(text: str) -> Any:
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            pass
    return _TRUTHS.get(text.strip().lower(), text)


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "names": lambda text: text.replace(",", " "),
    "rename_keys": _renames,
    "map": partial(option_values.checkpoint_map, "map"),  # A pipe can be read only once.
    "overrides": _overrides,
}
"""The options whose values have a syntax of their own on the command line."""
