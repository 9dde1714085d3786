"""Runs a PyTorch reference on the port's values, so that every error is a module's own."""
