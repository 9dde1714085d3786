"""The options of a comparison, checked once."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from tensormatch.check import option_values
from tensormatch.core.errors import Error
from tensormatch.core.paths import Glob
from tensormatch.pairing.selection import Selection

if TYPE_CHECKING:
    from concurrent.futures import Executor


class Keywords(TypedDict, total=False):
    """The options as users pass them. `docs/reference.md` describes each."""

    rtol: float | None
    atol: float | None
    equal_nan: bool
    check_dtype: bool
    check_device: bool
    check_stride: bool
    check_layout: bool
    flatten: bool
    bitwise: bool
    names: str | Iterable[str | None] | None
    align: bool
    mask: Any
    max_ulp: int | None
    max_rel_l2: float | None
    baseline: Any
    outliers: float | None
    outlier_atol: float | None
    include: str | Iterable[str] | None
    exclude: str | Iterable[str] | None
    rename_keys: Mapping[str, str] | Iterable[tuple[str, str]] | None
    overrides: Mapping[str, "Keywords"] | None
    ignore_missing: bool
    ignore_unexpected: bool
    executor: "Executor | None"
    msg: str | None


class Override(NamedTuple):
    """The options that change for the paths that one glob matches."""

    pattern: str
    matches: Glob
    changes: dict[str, Any]


class Options(NamedTuple):
    rtol: float | None = None
    atol: float | None = None
    equal_nan: bool = True
    check_dtype: bool = True
    check_device: bool = False
    check_stride: bool = False
    check_layout: bool = False
    flatten: bool = False
    bitwise: bool = False
    names: tuple[str | None, ...] | None = None
    align: bool = False
    max_ulp: int | None = None
    max_rel_l2: float | None = None
    outliers: float | None = None
    outlier_atol: float | None = None
    mask: Any = None
    baseline: Any = None
    include: Glob | None = None
    exclude: Glob | None = None
    rename_keys: tuple[tuple[re.Pattern[str], str], ...] | None = None
    overrides: tuple[Override, ...] | None = None
    ignore_missing: bool = False
    ignore_unexpected: bool = False
    executor: "Executor | None" = None
    msg: str | None = None

    @property
    def selection(self) -> Selection:
        """The options that choose and rename paths."""
        return Selection(self.include, self.exclude, self.rename_keys or ())

    @property
    def has_criterion(self) -> bool:
        """Whether anything replaces the default tolerances."""
        others = self.max_ulp is self.max_rel_l2 is self.baseline is None
        return self.bitwise or not (self.rtol is self.atol is None and others)

    def at(self, *spellings: str) -> "Options":
        """With the overrides for ``path``, in order. One's criterion replaces the whole former."""
        options = self
        for _, matches, changes in self.overrides or ():
            if any(map(matches, spellings)):
                if not CRITERIA.keys().isdisjoint(changes):
                    changes = CRITERIA | changes
                options = _consistent(options._replace(**changes))
        return options


DEFAULTS = Options()
CRITERIA: dict[str, Any] = dict.fromkeys(["rtol", "atol", "max_ulp", "max_rel_l2", "baseline"])
CRITERIA["bitwise"] = False
"""The options that each replace the default tolerances, with their unset values."""
_WHOLE_CALL = {"include", "exclude", "rename_keys", "overrides", "executor", "msg"}
_AS_FLAGS = {"ignore_dtype": "check_dtype=False", "no_equal_nan": "equal_nan=False"}
_AS_FLAGS["exact"] = "rtol=0, atol=0"
"""The command's flags that have another spelling in Python."""


def parse(keywords: Mapping[str, Any]) -> Options:
    if not keywords:
        return DEFAULTS
    if _SIMPLE.issuperset(map(type, keywords.values())):
        return _parse_simple(**keywords)
    return _parse(**keywords)


def _parse(**keywords: Any) -> Options:
    return _consistent(Options(**_checked(keywords)))


_parse_simple = lru_cache(maxsize=256, typed=True)(_parse)
_SIMPLE = {bool, int, float, str, type(None)}


def parse_exact(keywords: Mapping[str, Any]) -> Options:
    """The options of a test for equality."""
    if not keywords:
        return _EXACT
    exact = _with_no_tolerance(keywords)
    if isinstance(overrides := keywords.get("overrides"), Mapping):
        exact["overrides"] = {
            glob: _with_no_tolerance(changes) if _sets_limits(changes) else changes
            for glob, changes in overrides.items()
        }
    return parse(exact)


def _sets_limits(changes: Any) -> bool:
    return isinstance(changes, Mapping) and not {*CRITERIA, "outliers"}.isdisjoint(changes)


def _with_no_tolerance(keywords: Mapping[str, Any]) -> dict[str, Any]:
    for name in (*CRITERIA, "outliers"):
        if name != "bitwise" and keywords.get(name) is not None:
            raise Error(f"a test for equality takes no {name}; use its 'close' twin")
    return {**keywords, "rtol": 0, "atol": 0}


def _checked(keywords: Mapping[str, Any]) -> dict[str, Any]:
    checked = {}
    for name, value in keywords.items():
        if name not in _CHECKS:
            from difflib import get_close_matches

            meant = [_AS_FLAGS[name]] if name in _AS_FLAGS else get_close_matches(name, _CHECKS, 1)
            near = "".join(f"; did you mean {option}?" for option in meant)
            raise Error(f"there is no option {name!r}{near}")
        unset = value is None and Options._field_defaults[name] is None
        checked[name] = None if unset else _CHECKS[name](name, value)
    return checked


def _consistent(options: Options) -> Options:
    if (options.outliers is None) != (options.outlier_atol is None):
        raise Error("outliers and outlier_atol go together: how many may miss, and by how much")
    if options.bitwise and options.outliers:
        raise Error("bitwise allows no outliers")
    for alone in ("bitwise", "baseline"):
        if getattr(options, alone) is not CRITERIA[alone]:
            for name in CRITERIA:
                value = getattr(options, name)
                zero = alone == "bitwise" and name in ("rtol", "atol") and not value
                if name != alone and value is not CRITERIA[name] and not zero:
                    raise Error(f"{alone} and {name} are two different criteria; give one")
    return options


def _overrides(name: str, value: Any) -> tuple[Override, ...]:
    if not isinstance(value, Mapping) or not all(isinstance(v, Mapping) for v in value.values()):
        raise Error(f"{name} maps glob patterns to dicts of options, not {value!r}")
    for changes in value.values():
        if misplaced := _WHOLE_CALL.intersection(changes):
            raise Error(f"{min(misplaced)} applies to the whole comparison, not to one path")
    return tuple(
        Override(glob, option_values.glob(name, glob), _checked(changes))
        for glob, changes in value.items()
    )


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **{
        name: option_values.flag
        for name, unset in Options._field_defaults.items()
        if unset is not None
    },
    **dict.fromkeys(["rtol", "atol", "max_rel_l2", "outlier_atol"], option_values.amount),
    **dict.fromkeys(["mask", "baseline", "executor"], lambda _, value: value),
    "outliers": lambda name, value: option_values.amount(name, value, most=1),
    "max_ulp": option_values.count,
    "names": option_values.names,
    "include": option_values.glob,
    "exclude": option_values.glob,
    "rename_keys": option_values.renames,
    "overrides": _overrides,
    "msg": option_values.text,
}
_EXACT = Options(rtol=0.0, atol=0.0)
