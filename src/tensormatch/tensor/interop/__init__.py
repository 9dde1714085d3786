"""How a `Tensor` works with NumPy, PyTorch and JAX."""
