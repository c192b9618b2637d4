"""The activation functions and their derivatives, as float32 formulas that run in XLA and inside a kernel alike."""

import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

Activation = Literal["silu", "gelu_tanh", "gelu_exact", "relu2", "sigmoid"]


class Clamped(NamedTuple):
    """gpt-oss's gating: `(up + 1) * gate * sigmoid(alpha * gate)`, of a gate below `limit` and an up within it."""

    limit: float
    alpha: float


type Gating = Activation | Clamped

_LOG2_E = math.log2(math.e)
_GELU_SCALE = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715
# A minimax fit in 1 / (1 + scale * a), with a relative error of 9e-07 up to a = 14, where the density underflows.
_MILLS_SCALE = 0.36
_MILLS_COEFFICIENTS = (0.360235447, 0.355367132, 0.350244451, 0.0664943431, 0.453663773, -0.45066125, 0.117969491)
# Below this, f(gate) is gate / 2, and the product may be too small to give up back.
_LEAST_GATE = 2.0**-63
# Brings an up between 2^-32 and 2^31 below `_LEAST_GATE`, as a normal number.
_UP_SCALE = 2.0**-94
_LEAST_NORMAL = 2.0**-126


def activate(activation: Activation, a: jax.Array) -> jax.Array:
    """f(a). The compiler drops the unused derivative."""
    return value_and_slope(activation, a)[0]


def value_and_slope(activation: Activation, a: jax.Array) -> tuple[jax.Array, jax.Array]:
    """f(a) and f'(a)."""
    match activation:
        case "silu":
            share = _sigmoid(a)
            value = a * share
            return value, share + value * (1.0 - share)
        case "gelu_tanh":
            # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and keeps its precision in the negative tail.
            square = a * a
            share = _sigmoid(a * (_GELU_SCALE + _GELU_SCALE * _GELU_CUBIC * square))
            value = a * share
            # The cap only acts where the other factor is zero, and keeps 0 * inf out.
            capped = jnp.minimum(jnp.maximum(a, -100.0), 100.0)
            inner_slope = _GELU_SCALE + 3 * _GELU_SCALE * _GELU_CUBIC * (capped * capped)
            return value, share * (1.0 + (capped * inner_slope) * (1.0 - share))
        case "gelu_exact":
            density = jnp.exp2(a * a * (-0.5 * _LOG2_E)) * (1 / math.sqrt(2 * math.pi))
            tail = density * _mills_ratio(jnp.abs(a))
            share = jnp.where(a < 0, tail, 1.0 - tail)
            return a * share, share + a * density
        case "relu2":
            positive = jnp.maximum(a, 0.0)
            return positive * positive, 2.0 * positive
        case "sigmoid":
            share = _sigmoid(a)
            return share, share * (1.0 - share)


def gated(activation: Gating, gate: jax.Array, up: jax.Array) -> jax.Array:
    """h = f(gate) * up."""
    return gated_gradients(activation, gate, up, 0.0)[2]


def gated_gradients(
    activation: Gating, gate: jax.Array, up: Any, dh: jax.Array | float
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """(dgate, dup, h) for h = f(gate) * up."""
    if isinstance(activation, Clamped):
        limit, alpha = activation
        # Selected first, the comparisons' results need not wait in registers, which would spill.
        to_gate, to_up = jnp.where(gate > limit, 0.0, dh), jnp.where(jnp.abs(up) > limit, 0.0, dh)
        value, slope = value_and_slope("silu", jnp.minimum(gate, limit) * alpha)
        value, factor = value * (1 / alpha), jnp.minimum(jnp.maximum(up, -limit), limit) + 1.0
        return to_gate * factor * slope, to_up * value, value * factor
    value, slope = value_and_slope(activation, gate)
    return dh * up * slope, dh * value, value * up


def saved_factor(gate: jax.Array, up: jax.Array) -> jax.Array:
    """What to keep beside h = f(gate) * up, in bfloat16's range: the gate, or where that is about zero, a tiny up."""
    return jnp.where(jnp.abs(gate) < _LEAST_GATE, up * _UP_SCALE, gate)


def gradients_from_product(
    activation: Activation, saved: jax.Array, h: jax.Array, dh: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """(dgate, dup), from h and its `saved_factor`."""
    # A tiny up has the slope of the gate that it stands in for.
    value, slope = value_and_slope(activation, saved)
    holds_up = jnp.abs(saved) < _LEAST_GATE
    known = jnp.where(holds_up, saved * (1 / _UP_SCALE), value)
    # h / known, and 0 where that has underflowed. Of the forms tried, this one spills the fewest registers.
    root = lax.rsqrt(jnp.maximum(jnp.abs(known), _LEAST_NORMAL))
    other = h * root * jnp.where(known < 0, -root, jnp.where(known > 0, root, 0.0))
    return dh * (slope * jnp.where(holds_up, known, other)), dh * jnp.where(holds_up, other, known)


def _sigmoid(a: jax.Array) -> jax.Array:
    return _reciprocal(1.0 + jnp.exp2(a * -_LOG2_E))


def _mills_ratio(a: jax.Array) -> jax.Array:
    """The normal distribution's mass above `a >= 0`, over its density at `a`. Mosaic GPU cannot lay out erf."""
    t = _reciprocal(1.0 + _MILLS_SCALE * a)
    ratio = t * _MILLS_COEFFICIENTS[-1]
    for coefficient in reversed(_MILLS_COEFFICIENTS[:-1]):
        ratio = t * (ratio + coefficient)
    return ratio


def _reciprocal(positive: jax.Array) -> jax.Array:
    # A GPU has an instruction for the reciprocal root, while an exact division takes a dozen and a branch.
    root = lax.rsqrt(positive)
    return root * root
