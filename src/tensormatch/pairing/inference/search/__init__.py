"""Finds the copies of expected's tensors that make up each of actual's, from their values."""
