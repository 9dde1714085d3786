"""Describes where the mismatches of a tensor lie."""
