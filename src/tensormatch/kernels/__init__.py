"""Tools for testing kernels: generated inputs and guarded memory."""
