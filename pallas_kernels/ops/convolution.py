"""The short causal convolution of linear attention and state-space layers."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal
from jax.typing import ArrayLike

from pallas_kernels import activations, dispatch
from pallas_kernels.activations import Activation
from pallas_kernels.dispatch import Implementation
from pallas_kernels.mosaic.rows import convolution as kernels
from pallas_kernels.mosaic.rows import merging_vmap, total
from pallas_kernels.ops import checks
from pallas_kernels.ops.attention.arguments import int32_ids
from pallas_kernels.ops.wanted import Wanted, unless_zero, values_of
from pallas_kernels.sharding import run_on_shards
from pallas_kernels.varying import vary_together

_OP = "causal_conv1d"


def causal_conv1d(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: Literal["silu"] | None = None,
    segment_ids: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`activation(bias + sum(kernel[-1 - k] * x[t - k] for k in range(width)))` for each token t and channel.

    Tokens before the start count as zero. The result is computed in float32 and rounded once, to the dtype of `x`.
    Only the inputs are saved for the backward pass, whose gradients have the same bits on every run. The leading axes
    and the channels may be sharded; a split length is gathered.

    Args:
      x: `[..., length, channels]`.
      kernel: `[width, channels]`, with the newest token's weight last. From the weight of a depthwise
        `torch.nn.Conv1d`, that is `weight[:, 0].T`.
      bias: `[channels]`, or None.
      activation: "silu", or None for none.
      segment_ids: Integers, `[..., length]`. Each unbroken run of one id is convolved as if it were alone. A negative
        id is padding: its result and gradient are 0, and its values affect nothing, even if they are NaN.
      implementation: "mosaic", "portable", "xla", or None for the kernel where it runs, which is up to a width of 4.
    """
    checks.require_choice("activation", activation, (None, "silu"))
    x, kernel = checks.float_array("x", x), checks.float_array("kernel", kernel)
    if x.ndim < 2:
        raise ValueError(f"x has shape {x.shape}; it must be [..., length, channels].")
    if kernel.shape[1:] != x.shape[-1:] or not len(kernel):
        raise ValueError(
            f"kernel has shape {kernel.shape}; it must be [width, {x.shape[-1]}], with the channels of x last and a "
            "width of at least 1."
        )
    if bias is not None:
        bias = checks.float_array("bias", bias)
        checks.require_shape("bias", bias, x.shape[-1:], "the last axis of x")
    ids, id_fits = None, None
    if segment_ids is not None:
        ids, id_fits = int32_ids("segment_ids", segment_ids)
        checks.require_shape("segment_ids", ids, x.shape[:-1], "one id for each token of x")
    y = run_on_shards(
        _OP,
        _local,
        "... t c, _ c, c, ... t -> ... t c",
        *(x, kernel, bias, ids),
        whole="t",
        activation=activation,
        implementation=implementation,
    )
    return y if id_fits is None else jnp.where(id_fits[..., None], y, jnp.nan)


def _local(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    segment_ids: jax.Array | None,
    *,
    activation: Activation | None,
    implementation: Implementation | None,
) -> jax.Array:
    obstacle, xla_wins = kernels.obstacle(x.shape, len(kernel)), kernels.slower_than_xla(x.shape[-1])
    chosen = dispatch.choose(_OP, implementation, x, obstacle=obstacle, xla_wins=xla_wins)
    return _convolve(activation, chosen if x.size else "xla", *vary_together((x, kernel, bias, segment_ids)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _values(
    activation: Activation | None,
    implementation: Implementation,
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    segment_ids: jax.Array | None,
) -> jax.Array:
    if implementation == "mosaic":
        run = merging_vmap(lambda per_token, weights: kernels.forward(*per_token, *weights, activation=activation))
        return run(_as_rows(segment_ids, x), (kernel, bias)).reshape(x.shape)
    positions = _positions(segment_ids, x.shape[:-1], len(kernel) - 1)[..., None]
    y = _weighted_taps(positions, *_widened(x, kernel, bias))
    y = y if activation is None else activations.activate(activation, y)
    return jnp.where(positions >= 0, y, 0.0).astype(x.dtype)


def _forward(activation: Activation | None, implementation: Implementation, *primals: CustomVJPPrimal | None) -> tuple:
    inputs = values_of(primals)
    return _convolve(activation, implementation, *inputs), (inputs, Wanted.of(primals[:3]))


def _backward(activation: Activation | None, implementation: Implementation, residuals: tuple, dy: jax.Array) -> tuple:
    inputs, wanted = residuals
    flags = tuple(dtype is not None for dtype in wanted.dtypes)
    if unless_zero(dy) is None or not any(flags):
        return None, None, None, None
    return *wanted.cast(*_gradients(activation, implementation, flags, *inputs, dy)), None


_convolve = jax.custom_vjp(lambda *arguments: _values(*arguments), nondiff_argnums=(0, 1))
_convolve.defvjp(_forward, _backward, symbolic_zeros=True)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _gradients(
    activation: Activation | None,
    implementation: Implementation,
    wanted: tuple[bool, ...],
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    segment_ids: jax.Array | None,
    dy: jax.Array,
) -> tuple[jax.Array | None, ...]:
    """The gradient of x, and the float32 ones of the kernel and the bias; each None unless wanted."""
    if implementation == "mosaic":

        def run(per_token: Any, weights: Any) -> tuple[jax.Array | None, ...]:
            return kernels.backward(*per_token, *weights, activation=activation, wanted=wanted)

        # Under vmap each example has sums of its own, so their rows cannot be merged.
        dx, *sums = (run if any(wanted[1:]) else merging_vmap(run))(_as_rows(segment_ids, x, dy), (kernel, bias))
        return None if dx is None else dx.reshape(x.shape), *sums
    positions = _positions(segment_ids, x.shape[:-1], len(kernel) - 1)[..., None]
    z, pullback = jax.vjp(functools.partial(_weighted_taps, positions), *_widened(x, kernel, bias))
    dz = dy.astype(jnp.float32) * (1.0 if activation is None else activations.value_and_slope(activation, z)[1])
    dx, *sums = pullback(jnp.where(positions >= 0, dz, 0.0))
    pairs = zip((dx.astype(x.dtype), *sums), wanted, strict=True)
    return tuple(gradient if is_wanted else None for gradient, is_wanted in pairs)


def _positions(segment_ids: jax.Array | None, shape: tuple[int, ...], cap: int) -> jax.Array:
    """How many tokens of its run come before each token, exactly up to `cap`; -1 for padding."""
    index = lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
    if segment_ids is None:
        return index
    starts = jnp.where(segment_ids != _delayed(segment_ids, 1, axis=-1), index, 0)
    # A short window is one fusion, where a running maximum over the length would be several.
    leading = len(shape) - 1
    window, padding = (1,) * leading + (cap + 1,), ((0, 0),) * leading + ((cap, 0),)
    latest_start = lax.reduce_window(starts, 0, lax.max, window, (1,) * len(shape), padding)
    return jnp.where(segment_ids < 0, -1, jnp.minimum(index - latest_start, cap))


def _as_rows(segment_ids: jax.Array | None, *arrays: jax.Array) -> list[jax.Array]:
    """`arrays` as matrices of tokens, then the tokens' positions."""
    positions = _positions(segment_ids, arrays[0].shape[:-1], kernels.FARTHEST_POSITION)
    return [*(lax.collapse(array, 0, -1) for array in arrays), positions.ravel()]


def _weighted_taps(positions: jax.Array, x: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
    taps = (jnp.where(positions >= age, _delayed(x, age, axis=-2), 0.0) for age in range(len(kernel)))
    z = total(tap * lax.broadcast_to_rank(weight, x.ndim) for tap, weight in zip(taps, kernel[::-1], strict=True))
    return z if bias is None else z + lax.broadcast_to_rank(bias, x.ndim)


def _delayed(array: jax.Array, count: int, axis: int) -> jax.Array:
    """`array` moved `count` places along `axis`, with zeros coming in."""
    padding = [(count, -count, 0) if a == axis % array.ndim else (0, 0, 0) for a in range(array.ndim)]
    return lax.pad(array, jnp.zeros((), array.dtype), padding)


def _widened(*arrays: jax.Array | None) -> Any:
    return jax.tree.map(lambda array: array.astype(jnp.float32), arrays)
