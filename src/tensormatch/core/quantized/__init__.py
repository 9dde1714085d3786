"""Quantized tensors whose codes and scales are stored apart, as lazy views of their values."""
