"""The reader of PyTorch's files, which needs no PyTorch and runs no code from them."""
