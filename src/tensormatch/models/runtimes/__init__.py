"""Runs a model and reports its intermediate values, for each kind of model."""
