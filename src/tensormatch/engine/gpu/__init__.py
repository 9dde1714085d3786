"""Scans on a CUDA or ROCm device, with Triton."""
