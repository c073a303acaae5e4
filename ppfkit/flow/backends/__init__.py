"""The solver's C++, Triton and PyTorch backends. runner.py is the entry point to all of them."""
