"""The CPU kernels that Numba compiles, their cache on disk, and when to use them."""
