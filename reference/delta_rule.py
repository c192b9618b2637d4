"""The gated delta rule, a token at a time."""

import jax
import jax.numpy as jnp
from jax import lax


def gated_delta_rule(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    log_decay: jax.Array,
    beta: jax.Array,
    initial_state: jax.Array | None = None,
    *,
    scale: float | None = None,
    normalize: bool = True,
    segment_ids: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The output and the last state, for `[batch, length, ...]`. Matmuls take operands in the dtype of `value`."""
    (batch, length, heads, size), dtype = value.shape, value.dtype
    wide = jnp.promote_types(dtype, jnp.float32)

    def matmul(rule: str, *operands: jax.Array) -> jax.Array:
        # On a GPU, XLA would drop a pair of casts.
        rounded = lax.optimization_barrier([operand.astype(dtype) for operand in operands])
        return jnp.einsum(rule, *(operand.astype(wide) for operand in rounded))

    def per_value_head(vectors: jax.Array) -> jax.Array:
        vectors = jnp.repeat(vectors.astype(wide), heads // vectors.shape[2], axis=2)
        return vectors / jnp.sqrt((vectors**2).sum(-1, keepdims=True) + 1e-6) if normalize else vectors

    def one_token(carry: tuple[jax.Array, jax.Array], token: tuple[jax.Array, ...]) -> tuple[tuple, jax.Array]:
        (before, document), (q, k, v, g, b, id_) = carry, token
        goes_on = ((document < 0) | (document == id_))[:, None, None, None]
        state = jnp.where(goes_on, before, 0) * jnp.exp(g.astype(wide))[..., None, None]
        state += matmul(
            "bhk,bhv->bhkv", k, b.astype(wide)[..., None] * (v.astype(wide) - matmul("bhk,bhkv->bhv", k, state))
        )
        output = matmul("bhk,bhkv->bhv", q, state) * (key.shape[-1] ** -0.5 if scale is None else scale)
        counts = (id_ >= 0)[:, None, None]
        carry = jnp.where(counts[..., None], state, before), jnp.where(id_ >= 0, id_, document)
        return carry, jnp.where(counts, output, 0).astype(dtype)

    ids = jnp.zeros((batch, length), jnp.int32) if segment_ids is None else jnp.asarray(segment_ids, jnp.int32)
    first = (
        jnp.zeros((batch, heads, key.shape[-1], size), wide) if initial_state is None else initial_state.astype(wide)
    )
    tokens = tuple(
        each.swapaxes(0, 1) for each in (per_value_head(query), per_value_head(key), value, log_decay, beta, ids)
    )
    # Differentiated, it then keeps one state a token, not five.
    (state, _), output = lax.scan(jax.checkpoint(one_token), (first, jnp.full(batch, -1, jnp.int32)), tokens)
    return output.swapaxes(0, 1), state
