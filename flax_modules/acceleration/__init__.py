"""Moves other people's Flax models onto the fused ops."""
