"""A cause starts as a guess, and ends as verified or as a hint."""

from dataclasses import replace

from tensormatch.report.findings import Cause
from tensormatch.report.words import number


def guess(kind: str, text: str, fix: str | None = None, /, **parameters: object) -> Cause:
    return Cause(kind, False, text, parameters, None, fix)


def hint(cause: Cause, doubt: str) -> Cause:
    return replace(cause, text=f"{cause.text}; {doubt}")


def concluded(cause: Cause, passed: bool | None, outcome: str = "") -> Cause:
    """A cause that holds on the sample, given what the whole tensor said."""
    if passed:
        return replace(cause, verified=True, text=cause.text + outcome)
    if passed is None:
        return hint(cause, "true of a sample, but the whole was not checked")
    return hint(cause, "true of a sample, but not of every value")


def outcome_of(cause: Cause, exact: bool) -> str:
    if cause.kind in ("rounded", "saturated"):
        return "; that accounts for every mismatch"
    left = f" (relative L2 {number(cause.error_left, 2)})" if cause.error_left else ""
    return f"; {cause.fix or 'undone, it'} matches{' exactly' if exact else left}"
