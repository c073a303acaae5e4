"""The solve as an operation that PyTorch can differentiate, transform and trace."""
