"""FP8's roundings, emulated in the arrays' own dtype."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from reference.loss import naive_cross_entropy
from reference.mlp import ACTIVATIONS


def rounded(x: jax.Array, axes: Any = -1) -> jax.Array:
    """To E4M3, under the least power of two that brings the largest magnitude along `axes` down to 448."""
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    mantissa, exponent = jnp.frexp(jnp.abs(wide).max(axes, keepdims=True, initial=0))
    scale = jnp.ldexp(jnp.ones_like(mantissa), exponent - jnp.where(mantissa > 0.875, 8, 9))
    # A GPU's division is approximate, even by a power of two.
    inverse = jnp.ldexp(jnp.ones_like(mantissa), jnp.where(mantissa > 0.875, 8, 9) - exponent)
    # On a GPU, XLA would otherwise drop the cast.
    return (lax.optimization_barrier((wide * inverse).astype(jnp.float8_e4m3fn)).astype(wide.dtype) * scale).astype(
        x.dtype
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def dot_general(lhs: jax.Array, rhs: jax.Array, numbers: Any) -> jax.Array:
    """The weight's gradient rounds one operand again, which shows only where that underflows. That is left out."""
    (lhs_summed, rhs_summed), _ = numbers
    return lax.dot_general(rounded(lhs, lhs_summed), rounded(rhs, rhs_summed), numbers)


def _backward(numbers: Any, operands: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    (lhs, rhs), ((lhs_summed, rhs_summed), (_, rhs_batch)) = operands, numbers
    free = tuple(axis for axis in range(rhs.ndim) if axis not in (*rhs_summed, *rhs_batch))
    product = functools.partial(lax.dot_general, dimension_numbers=numbers)
    _, pullback = jax.vjp(product, rounded(lhs, lhs_summed), rounded(rhs, free))
    return pullback(rounded(dy, tuple(range(dy.ndim - len(free), dy.ndim))))


dot_general.defvjp(lambda lhs, rhs, numbers: (dot_general(lhs, rhs, numbers), (lhs, rhs)), _backward)


def gated_mlp_step(
    x: jax.Array,
    gate_kernel: jax.Array,
    up_kernel: jax.Array,
    down_kernel: jax.Array,
    dy: jax.Array,
    activation: str,
    save_product: bool = True,
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """The output and the four gradients, for float32 matrices."""

    def between(values: jax.Array) -> jax.Array:
        return rounded(lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7))

    def gated(gate: jax.Array, up: jax.Array) -> jax.Array:
        return ACTIVATIONS[activation](gate) * up

    x, dy = rounded(x), rounded(dy)
    gate, up = x @ rounded(gate_kernel, 0), x @ rounded(up_kernel, 0)
    y = between(gated(gate, up)) @ rounded(down_kernel, 0)
    h, pullback = jax.vjp(gated, *((gate, up) if save_product else (between(gate), between(up))))
    dh, derivatives = dy @ rounded(down_kernel).T, pullback(jnp.ones_like(h))
    dgate, dup = (between(dh * (between(each) if save_product else each)) for each in derivatives)
    dx = dgate @ rounded(gate_kernel).T + dup @ rounded(up_kernel).T
    return y, (dx, x.T @ dgate, x.T @ dup, between(h).T @ dy)


def linear_cross_entropy_step(
    x: jax.Array, weight: jax.Array, labels: jax.Array, bias: jax.Array, cotangent: jax.Array, **options: Any
) -> tuple[dict[str, jax.Array], tuple[jax.Array, ...]]:
    """`naive_cross_entropy`'s results and the three gradients, in float32. The weight is `[vocabulary, hidden]`."""
    tokens, table = rounded(x), rounded(weight, (0, 1))
    loud = jnp.argsort(-jnp.abs(x * (labels >= 0)[:, None]).sum(axis=0))[:64]
    corrections = tokens[:, loud] @ rounded(weight - table)[:, loud].T + rounded(x - tokens)[:, loud] @ table[:, loud].T
    logits = tokens @ table.T + corrections + bias
    found = naive_cross_entropy(logits, labels, **options)
    whole = jax.grad(lambda z: (naive_cross_entropy(z, labels, **options)["loss"] * cotangent).sum())(logits)
    even = jnp.zeros_like(whole) if options.get("softcap") else _smoothing_term(logits, labels, cotangent, options)
    target = jnp.abs(jnp.take_along_axis(whole - even, jnp.maximum(labels, 0)[:, None], axis=1))
    ratios = jnp.where(target == 0, 0, (whole - even) / target)
    _, exponent = jnp.frexp(jnp.abs(ratios).max(axis=1, keepdims=True))
    ratios = lax.optimization_barrier(jnp.ldexp(ratios, 15 - exponent).astype(jnp.float8_e5m2)).astype(x.dtype)
    ratios = jnp.ldexp(ratios, exponent - 15)
    dx, dweight = (ratios @ table) * target + even @ weight, ratios.T @ rounded(x * target, (0, 1)) + even.T @ x
    return found, (dx, dweight, (ratios * target + even).sum(axis=0))


def _smoothing_term(logits: jax.Array, labels: jax.Array, cotangent: jax.Array, options: dict[str, Any]) -> jax.Array:
    """The part of the logits' gradient that is the same for all classes but for their weights. It is not rounded."""
    classes, kept = logits.shape[1], labels >= 0
    scale = options.get("logit_scale", 1.0) / options.get("temperature", 1.0)
    weights = jnp.asarray(options.get("ce_weight", jnp.ones(classes)))
    per_token = kept * cotangent * options.get("token_weights", 1.0) * scale
    if options.get("use_token_scaling"):
        per_token *= jax.nn.softmax(logits * scale)[jnp.arange(len(labels)), labels]
    if options.get("reduction", "mean") == "mean":
        per_token /= (weights[labels] * kept).sum()
    return -options.get("label_smoothing", 0.0) / classes * per_token[:, None] * weights[None]
