"""Formulas on logits that the kernels and the XLA path share."""

import dataclasses
import math

import jax
import jax.numpy as jnp

# Stands in for a logarithm of minus infinity where that is multiplied by its exponential, which is 0 here too.
LEAST_LOG = -200.0


@dataclasses.dataclass(frozen=True)
class Transform:
    """Multiplies a logit by a positive `scale`, then caps it. A temperature divides both numbers."""

    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, logits: jax.Array) -> jax.Array:
        if self.softcap is not None:
            return self.softcap * jnp.tanh(logits * (self.scale / self.softcap))
        return logits if self.scale == 1 else logits * self.scale

    def times_cap_slope(self, values: jax.Array, z: jax.Array) -> jax.Array:
        """`values` times the cap's derivative, from its result `z`. The scale is not in it."""
        return values if self.softcap is None else values * jnp.maximum(1.0 - jnp.square(z * (1 / self.softcap)), 0.0)


def divergence_terms(log_student: jax.Array, log_teacher: jax.Array, beta: float) -> tuple[jax.Array, ...]:
    """For each class: its term of the divergence, its pull, and the student's probability.

    The gradient of the student's logit is its pull, less its probability times the sum of all pulls.
    """
    student, teacher = jnp.exp(log_student), jnp.exp(log_teacher)
    # Where a probability is 0, its term is too.
    gap = jnp.maximum(log_student, _LEAST_FINITE) - jnp.maximum(log_teacher, _LEAST_FINITE)
    if beta == 0:
        return -teacher * gap, -teacher, student
    if beta == 1:
        return student * gap, student * gap, student
    # log(mixture / student) and log(mixture / teacher), each without cancellation where that side is the larger.
    ratio = jnp.exp(-jnp.abs(gap))
    over_larger = jnp.log(jnp.where(gap > 0, (1 - beta) + beta * ratio, beta + (1 - beta) * ratio))
    pull = (1 - beta) * student * (jnp.minimum(gap, 0.0) - over_larger)
    return pull - beta * teacher * (jnp.maximum(gap, 0.0) + over_larger), pull, student


_LEAST_FINITE = -math.ldexp(1, 100)
