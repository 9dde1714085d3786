"""Adds our report to the failures of matchers, of ``assert report`` and of patched functions."""

import traceback
import warnings
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pytest

from tensormatch.check.assertions import failure
from tensormatch.check.matchers import Matcher
from tensormatch.check.options import parse
from tensormatch.pytest_plugin.patching import failed_call
from tensormatch.report.model import Report

_EXPLAINED = pytest.StashKey[list[list[str]]]()
"""The explanations of matchers that pytest was given in this phase of the test."""
_QUOTED = 100
"""pytest keeps at least this many characters from the start of a value's text."""


def explain_matcher(
    config: pytest.Config, op: str, left: object, right: object
) -> list[str] | None:
    """The lines that pytest shows for a failed ``==`` or ``!=`` with a matcher."""
    matcher, actual = (right, left) if isinstance(right, Matcher) else (left, right)
    if op not in ("==", "!=") or not isinstance(matcher, Matcher):
        return None
    report = failure(actual, matcher.expected, matcher.options) if op == "==" else None
    if report is None:
        report = matcher.report(actual)
    sides = (repr(side) if side is matcher else _brief(side) for side in (left, right))
    lines = [f" {op} ".join(sides), *str(report).splitlines()]
    config.stash.setdefault(_EXPLAINED, []).append(lines)
    return lines


def _brief(value: object) -> str:
    shape = getattr(value, "shape", None)
    return type(value).__name__ + (str(list(shape)) if isinstance(shape, tuple) else "")


def add_reports(config: pytest.Config, raised: BaseException | None) -> None:
    """Add our reports to a test's error. The test has ended, so it cannot depend on them."""
    explained, config.stash[_EXPLAINED] = config.stash.get(_EXPLAINED, []), []
    for error in chain_of(raised):
        if isinstance(error, AssertionError):
            _restore_truncated(error, explained)
            # The test has failed already, and an error of ours must not replace its own.
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                _explain_patched(error)
                for report in asserted_reports(error):
                    if squeezed(str(report)) not in squeezed(str(error)):
                        error.add_note(f"\ntensormatch: {report}")


def chain_of(raised: BaseException | None) -> Iterator[BaseException]:
    """An error, and every error that its traceback shows with it."""
    pending, seen = [raised], set()
    while pending:
        error = pending.pop()
        if error is not None and id(error) not in seen:
            seen.add(id(error))
            yield error
            pending.append(error.__cause__ if error.__suppress_context__ else error.__context__)
            if isinstance(error, BaseExceptionGroup):
                pending += reversed(error.exceptions)


def asserted_reports(error: BaseException) -> list[Report]:
    """The failed reports that an ``assert`` was about. pytest quotes only their first words."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if type(error) is not AssertionError or not frames:
        return []
    # A rewritten assert keeps the value of each part of its expression in a local variable.
    found = {id(v): v for v in frames[-1].f_locals.values() if issubclass(type(v), Report)}
    message = squeezed(str(error).replace("\\n", " "))
    return [r for r in found.values() if not r.ok and squeezed(str(r)[:_QUOTED]) in message]


def squeezed(text: str) -> str:
    """``text`` with each run of white space as one space, since pytest indents what it quotes."""
    return " ".join(text.split())


def _restore_truncated(error: AssertionError, explained: list[list[str]]) -> None:
    """Restore a matcher's explanation, which pytest truncates unless it is run with ``-vv``."""
    for title, *lines in reversed(explained):
        before, found, after = str(error).rpartition(title)
        if found and "truncated" in after and lines[-1] not in after:
            error.args = ("\n  ".join([before + title, *lines]),)
            return


def _explain_patched(error: AssertionError) -> None:
    if call := failed_call(error):
        actual, expected, keywords = call
        with np.errstate(all="ignore"):
            report = failure(actual, expected, parse(keywords))
        found = "no value differs when compared in float64" if report is None else report
        error.add_note(f"\ntensormatch: {found}")
