"""The one-dimensional continuous normalizing flow. It is independent of the event models.

Start at `CNF._solve` in cnf.py. A call is validated (input_validation.py), dispatched on PyTorch's
execution mode (dispatch.py), and solved by a backend's kernels (backends/runner.py).
"""
