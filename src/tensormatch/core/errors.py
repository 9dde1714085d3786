"""The outcomes that are neither a match nor a mismatch."""


class Error(RuntimeError):
    """The request could not be carried out. For a comparison: neither a match nor a mismatch."""

    __module__ = "tensormatch"


class WeakCheckWarning(UserWarning):
    """A check passed, but could hardly have failed."""

    __module__ = "tensormatch"
