"""Seeded inputs, and values with gradients from PyTorch."""

import jax
import numpy as np

from tests.support.accuracy import relative_error

ROWS, LENGTH = 6, 7
# Rows of every length, one of them empty.
MASK = np.arange(LENGTH) < np.array([7, 3, 0, 5, 1, 6])[:, None]


def draw(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def log_probs(seed, *shape):
    return -np.abs(draw(seed, *shape)) - np.float32(0.05)


LOG_PROBS, ADVANTAGES = log_probs(0, ROWS, LENGTH), draw(1, ROWS)


def grpo_variants(policy=LOG_PROBS):
    """Options of `grpo_loss`, with old log-probabilities that leave tokens and sequences clipped on both sides."""
    drift = np.float32([0.5, -0.5, 0, 0.1, -0.6, 0.4])[:, None] * np.sign(ADVANTAGES)[:, None]
    old = {"old_log_probs": policy + 0.4 * draw(2, ROWS, LENGTH) + drift}
    kl = {"ref_log_probs": policy + 0.5 * draw(3, ROWS, LENGTH), "beta": 0.3}
    by_token, by_row = ({"sampler_weights": np.abs(draw(4, ROWS, width))} for width in (LENGTH, 1))
    sequence = {"importance_sampling_level": "sequence"}
    return {
        "on policy": {},
        "dapo": old | kl | by_token | {"epsilon_high": 0.28, "num_items_in_batch": np.float32(50)},
        "grpo": old | kl | {"loss_type": "grpo", "use_bias_correction_kl": True},
        "bnpo": old | by_row | {"loss_type": "bnpo", "delta": 1.3, "epsilon_low": 0.1},
        "dr_grpo": old | {"loss_type": "dr_grpo", "max_completion_length": 11},
        "cispo": old | kl | by_token | {"loss_type": "cispo", "epsilon_high": 1.3},
        "gspo": old | kl | sequence | {"loss_type": "grpo"},
        "sequences on policy": kl | by_token | sequence | {"use_bias_correction_kl": True},
        "cispo by sequence": old | sequence | {"loss_type": "cispo", "epsilon_high": 1.1},
        "cispo by sequence on policy": by_token | sequence | {"loss_type": "cispo"},
    }


def in_torch(fn, *arrays):
    """`fn` of float64 tensors, and its gradients."""
    import torch

    tensors = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    loss = fn(*tensors)
    return loss.item(), tuple(gradient.numpy() for gradient in torch.autograd.grad(loss, tensors))


def as_tensors(options):
    import torch

    return {k: torch.tensor(v).double() if isinstance(v, np.ndarray | np.generic) else v for k, v in options.items()}


def in_jax(fn, *arrays):
    """The mean of `fn` with its gradients, and its metrics."""

    def mean(*arrays):
        losses, metrics = fn(*arrays, return_metrics=True)
        return losses.mean(), metrics

    (loss, metrics), gradients = jax.jit(jax.value_and_grad(mean, range(len(arrays)), has_aux=True))(*arrays)
    return (loss, gradients), metrics


def assert_close(ours, theirs):
    errors = jax.tree.map(relative_error, ours, theirs)
    assert all(error < 1e-5 for error in jax.tree.leaves(errors)), errors
