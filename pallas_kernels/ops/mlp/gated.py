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
from pallas_kernels.ops import checks
from pallas_kernels.ops.mlp import arguments, block
from pallas_kernels.ops.mlp.arguments import Weights
from pallas_kernels.ops.mlp.low_rank import NO_TERMS, Terms
from pallas_kernels.ops.mlp.products import KernelLayout
from pallas_kernels.ops.mlp.strategy import MlpStrategy, choose_strategy
from pallas_kernels.ops.wanted import Wanted
from pallas_kernels.sharding import is_left_to_compiler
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
      save_product: Where the activation runs inside bfloat16 products, keep the product in place of up, which is
        faster and needs less scratch. False keeps up, for products that underflow while their gradients matter.
      fp8: Run all nine products in FP8, and keep x, gate and up in 8 bits.
      implementation: "mosaic", "xla", or None for the kernel wherever it can run.

    Returns:
      `[..., out]`.
    """
    x = arguments.check_features("x", x)
    given = gate_kernel, up_kernel, down_kernel, gate_bias, up_bias, down_bias
    weights = arguments.check_weights(x, given, kernel_layout)
    checks.require_activation(activation)
    options = {"activation": activation, "layout": kernel_layout, "implementation": implementation}
    return arguments.run_sharded("gated_mlp", _local, x, weights, **saving(x, weights, save_product, fp8), **options)


def saving(x: jax.Array, weights: Weights, save_product: bool, fp8: bool) -> dict[str, Any]:
    """The options of `run_on_shards` and `on_matrix` that decide what the backward pass keeps."""
    if fp8:
        return {"fp8": True}
    # A shard's size decides whether the product is saved, and the two passes have to agree on that.
    return {"keeps": "... f, ... f", "save_product": bool(save_product) and not is_left_to_compiler(x, *weights)}


def _local(x: jax.Array, *arrays: Any, **options: Any) -> jax.Array:
    tokens, weights = vary_together((arguments.as_matrix(x), Weights(*arrays)))
    y = on_matrix("gated_mlp", tokens, weights, NO_TERMS, **options)
    return y.reshape(*x.shape[:-1], y.shape[-1])


def on_matrix(op: str, x: jax.Array, weights: Weights, lora: Terms, **options: Any) -> jax.Array:
    """The MLP on one shard's `[tokens, hidden]`. The options are those of `choose_strategy`."""
    how = choose_strategy(op, x, weights, **options)
    padded, features, selection = jax.tree.map(how.pad, (x, lora.features, lora.selection))
    return _compiled(how, padded, weights, lora._replace(features=features, selection=selection))[: len(x)]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _gated_mlp(how: MlpStrategy, x: jax.Array, weights: Weights, lora: Terms) -> jax.Array:
    return block.forward(how, block.operand(how, x), block.for_products(how, weights, x.dtype), lora)[0]


def _forward(how: MlpStrategy, *primals: Any) -> tuple[jax.Array, Any]:
    x, weights, lora = primals
    flags = Wanted.of([x, *weights, *lora._replace(selection=None)])
    x, weights, lora = custom_vjp_primal_tree_values(primals)
    x = block.operand(how, x)
    y, *kept = block.forward(how, x, block.for_products(how, weights, x.dtype), lora, keep=True)
    x = dataclasses.replace(x, exact=None) if how.fp8 else x
    # Those two come last, where `run_on_shards` looks for the arrays that an op keeps.
    return y, (flags, x, weights, lora, kept)


def _backward(how: MlpStrategy, saved: Any, dy: Any) -> tuple[jax.Array | None, Weights, Terms]:
    if isinstance(dy, SymbolicZero):
        return block.as_cotangents({})
    flags, x, weights, lora, kept = saved
    if how.fp8:
        # Otherwise XLA could round the kernels for this pass during the forward one, and keep those copies.
        weights, dy = lax.optimization_barrier((weights, dy))
    wanted, weights, done = block.gradient_dtypes(flags), block.for_products(how, weights, dy.dtype), {}
    if how.saves_product:
        # These come first, or XLA would copy h for them.
        first = {name: wanted.pop(name) for name in sorted(block.READ_PRODUCT) if name in wanted}
        done = block.gradients(how, x, (None, None, kept[1]), dy, weights, lora, first)
        done, kept = lax.optimization_barrier((done, kept))
    else:
        # Otherwise XLA sees that the forward pass already made the product, and keeps that one alive.
        kept, dy = lax.optimization_barrier((kept, dy))
    dy = block.operand(how, dy)
    inner = block.inner_from_saved(how, kept, dy, weights, lora, wanted)
    return block.as_cotangents(done | block.gradients(how, x, inner, dy, weights, lora, wanted))


_gated_mlp.defvjp(_forward, _backward, symbolic_zeros=True)
# Equal layers of a model, and repeated eager calls, then share one trace.
_compiled = jax.jit(_gated_mlp, static_argnums=0)
