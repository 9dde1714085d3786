"""Types, names, layouts and views of values, in plain Python and NumPy."""
