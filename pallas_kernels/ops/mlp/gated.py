"""`gated_mlp`, which saves x and two intermediate arrays. `lora_gated_mlp` runs through it too."""

import dataclasses
import functools
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.typing import ArrayLike

from pallas_kernels.activations import Activation
from pallas_kernels.dispatch import Implementation
from pallas_kernels.fp8_scales import dense
from pallas_kernels.mosaic.launch import run_once
from pallas_kernels.ops.fp8 import normed
from pallas_kernels.ops.fp8.normed import NormInput
from pallas_kernels.ops.linear import matmuls
from pallas_kernels.ops.linear.contraction import Matrix
from pallas_kernels.ops.linear.op import as_matrix
from pallas_kernels.ops.linear.weight import KernelLayout, Weight, checked_features, in_turn, run_with_weights
from pallas_kernels.ops.mlp import block
from pallas_kernels.ops.mlp.arguments import SHARDING, MlpOptions, MlpWeights, checked_weights
from pallas_kernels.ops.mlp.strategy import MlpStrategy, choose_strategy
from pallas_kernels.ops.wanted import Wanted
from pallas_kernels.residuals import MLP, named
from pallas_kernels.sharding import is_left_to_compiler, spans_devices
from pallas_kernels.varying import vary_together


def gated_mlp(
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
    save_product: bool = True,
    fp8: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`(activation(x @ gate_kernel) * (x @ up_kernel)) @ down_kernel`, in the dtype of `x`.

    The backward pass keeps x, gate and either up or the product, and writes its gradients over the last two.

    Inside `shard_map`, with the intermediate features split, the result is the shard's partial sum. Add a down bias
    after summing those.

    Args:
      x: `[..., hidden]`.
      gate_kernel: `[hidden, intermediate]`.
      up_kernel: `[hidden, intermediate]`.
      down_kernel: `[intermediate, out]`.
      gate_bias: `[intermediate]`.
      up_bias: `[intermediate]`.
      down_bias: `[out]`.
      activation: "silu" for SwiGLU; "gelu_tanh" or "gelu_exact" for GeGLU.
      kernel_layout: "IO" as above, or "OI" for kernels in PyTorch's `[out, in]` order. Neither is copied.
      save_product: Where the activation runs inside bfloat16 matmuls, keep the product in place of up, which is
        faster and needs less scratch. False keeps up, for products that underflow while their gradients matter.
      fp8: Run all nine matmuls in FP8, and keep 8-bit arrays: x, and the product with its two derivatives, or with
        `save_product=False` only gate and up.
      implementation: "mosaic", "portable", "xla", or None for the kernel wherever it can run.

    Returns:
      `[..., out]`.
    """
    x, kernels = checked_features("x", x), (gate_kernel, up_kernel, down_kernel)
    weights = checked_weights(x, kernels, (gate_bias, up_bias, down_bias), kernel_layout)
    return run_gated_mlp(x, weights, MlpOptions(activation, implementation, bool(fp8), bool(save_product)))


def run_gated_mlp(
    x: jax.Array,
    weights: MlpWeights,
    options: MlpOptions,
    *,
    residual: jax.Array | None = None,
    source: NormInput | None = None,
) -> jax.Array:
    """`gated_mlp` with any kind of `Weight`, plus `residual`, which the last matmul adds where it can.

    If `x` is the norm of `source`, the norm's kernel makes FP8's operand. `x` then only takes the gradient, and the
    compiler drops its value.
    """
    op = "lora_gated_mlp" if any(weight.lora for weight in weights) else "gated_mlp"
    arrays = jax.tree.leaves((x, weights))
    if not spans_devices(*arrays):
        local = functools.partial(_local, residual=residual, source=source if op == "gated_mlp" else None)
        return run_with_weights(op, local, x, weights, **SHARDING, name=op, options=options)
    if is_left_to_compiler(*arrays) and not options.fp8:
        # A shard's size decides whether the product is saved, and the two passes have to agree on that.
        options = dataclasses.replace(options, save_product=False)
    keeps = "" if options.fp8 else "... f, ... f"
    y = run_with_weights(op, _local, x, weights, **SHARDING, keeps=keeps, name=op, options=options)
    return y if residual is None else residual + y


def _local(
    x: jax.Array,
    *layers: Weight,
    name: str,
    options: MlpOptions,
    residual: jax.Array | None = None,
    source: NormInput | None = None,
) -> jax.Array:
    (tokens, residual), weights, source = vary_together((jax.tree.map(as_matrix, (x, residual)), layers, source))
    strategy = choose_strategy(name, tokens, MlpWeights(*weights), options)
    padded, residual = jax.tree.map(strategy.pad, (tokens, residual))
    weights = MlpWeights._make(weight.on_tokens(x.shape[:-1], len(padded) - len(tokens)) for weight in weights)
    is_fed = strategy.fp8 and strategy.implementation != "xla"
    y = _compiled(strategy, padded, weights, residual, source if is_fed else None)[: len(tokens)]
    return y.reshape(*x.shape[:-1], y.shape[-1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _gated_mlp(
    strategy: MlpStrategy, x: jax.Array, weights: MlpWeights, residual: jax.Array | None, source: NormInput | None
) -> jax.Array:
    weights, operand = in_turn(weights, normed.quantized(source, x.dtype) or block.operand(strategy, x))
    return _output_and_saved(strategy, operand, weights, residual, save=False)[0]


def _output_and_saved(
    strategy: MlpStrategy, x: Matrix, weights: MlpWeights, residual: jax.Array | None, *, save: bool
) -> list[Any]:
    rounded = block.rounded(strategy, weights, x.dtype)
    (h, *saved), down = block.gated_product(strategy, x, rounded, save), rounded.down
    if strategy.fp8 and jax.sharding.get_abstract_mesh().size > 1:
        # Otherwise XLA rounds all three kernels first, and waits for the last one's gather with nothing beside it.
        (down,), h = in_turn((weights.down,), h, always=True)
        down = down.rounded(x.dtype, strategy.implementation)
    return [block.output(strategy, h, down, residual), *saved, *([h] if save and strategy.saves_product else [])]


def _forward(strategy: MlpStrategy, *primals: Any) -> tuple[jax.Array, Any]:
    x, weights, residual, source = custom_vjp_primal_tree_values(primals)
    held, x = in_turn(weights, normed.quantized(source, x.dtype) or block.operand(strategy, x))
    y, *saved = _output_and_saved(strategy, x, held, residual, save=True)
    if strategy.fp8 and not (weights.gate.lora or weights.up.lora):
        x = dataclasses.replace(x, exact=None)
    y, saved = named(MLP, (y, run_once(saved)))
    # The saved arrays come last, where `run_on_shards` looks for them.
    return y, (Wanted.of([primals[0], primals[2], *jax.tree.leaves(primals[1])]), x, weights, saved)


def _backward(strategy: MlpStrategy, residuals: Any, cotangent: Any) -> tuple[Any, ...]:
    if isinstance(cotangent, SymbolicZero):
        return None, None, None, None
    (flags, x, weights, saved), dy, run = residuals, cotangent, strategy.contraction
    x_dtype, residual_dtype, wanted = flags.like((0, 0, weights))
    # In FP8, XLA could otherwise round the kernels for this pass during the forward one, and keep those copies.
    weights, dy = in_turn(weights, dy, always=strategy.fp8)
    weights = block.rounded(strategy, weights, x.dtype)
    if strategy.fp8 or not strategy.saves_product:
        # Otherwise XLA keeps the forward pass's product alive, or in FP8 transposes every layer's at once.
        saved, dy = lax.optimization_barrier((saved, dy))
    dy = block.operand(strategy, dy.astype(x.dtype))
    if strategy.saves_product:
        # These come first, or XLA would copy h for them, or keep it for longer.
        d_down, saved = lax.optimization_barrier(
            (matmuls.weight_gradients(run, saved[-1], [dy], weights[2:], wanted[2:]), saved)
        )
    with_product = block.reads_product(wanted) and not strategy.saves_product
    if jax.tree.leaves((x_dtype, wanted[:2])):
        *inner, h = block.inner_from_saved(strategy, saved, dy, weights.down, with_product=with_product)
    else:
        inner, h = [None, None], block.product(strategy, *saved)[0] if with_product else None
    if not strategy.saves_product:
        d_down = matmuls.weight_gradients(run, h, [dy], weights[2:], wanted[2:])
    gradients = (
        None if x_dtype is None else dense(matmuls.input_gradient(run, inner, weights[:2])),
        MlpWeights(*matmuls.weight_gradients(run, x, inner, weights[:2], wanted[:2]), *d_down),
    )
    if strategy.portable:
        # XLA would leave cuBLAS's weight gradients to the end of the step, and keep every layer's h until then.
        gradients = lax.optimization_barrier(gradients)
    return *gradients, None if residual_dtype is None else cotangent.astype(residual_dtype), None


_gated_mlp.defvjp(_forward, _backward, symbolic_zeros=True)
# Equal layers of a model, and repeated eager calls, then share one trace.
_compiled = jax.jit(_gated_mlp, static_argnums=0)
