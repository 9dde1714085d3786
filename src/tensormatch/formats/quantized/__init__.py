"""Quantized checkpoints: how each library stores a weight's codes, scales and zero points."""
