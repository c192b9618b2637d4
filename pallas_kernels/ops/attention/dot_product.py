"""Scaled dot-product attention, with windows, packed documents, a softcap and sinks."""

import math
from typing import get_args

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels.ops import checks
from pallas_kernels.ops.attention import arguments, paths
from pallas_kernels.ops.attention.arguments import WindowSize
from pallas_kernels.ops.attention.paths import OP, AttentionImplementation
from pallas_kernels.ops.context import HeadExchange
from pallas_kernels.ops.loss.options import MeshAxes, mesh_axes
from pallas_kernels.scores import Scores
from pallas_kernels.sharding import run_on_shards
from pallas_kernels.sharding.call import Axes
from pallas_kernels.varying import vary_together


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    local_window_size: WindowSize | None = None,
    segment_ids: ArrayLike | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    deterministic: bool = False,
    context_axis: MeshAxes = None,
    implementation: AttentionImplementation | None = None,
) -> jax.Array:
    """`softmax(scale * query . key) value` over the keys that each query sees, without storing the scores.

    The result is shaped like `query` with the head size of `value`, in the common dtype of the three arrays. A query
    that sees no key gives 0.

    Args:
      query: `[..., length, heads, head size]`.
      key: `[..., key length, key heads, head size]`. Consecutive groups of query heads share one key head.
      value: Like `key`, with a head size of its own.
      scale: By default, the keys' `head size ** -0.5`.
      is_causal: Query i sees only the keys j <= i, also where the lengths differ.
      local_window_size: With `(left, right)`, query i sees only `i - left <= j <= i + right`; None leaves a side
        open. One integer stands for both. transformers' `sliding_window=W` is `(W - 1, 0)`.
      segment_ids: Integers, `[..., length]`. A query sees only the keys that have its id. A negative id is padding.
      softcap: Each scaled score s becomes `softcap * tanh(s / softcap)`.
      sinks: `[heads]`: a logit that joins each softmax of its head, neither scaled nor capped, and has no value.
      deterministic: The gradients have the same bits on every run. This only rules out cuDNN.
      context_axis: Inside `shard_map`, the mesh axes that split the length. Elsewhere the arrays' shardings say so.
      implementation: "mosaic", "portable", "cudnn", "xla", or None for the fastest.
    """
    checks.require_choice("implementation", implementation, (None, *get_args(AttentionImplementation)))
    checks.require_choice("deterministic", deterministic, (True, False))
    query, key, value = arguments.checked_arrays(query, key, value)
    ids, id_fits = None, None
    if segment_ids is not None:
        ids, id_fits = arguments.int32_ids("segment_ids", segment_ids)
        arguments.require_one_id_a_token(ids, query, key)
    is_self_attention = query.shape[-3] == key.shape[-3]
    keys = "... q m" if is_self_attention else "... k m"
    parts = lax.axis_size(mesh_axes("context_axis", context_axis))
    output = run_on_shards(
        OP,
        _local,
        f"... q n d, {keys} d, {keys} v, ... q, n -> ... q n v",
        *(query, key, value, ids, arguments.checked_sinks(sinks, query)),
        whole="d v" if is_self_attention else "q d v",
        named={"n": "head_axes", "q": "context_axis"},
        follows={"m": "n"},
        context_axis=context_axis,
        group=query.shape[-2] // max(key.shape[-2], 1),
        scores=arguments.checked_scores(query, key, scale, is_causal, local_window_size, softcap, parts),
        deterministic=bool(deterministic),
        implementation=implementation,
    )
    return output if id_fits is None else jnp.where(id_fits[..., None, None], output, jnp.nan)


def _local(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segment_ids: jax.Array | None,
    sinks: jax.Array | None,
    *,
    group: int,
    head_axes: Axes | None = None,
    context_axis: MeshAxes,
    scores: Scores,
    deterministic: bool,
    implementation: AttentionImplementation | None,
) -> jax.Array:
    heads, leading = query.shape[-2], query.shape[:-3]
    # Keys without features still give scores, of 0.
    query, key = (paths.at_least_as_wide(x, 1) for x in (query, key))
    query, key, value, segment_ids, sinks = vary_together((query, key, value, segment_ids, sinks))
    if head_axes and heads < group * key.shape[-2]:
        key, value = (own_key_heads(array, heads, group, head_axes) for array in (key, value))
    exchange = HeadExchange.over(context_axis if query.size and value.size else None, heads, OP)
    query, key, value = (exchange.to_heads(x.reshape(math.prod(leading), *x.shape[-3:])) for x in (query, key, value))
    segment_ids = exchange.all_tokens(segment_ids)
    segment_ids = None if segment_ids is None else segment_ids.reshape(query.shape[:2])
    sinks = None if sinks is None else exchange.own_heads(sinks, 0)
    with jax.named_scope(OP):
        output = paths.attend(query, key, value, segment_ids, sinks, scores, deterministic, implementation)
    output = exchange.to_tokens(output)
    return output.reshape(*leading, *output.shape[1:])


def own_key_heads(shared: jax.Array, heads: int, group: int, head_axes: Axes) -> jax.Array:
    """The key heads of this device's `heads` query heads, out of those that it shares with other devices."""
    own_group = math.gcd(heads, group)
    first = lax.axis_index(head_axes) * heads
    chosen = [(first + head) // group % shared.shape[-2] for head in range(0, heads, own_group)]
    # Slices, since the gradient of a gather adds in no fixed order.
    return jnp.concatenate([lax.dynamic_slice_in_dim(shared, index, 1, axis=-2) for index in chosen], axis=-2)
