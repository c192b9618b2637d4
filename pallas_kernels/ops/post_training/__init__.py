"""The losses of preference tuning and reinforcement learning, from log-probabilities."""
