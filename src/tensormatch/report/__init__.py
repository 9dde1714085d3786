"""`Report` as plain data, and its renderers."""
