"""Compares a Flax module with a PyTorch one, layer by layer."""
