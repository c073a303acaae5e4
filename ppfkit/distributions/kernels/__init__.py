"""The head's C++ and Triton kernels."""
