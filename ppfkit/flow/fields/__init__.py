"""Vector fields dz/dt = h(z, t), as the PyTorch backend evaluates them."""
