"""Guarded and poisoned buffers, which show stray and missing writes."""
