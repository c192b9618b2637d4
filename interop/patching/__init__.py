"""Puts our kernels into transformers' models."""
