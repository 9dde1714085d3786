"""Runs a user's function or module in a wider type, and leaves no trace of the run."""
