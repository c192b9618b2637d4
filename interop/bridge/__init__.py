"""Arrays and gradients between PyTorch and JAX."""
