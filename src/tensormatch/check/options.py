"""The options of a comparison, each declared once, as a field of `Options`.

Parsing, defaults, conflicts, the signatures and help of the public functions, the command's flags
and the pytest plugin's reproduce command all derive from those fields. `Keywords` repeats their
names only because type checkers cannot derive one class from another.

To add a criterion: declare it here, turn it into a limit in `tolerances.resolve`, and apply that
limit in `engine.criterion.Criterion`. A limit on each value also needs a rule in `engine.rules`.

The command imports this module for its help, so it must not import NumPy.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    NamedTuple,
    SupportsFloat,
    SupportsInt,
    TypedDict,
)

from tensormatch.check import option_values as read
from tensormatch.core.errors import Error
from tensormatch.core.names import Names
from tensormatch.core.paths import Glob
from tensormatch.pairing.selection import Renames, Selection

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from tensormatch.pairing.maps.rules import Map

MATCHING, ATTRIBUTES, PATHS = "What counts as a match", "Types, shapes and axes", "Paths"
"""The headings under which the command's help lists its flags."""


class Flag(NamedTuple):
    """How ``tensormatch diff`` takes an option."""

    name: str
    metavar: str | None
    """What its value is called in the help. A flag without a value inverts the default."""
    heading: str
    help: str


class Option(NamedTuple):
    """Everything about one option but its name, type and default."""

    read: Callable[[str, Any], Any]
    """Checks and converts a user's value: see `option_values`."""
    doc: str
    example: str
    """One statement that shows the option at work, using ``tm`` and ``np``."""
    flag: Flag | None = None
    criterion: bool = False
    """Whether it replaces the default tolerances."""
    alone: bool = False
    """Whether it is a criterion that no other may accompany."""
    allows_error: bool = False
    """Whether it lets unequal values pass, so that a test for equality refuses it."""
    whole_call: bool = False
    """Whether it concerns the whole comparison, so that `overrides` cannot set it by path."""


class Override(NamedTuple):
    """The options that change for the paths that one glob matches."""

    pattern: str
    matches: Glob
    changes: dict[str, Any]


def _read_overrides(name: str, value: Any) -> tuple[Override, ...]:
    if not isinstance(value, Mapping) or not all(isinstance(v, Mapping) for v in value.values()):
        raise Error(f"{name} maps glob patterns to dicts of options, not {value!r}")
    overrides = []
    for pattern, changes in value.items():
        if misplaced := [key for key in changes if key in OPTIONS and OPTIONS[key].whole_call]:
            raise Error(f"{min(misplaced)} applies to the whole comparison, not to one path")
        overrides.append(Override(pattern, read.glob(name, pattern), _read_all(changes)))
    return tuple(overrides)


class Options(NamedTuple):
    """The options of a comparison, checked and converted. `parse` makes them from keywords."""

    close: Annotated[
        bool,
        Option(
            read.switch,
            "Without a criterion, accept the dtype's tolerances. False suits copied values, and is "
            "the default of `tensormatch diff`: they must be equal or, with check_dtype=False, "
            "correctly cast or quantized.",
            "assert tm.all_close(np.float16(0.1), np.float32(0.1), close=False, check_dtype=False)",
            allows_error=True,
        ),
    ] = True
    rtol: Annotated[
        float | None,
        Option(
            read.amount,
            "The relative tolerance. By default it follows the dtype. Given alone, atol is 0.",
            "assert tm.all_close(105.0, 100.0, rtol=0.1)",
            Flag("--rtol", "X", MATCHING, "Allow an error of atol + rtol * |expected|."),
            criterion=True,
            allows_error=True,
        ),
    ] = None
    atol: Annotated[
        float | None,
        Option(
            read.amount,
            "The absolute tolerance. By default it follows the dtype. Given alone, rtol is 0.",
            "assert tm.all_close(1.05, 1.0, atol=0.1)",
            Flag("--atol", "X", MATCHING, "If you give only one of the two, the other is 0."),
            criterion=True,
            allows_error=True,
        ),
    ] = None
    bitwise: Annotated[
        bool,
        Option(
            read.switch,
            "Compare bits, so that -0 differs from +0.",
            "assert not tm.all_equal(-0.0, 0.0, bitwise=True)",
            Flag("--bitwise", None, MATCHING, "Require equal bits: -0 differs from +0."),
            criterion=True,
            alone=True,
        ),
    ] = False
    max_ulp: Annotated[
        int | None,
        Option(
            read.count,
            "Allow this many units in the last place of the coarser type, or this gap between "
            "integers.",
            "assert tm.all_close(np.nextafter(1.0, 2.0), 1.0, max_ulp=1)",
            Flag("--max-ulp", "N", MATCHING, "Allow N units in the last place."),
            criterion=True,
            allows_error=True,
        ),
    ] = None
    max_rel_l2: Annotated[
        float | None,
        Option(
            read.amount,
            "Allow each tensor this relative L2 error: norm(actual - expected) / norm(expected).",
            "assert tm.all_close([100.0, 0.5], [100.0, 0.0], max_rel_l2=0.01)",
            Flag("--max-rel-l2", "X", MATCHING, "Allow each tensor this relative L2 error."),
            criterion=True,
            allows_error=True,
        ),
    ] = None
    baseline: Annotated[
        Any,
        Option(
            read.anything,
            "A trusted result of the same precision as actual. In each slice of each axis, allow "
            "about twice its L2 error against expected. A container of them pairs by path.",
            "assert tm.all_close(1.015, 1.0, baseline=1.01)",
            Flag("--baseline", "FILE", MATCHING, "Allow a few times this trusted result's error."),
            criterion=True,
            alone=True,
            allows_error=True,
        ),
    ] = None
    outliers: Annotated[
        float | None,
        Option(
            read.share,
            "The share of the values, from 0 to 1, that may miss. It needs outlier_atol.",
            "assert tm.all_close([1.0, 2.1], [1.0, 2.0], outliers=0.5, outlier_atol=0.2)",
            Flag("--outliers", "SHARE", MATCHING, "Let this share (0 to 1) of the values miss."),
            allows_error=True,
        ),
    ] = None
    outlier_atol: Annotated[
        float | None,
        Option(
            read.amount,
            "The largest error that an outlier may have.",
            "assert not tm.all_close([1.0, 9.0], [1.0, 2.0], outliers=0.5, outlier_atol=0.2)",
            Flag("--outlier-atol", "X", MATCHING, "The largest error that an outlier may have."),
            allows_error=True,
        ),
    ] = None
    equal_nan: Annotated[
        bool,
        Option(
            read.switch,
            "Let NaN match NaN at the same place.",
            "assert not tm.all_equal([1.0, np.nan], [1.0, np.nan], equal_nan=False)",
            Flag("--no-equal-nan", None, MATCHING, "NaN matches nothing."),
        ),
    ] = True
    mask: Annotated[
        Any,
        Option(
            read.anything,
            "Compare only where this tensor is true. It broadcasts from the last axis, or by name "
            "if it has names. A container of masks pairs by path.",
            "assert tm.all_equal([1, 0], [1, 2], mask=[True, False])",
            Flag("--mask", "FILE", MATCHING, "Compare only where this is true."),
        ),
    ] = None
    overrides: Annotated[
        tuple[Override, ...] | None,
        Option(
            _read_overrides,
            "Options by path, as {glob: options}. A later one wins, and its criterion replaces "
            "the former one whole.",
            'assert tm.all_equal({"b": [1, 0]}, {"b": [1, 2]}, overrides={"b": {"mask": [1, 0]}})',
            Flag(
                "--override",
                "GLOB:OPTIONS",
                MATCHING,
                "Options by path: '*.bias:rtol=0,atol=1e-3'.",
            ),
            whole_call=True,
        ),
    ] = None

    check_dtype: Annotated[
        bool,
        Option(
            read.switch,
            "Require the same dtype. The values are compared either way.",
            "assert tm.all_equal(np.float16(1), np.float32(1), check_dtype=False)",
            Flag("--ignore-dtype", None, ATTRIBUTES, "Accept a correct cast or quantization."),
        ),
    ] = True
    flatten: Annotated[
        bool,
        Option(
            read.switch,
            "Ignore shapes and names, and pair equally many values in row-major order.",
            "assert tm.all_equal([[1, 2], [3, 4]], [1, 2, 3, 4], flatten=True)",
            Flag("--flatten", None, ATTRIBUTES, "Ignore shapes; pair in row-major order."),
        ),
    ] = False
    names: Annotated[
        Names | None,
        Option(
            read.names,
            "Label the unnamed axes of the tensors of this rank, as a string or a sequence.",
            'assert "token" in str(tm.compare([[1, 2]], [[1, 3]], names="batch token"))',
            Flag("--names", "NAMES", ATTRIBUTES, "Label the axes: 'N C H W'."),
        ),
    ] = None
    align: Annotated[
        bool,
        Option(
            read.switch,
            "Pair axes by name, whatever their order.",
            'assert tm.all_equal(tm.Tensor(np.eye(2, 3), "a b"), np.eye(3, 2), names="b a", '
            "align=True)",
            Flag("--align", None, ATTRIBUTES, "Pair axes by name, in any order."),
        ),
    ] = False
    check_device: Annotated[
        bool,
        Option(
            read.switch,
            "Require the same device.",
            "assert tm.all_equal(np.ones(2), np.ones(2), check_device=True)",
        ),
    ] = False
    check_stride: Annotated[
        bool,
        Option(
            read.switch,
            "Require equal strides on the axes that are longer than 1.",
            "assert not tm.all_equal(np.eye(2).T, np.eye(2), check_stride=True)",
            Flag("--check-stride", None, ATTRIBUTES, "Require equal strides."),
        ),
    ] = False
    check_layout: Annotated[
        bool,
        Option(
            read.switch,
            "Require the same storage format and storage shape.",
            "assert not tm.all_equal(np.eye(2).T, np.eye(2), check_layout=True)",
            Flag("--check-layout", None, ATTRIBUTES, "Require one storage format and shape."),
        ),
    ] = False

    include: Annotated[
        Glob | None,
        Option(
            read.glob,
            "Compare only the paths that match one of these globs, and all below them.",
            'assert tm.all_equal({"w": 1, "step": 5}, {"w": 1, "step": 6}, include="w")',
            Flag("--include", "GLOB", PATHS, "Only these paths. Repeatable."),
            whole_call=True,
        ),
    ] = None
    exclude: Annotated[
        Glob | None,
        Option(
            read.glob,
            "Leave out the paths that match one of these globs, and all below them.",
            'assert tm.all_equal({"w": 1, "step": 5}, {"w": 1, "step": 6}, exclude="st*")',
            Flag("--exclude", "GLOB", PATHS, "Not these paths. Repeatable."),
            whole_call=True,
        ),
    ] = None
    rename_keys: Annotated[
        Renames | None,
        Option(
            read.renames,
            "Renames as {regex: replacement}. They apply in order to actual's paths, and to those "
            "of expected that then find a partner.",
            'assert tm.all_equal({"gamma": 1}, {"weight": 1}, rename_keys={"gamma": "weight"})',
            Flag("--rename-keys", "REGEX=NEW", PATHS, r"Rename paths: '^module\.='. Repeatable."),
            whole_call=True,
        ),
    ] = None
    map: Annotated[
        "Map | None",
        Option(
            read.checkpoint_map,
            "Compare actual with what this map builds from expected, by renaming, fusing, "
            "splitting and so on. It is a TOML file's path, a dict of that file's fields, or the "
            "result of infer_map.",
            'fuse = {"format": 1, "rule": [{"actual": "qk", "expected": ["q", "k"]}]}\n'
            'assert tm.all_equal({"qk": [1, 2]}, {"q": [1], "k": [2]}, map=fuse)',
            Flag("--map", "TOML", PATHS, "Build ACTUAL's tensors from EXPECTED's by this map."),
            whole_call=True,
        ),
    ] = None
    ignore_missing: Annotated[
        bool,
        Option(
            read.switch,
            "Accept paths that only expected has. The report still counts them.",
            'assert tm.all_equal({"w": 1}, {"w": 1, "b": 2}, ignore_missing=True)',
            Flag("--ignore-missing", None, PATHS, "Accept tensors that only EXPECTED has."),
        ),
    ] = False
    ignore_unexpected: Annotated[
        bool,
        Option(
            read.switch,
            "Accept paths that only actual has. The report still counts them.",
            'assert tm.all_equal({"w": 1, "b": 2}, {"w": 1}, ignore_unexpected=True)',
            Flag("--ignore-unexpected", None, PATHS, "Accept tensors that only ACTUAL has."),
        ),
    ] = False

    executor: Annotated[
        "Executor | None",
        Option(
            read.anything,
            "A concurrent.futures executor, such as Dask's, whose workers scan the values.",
            "from concurrent.futures import ThreadPoolExecutor\n"
            "assert tm.all_equal([1, 2], [1, 2], executor=ThreadPoolExecutor())",
            whole_call=True,
        ),
    ] = None
    msg: Annotated[
        str | None,
        Option(
            read.text,
            "Text to put before the report.",
            'assert str(tm.compare(1, 2, msg="step 7")).startswith("step 7")',
            whole_call=True,
        ),
    ] = None

    @property
    def selection(self) -> Selection:
        """The options that choose and rename paths."""
        return Selection(self.include, self.exclude, self.rename_keys or (), self.map)

    @property
    def has_criterion(self) -> bool:
        """Whether any option replaces the default tolerances."""
        return self is not DEFAULTS and bool(self.criteria())

    @property
    def wants_copies(self) -> bool:
        """Whether the values must be equal, correctly cast or correctly quantized."""
        return not (self.close or self.has_criterion or self.outliers is not None)

    def criteria(self) -> list[str]:
        """The names of the criteria that are set."""
        return [name for name, unset in CRITERIA.items() if getattr(self, name) is not unset]

    def at(self, *spellings: str) -> "Options":
        """The options for one path, after the overrides that match any of its ``spellings``."""
        options = self
        for _, matches, changes in self.overrides or ():
            if any(map(matches, spellings)):
                if not CRITERIA.keys().isdisjoint(changes):  # It replaces every former criterion.
                    changes = CRITERIA | changes
                options = _consistent(options._replace(**changes))
        return options


class Keywords(TypedDict, total=False):
    """The options as users pass them, for type checkers. `Options` describes each."""

    close: bool
    rtol: SupportsFloat | None
    atol: SupportsFloat | None
    bitwise: bool
    max_ulp: SupportsInt | None
    max_rel_l2: SupportsFloat | None
    baseline: Any
    outliers: SupportsFloat | None
    outlier_atol: SupportsFloat | None
    equal_nan: bool
    mask: Any
    overrides: Mapping[str, "Keywords"] | None
    check_dtype: bool
    flatten: bool
    names: str | Iterable[str | None] | None
    align: bool
    check_device: bool
    check_stride: bool
    check_layout: bool
    include: str | Iterable[str] | None
    exclude: str | Iterable[str] | None
    rename_keys: Mapping[str, str] | Iterable[tuple[str, str]] | None
    map: Any
    ignore_missing: bool
    ignore_unexpected: bool
    executor: "Executor | None"
    msg: str | None


OPTIONS: dict[str, Option] = {
    name: annotation.__metadata__[0] for name, annotation in Options.__annotations__.items()
}
"""Each option's declaration, by its name."""
DEFAULTS = Options()
CRITERIA = {name: getattr(DEFAULTS, name) for name, option in OPTIONS.items() if option.criterion}
"""The options that replace the default tolerances, each with its value when it is not set."""
INEXACT = tuple(name for name, option in OPTIONS.items() if option.allows_error)
"""The options that a test for equality refuses."""


def parse(keywords: Mapping[str, Any]) -> Options:
    """Check and convert a user's keywords. Raises `Error` for a bad one, or for a conflict."""
    return _consistent(Options(**_read_all(keywords))) if keywords else DEFAULTS


def parse_exact(keywords: Mapping[str, Any]) -> Options:
    """Like `parse`, for a test of equality: the tolerances are zero, in overrides too."""
    exact = _with_no_tolerance(keywords)
    if isinstance(overrides := keywords.get("overrides"), Mapping):
        exact["overrides"] = {
            glob: _with_no_tolerance(changes) if _sets_limits(changes) else changes
            for glob, changes in overrides.items()
        }
    return parse(exact)


def _sets_limits(changes: Any) -> bool:
    return isinstance(changes, Mapping) and not {*CRITERIA, *INEXACT}.isdisjoint(changes)


def _with_no_tolerance(keywords: Mapping[str, Any]) -> dict[str, Any]:
    for name in INEXACT:
        if keywords.get(name) is not None:
            raise Error(f"a test for equality takes no {name}; use its 'close' counterpart")
    return {**keywords, "rtol": 0, "atol": 0}


def _read_all(keywords: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for name, value in keywords.items():
        if name not in OPTIONS:
            raise _unknown(name)
        unset = value is None and getattr(DEFAULTS, name) is None
        values[name] = None if unset else OPTIONS[name].read(name, value)
    return values


def _unknown(name: str) -> Error:
    """The error for a misspelled option, or for a flag of the command that was used as one."""
    from difflib import get_close_matches  # It is slow to import.

    as_flag = "--" + name.replace("_", "-")
    meant = ["rtol=0, atol=0"] if as_flag == "--exact" else get_close_matches(name, OPTIONS, 1)
    for known, option in OPTIONS.items():
        if option.flag and option.flag.name == as_flag and getattr(DEFAULTS, known) is True:
            meant = [f"{known}=False"]
    hint = f"; did you mean {meant[0]}?" if meant else ""
    return Error(f"there is no option {name!r}{hint}")


def _consistent(options: Options) -> Options:
    """``options``, unless some of them contradict each other."""
    if (options.outliers is None) != (options.outlier_atol is None):
        raise Error("outliers and outlier_atol go together: how many may miss, and by how much")
    if options.bitwise and options.outliers:
        raise Error("bitwise allows no outliers")
    criteria = options.criteria()
    if options.bitwise:  # Zero tolerances, which a test for equality sets, agree with it.
        criteria = [n for n in criteria if n not in ("rtol", "atol") or getattr(options, n)]
    for name in criteria:
        if OPTIONS[name].alone and len(criteria) > 1:
            other = next(each for each in criteria if each != name)
            raise Error(f"{name} and {other} are two different criteria; give one")
    return options
