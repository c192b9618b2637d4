"""`tiled_gated_mlp`, which saves x alone."""

import functools
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.typing import ArrayLike

from pallas_kernels.activations import Activation
from pallas_kernels.dispatch import Implementation
from pallas_kernels.fp8_scales import dense
from pallas_kernels.ops.linear import matmuls
from pallas_kernels.ops.linear.op import as_matrix
from pallas_kernels.ops.linear.weight import KernelLayout, Weight, checked_features, in_turn, run_with_weights
from pallas_kernels.ops.mlp import block
from pallas_kernels.ops.mlp.arguments import SHARDING, MlpOptions, MlpWeights, checked_weights
from pallas_kernels.ops.mlp.strategy import MlpStrategy, choose_strategy
from pallas_kernels.ops.tiling import loop
from pallas_kernels.ops.tiling.sums import finish_sums, start_sums
from pallas_kernels.ops.wanted import Wanted
from pallas_kernels.varying import vary_together

_NAME = "tiled_gated_mlp"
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

    Only `x` is saved. The backward pass recomputes gate and up, which makes eleven matmuls in place of nine,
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
      fp8: Run all eleven matmuls in FP8.
      implementation: "mosaic", "portable", "xla", or None for the kernel wherever it can run.

    Returns:
      `[..., out]`.
    """
    x, kernels = checked_features("x", x), (gate_kernel, up_kernel, down_kernel)
    weights = checked_weights(x, kernels, (gate_bias, up_bias, down_bias), kernel_layout)
    loop.check_num_shards(num_shards)
    return run_tiled_gated_mlp(x, weights, MlpOptions(activation, implementation, bool(fp8)), num_shards)


def run_tiled_gated_mlp(x: jax.Array, weights: MlpWeights, options: MlpOptions, num_shards: int | None) -> jax.Array:
    """`tiled_gated_mlp` with any kind of `Weight` whose adapter, if it has one, is the same for all tokens."""
    return run_with_weights(_NAME, _local, x, weights, **SHARDING, options=options, num_shards=num_shards)


def _local(x: jax.Array, *layers: Weight, options: MlpOptions, num_shards: int | None) -> jax.Array:
    tokens, weights = vary_together((as_matrix(x), MlpWeights._make(each.on_tokens(()) for each in layers)))
    row_bytes = max(1, weights.gate.features_out) * x.dtype.itemsize
    at_most = max(1, _TILE_BYTES // row_bytes // loop.EFFICIENT_TOKENS) * loop.EFFICIENT_TOKENS
    size = loop.tile_size(len(tokens), num_shards, at_most)
    strategy = choose_strategy(_NAME, tokens, weights, options, size)
    y = _compiled(strategy, loop.round_up(size, strategy.token_multiple), tokens, weights)
    return y.reshape(*x.shape[:-1], y.shape[-1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _tiled_gated_mlp(strategy: MlpStrategy, size: int, x: jax.Array, weights: MlpWeights) -> jax.Array:
    weights, x = in_turn(weights, x)
    weights = block.rounded(strategy, weights, x.dtype)

    def step(tile: jax.Array, _: None) -> tuple[jax.Array, None]:
        (h,) = block.gated_product(strategy, block.operand(strategy, strategy.pad(tile)), weights, save=False)
        return block.output(strategy, h, weights.down)[: len(tile)], None

    return loop.over_tiles(step, x, None, size)[0]


def _forward(strategy: MlpStrategy, size: int, *primals: Any) -> tuple[jax.Array, Any]:
    x, weights = custom_vjp_primal_tree_values(primals)
    return _tiled_gated_mlp(strategy, size, x, weights), (x, weights, Wanted.of(jax.tree.leaves(primals)))


def _backward(strategy: MlpStrategy, size: int, saved: Any, dy: Any) -> tuple[Any, Any]:
    if isinstance(dy, SymbolicZero):
        return None, None
    (x, weights, flags), run = saved, strategy.contraction
    x_dtype, wanted = flags.like((x, weights))
    trained = jax.tree.map(lambda weight, dtype: None if dtype is None else weight, weights, wanted)
    # Its barrier also stops XLA from keeping the forward pass's gate and up for any tile that is outside the loop.
    zeros, (x, dy) = start_sums(trained, (x, dy))
    weights, dy = in_turn(weights, dy)
    weights = block.rounded(strategy, weights, x.dtype)
    # A single tile has nothing to sum, and needs no float32 copies.
    sums, dtypes = (None, wanted) if len(x) <= size else (zeros, jax.tree.map(lambda total: total.dtype, zeros))

    def step(tiles: tuple[jax.Array, jax.Array], sums: Any) -> tuple[jax.Array | None, MlpWeights]:
        x_tile, dy_tile = (block.operand(strategy, strategy.pad(tile)) for tile in tiles)
        if jax.tree.leaves((x_dtype, wanted[:2])):
            *inner, h = block.inner_from_input(
                strategy, x_tile, dy_tile, weights, with_product=block.reads_product(wanted)
            )
        else:
            inner, h = [None, None], block.gated_product(strategy, x_tile, weights, save=False)[0]
        d_inputs = matmuls.weight_gradients(run, x_tile, inner, weights[:2], dtypes[:2], sums and sums[:2])
        d_down = matmuls.weight_gradients(run, h, [dy_tile], weights[2:], dtypes[2:], sums and sums[2:])
        dx = None if x_dtype is None else dense(matmuls.input_gradient(run, inner, weights[:2]))[: len(tiles[0])]
        return dx, MlpWeights(*d_inputs, *d_down)

    dx, sums = loop.over_tiles(step, (x, dy), sums, size)
    return finish_sums(sums, trained, dx)[::-1]


_tiled_gated_mlp.defvjp(_forward, _backward, symbolic_zeros=True)
# Equal layers of a model, and repeated eager calls, then share one trace.
_compiled = jax.jit(_tiled_gated_mlp, static_argnums=(0, 1))
