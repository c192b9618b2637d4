"""The ops as PyTorch functions and layers."""
