"""Counts in messages."""


def counted(count: int, noun: str) -> str:
    """A count with its noun, in the plural unless it is 1: ``"1,024 values"``."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
