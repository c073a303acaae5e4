"""Model fitting: the training loop, checkpoints, and the steps before and after training."""
