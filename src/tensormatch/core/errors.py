"""The outcomes that are neither a match nor a mismatch."""


class Error(RuntimeError):
    """Raised when a request cannot be carried out, as for a bad option or an unreadable file.

    The message names the cause. It is not an `AssertionError`, so a test that expects a mismatch
    does not pass on a comparison that never ran.

    >>> import tensormatch as tm
    >>> try:
    ...     tm.assert_close([1.0], [1.0], atol=-1)
    ... except tm.Error:
    ...     print("not compared")
    not compared
    """

    __module__ = "tensormatch"


class WeakCheckWarning(UserWarning):
    """Warns that a check passed but could hardly have failed, as when zeros would pass too.

    The message says why. Use the `warnings` filters to silence it, or to make it an error.

    >>> import warnings
    >>> import tensormatch as tm
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     tm.assert_close([0.001, 0.002], [0.003, 0.001], atol=1.0)
    >>> caught[0].category is tm.WeakCheckWarning
    True
    """

    __module__ = "tensormatch"
