"""Finds the port's counterpart of each value of the reference, judges it, and assigns blame."""
