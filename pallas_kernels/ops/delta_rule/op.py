"""`gated_delta_rule`: its arguments, its share of the work on one device, and the kernels' `custom_vjp`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jax.typing import ArrayLike

from pallas_kernels import dispatch
from pallas_kernels.delta_rule import RuleInputs, RuleOptions
from pallas_kernels.dispatch import Implementation
from pallas_kernels.mosaic import delta_rule as kernels
from pallas_kernels.ops import checks
from pallas_kernels.ops.attention.arguments import int32_ids
from pallas_kernels.ops.attention.dot_product import own_key_heads
from pallas_kernels.ops.checks import finite_number
from pallas_kernels.ops.context import HeadExchange
from pallas_kernels.ops.delta_rule import xla_path
from pallas_kernels.ops.loss.options import MeshAxes
from pallas_kernels.ops.precision import common_dtype
from pallas_kernels.ops.wanted import Wanted, unless_zero
from pallas_kernels.sharding import run_on_shards
from pallas_kernels.sharding.call import Axes
from pallas_kernels.varying import vary, vary_together, varying_axes

_NAME = "gated_delta_rule"


def gated_delta_rule(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    log_decay: ArrayLike,
    beta: ArrayLike,
    *,
    scale: float | None = None,
    normalize: bool = True,
    segment_ids: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    return_state: bool = False,
    context_axis: MeshAxes = None,
    implementation: Implementation | None = None,
) -> Any:
    """Linear attention whose state decays, and learns from each token what it does not yet recall.

    For each value head and each token in turn, with a state `S` of `[key size, value size]`:

        S = exp(log_decay) * S
        S = S + outer(key, beta * (value - key @ S))
        output = scale * query @ S

    Args:
      query: `[..., length, key heads, key size]`.
      key: Like `query`.
      value: `[..., length, value heads, value size]`. Consecutive groups of value heads share one key head.
      log_decay: `[..., length, value heads]`, at most 0. Pass it in float32.
      beta: Like `log_decay`, usually from 0 to 1.
      scale: By default, `key size ** -0.5`.
      normalize: First divide each query and key by `sqrt(sum of squares + 1e-6)`.
      segment_ids: Integers, `[..., length]`. The state starts from zero wherever the id changes. A negative id is
        padding, which gives 0 and leaves the state and the document as they are.
      initial_state: `[..., value heads, key size, value size]`, for each row's first document. By default, zeros.
      return_state: Also return the state after the last token, in float32.
      context_axis: As in `dot_product_attention`. Both states are whole on each of those devices.
      implementation: "mosaic", "portable", "xla", or None for the kernels wherever they can run.

    Returns:
      The output, shaped like `value`, in the common dtype of the three arrays; or `(output, state)`.
    """
    for name, flag in {"normalize": normalize, "return_state": return_state}.items():
        checks.require_choice(name, flag, (True, False))
    query, key, value = _checked_arrays(query, key, value)
    gates = [checks.float_array(name, gate) for name, gate in {"log_decay": log_decay, "beta": beta}.items()]
    for name, gate in zip(("log_decay", "beta"), gates, strict=True):
        checks.require_shape(name, gate, value.shape[:-1], "one number for each token and value head")
    if initial_state is not None:
        initial_state = checks.float_array("initial_state", initial_state).astype(jnp.float32)
        shape = (*value.shape[:-3], value.shape[-2], key.shape[-1], value.shape[-1])
        checks.require_shape("initial_state", initial_state, shape, "[..., value heads, key size, value size]")
    ids, id_fits = (None, None) if segment_ids is None else int32_ids("segment_ids", segment_ids)
    if ids is not None:
        checks.require_shape("segment_ids", ids, query.shape[:-2], "one id for each token of query")
    scale = max(key.shape[-1], 1) ** -0.5 if scale is None else finite_number("scale", scale)
    output, state = run_on_shards(
        _NAME,
        _local,
        "... l m k, ... l m k, ... l n v, ... l n, ... l n, ... n k v, ... l -> ... l n v, ... n k v",
        *(query, key, value, *(gate.astype(jnp.float32) for gate in gates), initial_state, ids),
        whole="k v",
        named={"n": "head_axes", "l": "context_axis"},
        follows={"m": "n"},
        context_axis=context_axis,
        group=value.shape[-2] // max(key.shape[-2], 1),
        options=RuleOptions(scale, bool(normalize)),
        implementation=implementation,
    )
    output = output if id_fits is None else jnp.where(id_fits[..., None, None], output, jnp.nan)
    return (output, state) if return_state else output


def _checked_arrays(*given: ArrayLike) -> list[jax.Array]:
    query, key, value = arrays = list(map(checks.float_array, ("query", "key", "value"), given))
    if query.ndim < 3:
        raise ValueError(f"query has shape {query.shape}; it must be [..., length, key heads, key size].")
    checks.require_shape("key", key, query.shape, "the shape of query")
    if value.shape[:-2] != key.shape[:-2] or (value.shape[-2] % key.shape[-2] if key.shape[-2] else value.shape[-2]):
        raise ValueError(
            f"value has shape {value.shape} and key {key.shape}; both must be [..., length, heads, head size], with "
            "the same tokens, and the value heads a multiple of the key heads."
        )
    return [array.astype(common_dtype(query.dtype, key.dtype, value.dtype)) for array in arrays]


def _local(
    *arrays: Any, group: int, head_axes: Axes | None = None, context_axis: MeshAxes, **settings: Any
) -> tuple[jax.Array, jax.Array]:
    query, key, value, log_decay, beta, state, ids = vary_together(arrays)
    heads = value.shape[-2]
    if head_axes and heads < group * key.shape[-2]:
        query, key = (own_key_heads(array, heads, group, head_axes) for array in (query, key))
    exchange = HeadExchange.over(context_axis if value.size and key.size else None, heads, _NAME)
    gates = (exchange.to_heads(gate[..., None])[..., 0] for gate in (log_decay, beta))
    state = None if state is None else exchange.own_heads(state, -3)
    output, state = _on_whole_rows(
        *map(exchange.to_heads, (query, key, value)), *gates, state, exchange.all_tokens(ids), **settings
    )
    return exchange.to_tokens(output), exchange.all_heads(state, -3)


def _on_whole_rows(
    *arrays: Any, options: RuleOptions, implementation: Implementation | None
) -> tuple[jax.Array, jax.Array]:
    query, key, value, log_decay, beta, state, ids = arrays
    leading, heads = value.shape[:-3], value.shape[-2]
    starts = is_token = None
    if ids is not None:
        starts, is_token = _document_starts(ids), ids >= 0
        log_decay, beta = (jnp.where(is_token[..., None], gate, 0) for gate in (log_decay, beta))
    inputs = RuleInputs(query, key, value, log_decay, beta, state, starts, is_token)
    inputs = jax.tree.map(lambda array: array.reshape(math.prod(leading), *array.shape[len(leading) :]), inputs)
    chosen = dispatch.choose(_NAME, implementation, value, needs_hopper=True, obstacle=kernels.obstacle(inputs))
    if not value.size or not key.size:
        zeros = jnp.zeros((*leading, heads, key.shape[-1], value.shape[-1]), jnp.float32)
        return jnp.zeros_like(value), vary(zeros, varying_axes(value)) if state is None else state
    return jax.tree.map(lambda array: array.reshape(*leading, *array.shape[1:]), _PATHS[chosen](inputs, options))


def _document_starts(ids: jax.Array) -> jax.Array:
    """Where a token's id is not that of the token before it, padding aside."""
    places = jnp.where(ids >= 0, lax.broadcasted_iota(jnp.int32, ids.shape, ids.ndim - 1), -1)
    before = jnp.roll(lax.cummax(places, ids.ndim - 1), 1, axis=-1).at[..., :1].set(-1)
    return (ids >= 0) & (before >= 0) & (ids != jnp.take_along_axis(ids, before, axis=-1))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _on_kernels(inputs: RuleInputs, options: RuleOptions) -> tuple[jax.Array, jax.Array]:
    return kernels.forward(inputs, options, save=False)[:2]


def _forward(primals: Any, options: RuleOptions) -> tuple[Any, Any]:
    inputs = custom_vjp_primal_tree_values(primals)
    output, state, saved = kernels.forward(inputs, options, save=True)
    return (output, state), (Wanted.of(primals), saved)


def _backward(options: RuleOptions, residuals: Any, cotangents: Any) -> tuple[RuleInputs]:
    (wanted, saved), (d_output, d_state) = residuals, map(unless_zero, cotangents)
    if d_output is None:
        d_output = vary(jnp.zeros(cotangents[0].shape, cotangents[0].dtype), varying_axes(saved))
    packed = RuleInputs._make(wanted.input_dtypes).starts is not None
    return (RuleInputs._make(wanted.cast(*kernels.backward(saved, options, packed, d_output, d_state))),)


_on_kernels.defvjp(_forward, _backward, symbolic_zeros=True)
# Equal layers of a model, and repeated eager calls, then share one trace.
_PATHS = {"mosaic": jax.jit(_on_kernels, static_argnums=1), "xla": jax.jit(xla_path.run, static_argnums=1)}
