"""The PyTorch backend, which is the reference for the kernels."""
