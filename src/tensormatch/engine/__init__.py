"""Scans a `Pair` under a `Criterion`, in bounded memory, wherever its values are."""
