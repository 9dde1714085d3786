"""Scans on the CPU, with NumPy or with compiled kernels."""
