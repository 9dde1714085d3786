"""The derived views, which are defined in `view`."""

from tensormatch.core.view import Combined, Derived, InOrder, Permuted

__all__ = ["Combined", "Derived", "InOrder", "Permuted"]
