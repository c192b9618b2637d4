"""`tiled_gated_mlp`, which saves x alone."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.typing import ArrayLike

from pallas_kernels.activations import Activation
from pallas_kernels.dispatch import Implementation
from pallas_kernels.ops import checks
from pallas_kernels.ops.mlp import arguments, block
from pallas_kernels.ops.mlp.arguments import Weights
from pallas_kernels.ops.mlp.low_rank import NO_TERMS
from pallas_kernels.ops.mlp.products import KernelLayout
from pallas_kernels.ops.mlp.strategy import MlpStrategy, choose_strategy
from pallas_kernels.ops.tiling import loop
from pallas_kernels.ops.tiling.sums import finish_sums, start_sums
from pallas_kernels.ops.wanted import Wanted
from pallas_kernels.varying import vary_together

# A narrow MLP takes more tokens a tile than a wide one, until one `[tokens, intermediate]` array is this large.
_TILE_BYTES = 128 * 2**20


def tiled_gated_mlp(
    x: ArrayLike,
    gate_kernel: ArrayLike,
    up_kernel: ArrayLike,
    down_kernel: ArrayLike,
    *,
    gate_bias: ArrayLike | None = None,
    up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    activation: Activation = "silu",
    kernel_layout: KernelLayout = "IO",
    num_shards: int | None = None,
    fp8: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`gated_mlp` a tile of tokens at a time, so that its scratch memory does not grow with the token count.

    Only `x` is saved. The backward pass recomputes gate and up, which makes eleven matrix products in place of nine,
    and sums the weights' gradients over the tiles in float32.

    Args:
      x: `[..., hidden]`. All leading axes count as tokens.
      gate_kernel: `[hidden, intermediate]`.
      up_kernel: `[hidden, intermediate]`.
      down_kernel: `[intermediate, out]`.
      gate_bias: `[intermediate]`.
      up_bias: `[intermediate]`.
      down_bias: `[out]`.
      activation: "silu" for SwiGLU; "gelu_tanh" or "gelu_exact" for GeGLU.
      kernel_layout: "IO" as above, or "OI" for kernels in PyTorch's `[out, in]` order. Neither is copied.
      num_shards: How many tiles to cut each device's tokens into, at most. None picks tiles that fill the GPU.
      fp8: Run all eleven products in FP8.
      implementation: "mosaic", "xla", or None for the kernel wherever it can run.

    Returns:
      `[..., out]`.
    """
    x = arguments.check_features("x", x)
    given = gate_kernel, up_kernel, down_kernel, gate_bias, up_bias, down_bias
    weights = arguments.check_weights(x, given, kernel_layout)
    checks.require_activation(activation)
    loop.check_num_shards(num_shards)
    options = {"activation": activation, "layout": kernel_layout, "implementation": implementation}
    return arguments.run_sharded("tiled_gated_mlp", _local, x, weights, num_shards=num_shards, fp8=bool(fp8), **options)


def _local(
    x: jax.Array,
    *arrays: Any,
    activation: Activation,
    layout: KernelLayout,
    num_shards: int | None,
    fp8: bool,
    implementation: Implementation | None,
) -> jax.Array:
    tokens, weights = vary_together((arguments.as_matrix(x), Weights(*arrays)))
    row_bytes = max(1, weights.gate_kernel.shape[layout.index("O")]) * x.dtype.itemsize
    at_most = max(1, _TILE_BYTES // row_bytes // loop.EFFICIENT_TOKENS) * loop.EFFICIENT_TOKENS
    size = loop.tile_size(len(tokens), num_shards, at_most)
    how = choose_strategy("tiled_gated_mlp", tokens, weights, activation, layout, implementation, size, fp8=fp8)
    y = _compiled(how, loop.round_up(size, how.token_multiple), tokens, weights)
    return y.reshape(*x.shape[:-1], y.shape[-1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _tiled_gated_mlp(how: MlpStrategy, size: int, x: jax.Array, weights: Weights) -> jax.Array:
    weights = block.for_products(how, weights, x.dtype)

    def step(tile: jax.Array, _: None) -> tuple[jax.Array, None]:
        return block.forward(how, block.operand(how, how.pad(tile)), weights)[0][: len(tile)], None

    return loop.over_tiles(step, x, None, size)[0]


def _forward(how: MlpStrategy, size: int, *primals: Any) -> tuple[jax.Array, Any]:
    x, weights = custom_vjp_primal_tree_values(primals)
    return _tiled_gated_mlp(how, size, x, weights), (x, weights, Wanted.of([primals[0], *primals[1]]))


def _backward(how: MlpStrategy, size: int, saved: Any, dy: Any) -> tuple[jax.Array | None, Weights]:
    if isinstance(dy, SymbolicZero):
        return block.as_cotangents({})[:2]
    x, weights, flags = saved
    wanted = block.gradient_dtypes(flags)
    trained = {name: getattr(weights, name) for name in wanted if name != "x"}
    # Its barrier also stops XLA from keeping the forward pass's gate and up for any tile that is outside the loop.
    zeros, (x, dy) = start_sums(trained, (x, dy))
    weights = block.for_products(how, weights, x.dtype)
    # A single tile has nothing to sum, and needs no float32 copies.
    sums = None if len(x) <= size else zeros

    def step(tiles: tuple[jax.Array, jax.Array], sums: Any) -> tuple[jax.Array | None, Any]:
        x_tile, dy_tile = (block.operand(how, how.pad(tile)) for tile in tiles)
        inner = block.inner_from_input(how, x_tile, dy_tile, weights, wanted)
        dtypes = wanted | jax.tree.map(lambda array: array.dtype, sums or {})
        gradients = block.gradients(how, x_tile, inner, dy_tile, weights, NO_TERMS, dtypes)
        dx_tile = gradients.pop("x")[: len(tiles[0])] if "x" in wanted else None
        return dx_tile, gradients if sums is None else jax.tree.map(jnp.add, sums, gradients)

    dx, sums = loop.over_tiles(step, (x, dy), sums, size)
    gradients, dx = finish_sums(sums, trained, dx)
    return dx, block.as_cotangents(gradients)[1]


_tiled_gated_mlp.defvjp(_forward, _backward, symbolic_zeros=True)
# Equal layers of a model, and repeated eager calls, then share one trace.
_compiled = jax.jit(_tiled_gated_mlp, static_argnums=(0, 1))
