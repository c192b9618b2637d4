"""`swiglu_linear`: the second half of a gated MLP, for callers who make gate and up themselves."""

import functools
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.typing import ArrayLike

from pallas_kernels import dispatch
from pallas_kernels.dispatch import Implementation
from pallas_kernels.ops import activation as rows
from pallas_kernels.ops import checks
from pallas_kernels.ops.linear import matmuls
from pallas_kernels.ops.linear.contraction import Contraction
from pallas_kernels.ops.linear.op import as_matrix
from pallas_kernels.ops.linear.weight import KernelLayout, Weight, checked_features, checked_weight
from pallas_kernels.ops.wanted import Wanted
from pallas_kernels.sharding import run_on_trees
from pallas_kernels.varying import vary_together


def swiglu_linear(
    gate: ArrayLike,
    up: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    kernel_layout: KernelLayout = "IO",
    implementation: Implementation | None = None,
) -> jax.Array:
    """`(silu(gate) * up) @ kernel + bias`. The backward pass keeps gate and up, but not their product.

    Inside `shard_map`, with the intermediate features split, the result is the shard's partial sum. Add a bias after
    summing those.

    Args:
      gate: `[..., intermediate]`.
      up: Of the same shape.
      kernel: `[intermediate, out]`.
      bias: `[out]`.
      kernel_layout: "IO" as above, or "OI" for PyTorch's `[out, in]` order. Neither is copied.
      implementation: "mosaic", "portable", "xla", or None for the kernel wherever it can run.

    Returns:
      `[..., out]`, in the dtype of `gate * up`.
    """
    gate, up = checked_features("gate", gate), checks.float_array("up", up)
    checks.require_shape("up", up, gate.shape, "the shape of gate")
    weight = checked_weight("", kernel, bias, gate.shape[-1], kernel_layout)
    operands, dims = (gate, up, weight), ("... f", "... f", weight.dims("f", "o", is_last=True))
    return run_on_trees("swiglu_linear", _local, operands, dims, "... o", summed="f", implementation=implementation)


def _local(gate: jax.Array, up: jax.Array, weight: Weight, *, implementation: Implementation | None) -> jax.Array:
    chosen = dispatch.choose("swiglu_linear", implementation, gate, up)
    run = Contraction("portable" if implementation == "portable" else chosen)
    y = _compiled(chosen, run, *vary_together((as_matrix(gate), as_matrix(up), weight)))
    return y.reshape(*gate.shape[:-1], y.shape[-1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _swiglu_linear(
    implementation: Implementation, run: Contraction, gate: jax.Array, up: jax.Array, weight: Weight
) -> jax.Array:
    return matmuls.forward(run, rows.product("silu", implementation, gate, up), [weight])[0]


def _forward(implementation: Implementation, run: Contraction, *primals: Any) -> tuple[jax.Array, Any]:
    inputs = custom_vjp_primal_tree_values(primals)
    return _swiglu_linear(implementation, run, *inputs), (inputs, Wanted.of(jax.tree.leaves(primals)))


def _backward(implementation: Implementation, run: Contraction, saved: Any, dy: Any) -> tuple[Any, ...]:
    if isinstance(dy, SymbolicZero):
        return None, None, None
    gate, up, weight = saved[0]
    *inner_dtypes, wanted = saved[1].like(saved[0])
    # Otherwise XLA sees that the forward pass already made the product, and keeps that one alive.
    gate, up, dy = lax.optimization_barrier((gate, up, dy))
    if jax.tree.leaves(inner_dtypes):
        dh = matmuls.input_gradient(run, [dy], [weight])
        dgate, dup, h = rows.gradients_and_product("silu", implementation, gate, up, dh)
    else:
        dgate, dup, h = None, None, rows.product("silu", implementation, gate, up)
    return dgate, dup, *matmuls.weight_gradients(run, h, [dy], [weight], [wanted])


_swiglu_linear.defvjp(_forward, _backward, symbolic_zeros=True)
# Equal layers of a model, and repeated eager calls, then share one trace.
_compiled = jax.jit(_swiglu_linear, static_argnums=(0, 1))
