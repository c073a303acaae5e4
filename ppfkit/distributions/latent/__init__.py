"""The base distribution of the latent variable z."""
