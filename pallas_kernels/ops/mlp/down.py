"""`swiglu_linear`: the second half of a gated MLP, for callers who make gate and up themselves."""

import functools
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from pallas_kernels import dispatch
from pallas_kernels.dispatch import Implementation
from pallas_kernels.ops import activation as rows
from pallas_kernels.ops import checks
from pallas_kernels.ops.mlp import arguments, products
from pallas_kernels.ops.mlp.products import KernelLayout
from pallas_kernels.ops.wanted import Wanted, values_of
from pallas_kernels.sharding import run_on_shards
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
      implementation: "mosaic", "xla", or None for the kernel wherever it can run.

    Returns:
      `[..., out]`, in the dtype of `gate * up`.
    """
    gate, up = arguments.check_features("gate", gate), checks.float_array("up", up)
    checks.require_shape("up", up, gate.shape, "the shape of gate")
    kernel, bias, _ = arguments.check_linear("", kernel, bias, gate.shape[-1], kernel_layout)
    rule = f"... f, ... f, {'f o' if kernel_layout == 'IO' else 'o f'}, +o -> ... o"
    options: dict[str, Any] = {"layout": kernel_layout, "implementation": implementation}
    return run_on_shards("swiglu_linear", _local, rule, gate, up, kernel, bias, summed="f", **options)


def _local(
    gate: jax.Array,
    up: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    *,
    layout: KernelLayout,
    implementation: Implementation | None,
) -> jax.Array:
    chosen = dispatch.choose("swiglu_linear", implementation, gate, up)
    y = _compiled(layout, chosen, *vary_together((arguments.as_matrix(gate), arguments.as_matrix(up), kernel, bias)))
    return y.reshape(*gate.shape[:-1], y.shape[-1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _swiglu_linear(
    layout: KernelLayout,
    implementation: Implementation,
    gate: jax.Array,
    up: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
) -> jax.Array:
    return products.project(rows.product("silu", implementation, gate, up), kernel, bias, layout)


def _forward(layout: KernelLayout, implementation: Implementation, *primals: Any) -> tuple[jax.Array, Any]:
    inputs = values_of(primals)
    return _swiglu_linear(layout, implementation, *inputs), (inputs, Wanted.of(primals))


def _backward(layout: KernelLayout, implementation: Implementation, saved: Any, dy: Any) -> tuple[Any, ...]:
    if isinstance(dy, SymbolicZero):
        return None, None, None, None
    (gate, up, kernel, bias), wanted = saved
    wants_gate, wants_up, wants_kernel, wants_bias = (dtype is not None for dtype in wanted.dtypes)
    # Otherwise XLA sees that the forward pass already made the product, and keeps that one alive.
    gate, up, dy = lax.optimization_barrier((gate, up, dy))
    if wants_gate or wants_up:
        dh = products.input_gradient(dy, kernel, layout)
        dgate, dup, h = rows.gradients_and_product("silu", implementation, gate, up, dh)
    else:
        dgate, dup, h = None, None, rows.product("silu", implementation, gate, up)
    dkernel = products.kernel_gradient(h, dy, layout, kernel.dtype) if wants_kernel else None
    return dgate, dup, dkernel, products.bias_gradient(dy, bias.dtype) if wants_bias else None


_swiglu_linear.defvjp(_forward, _backward, symbolic_zeros=True)
# Equal layers of a model, and repeated eager calls, then share one trace.
_compiled = jax.jit(_swiglu_linear, static_argnums=(0, 1))
