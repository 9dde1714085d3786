"""Tests of kernels: `check_kernel`, and the generated inputs and guarded memory beneath it."""
