"""A linear layer with any kind of `Weight`."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from pallas_kernels.dispatch import Implementation
from pallas_kernels.fp8_scales import dense
from pallas_kernels.ops.bias import add_bias
from pallas_kernels.ops.fp8 import quantize
from pallas_kernels.ops.linear import matmuls
from pallas_kernels.ops.linear.contraction import Contraction, Matrix
from pallas_kernels.ops.linear.narrow import narrow_linear, token_parts
from pallas_kernels.ops.linear.weight import Weight, in_turn, run_with_weights
from pallas_kernels.ops.nvfp4.kernel import Nvfp4Kernel
from pallas_kernels.ops.wanted import Wanted
from pallas_kernels.varying import vary_together

FP8_OP = "fp8_dot_general"


def linear(x: jax.Array, weight: Weight, *, fp8: bool = False, implementation: Implementation | None = None) -> Any:
    """`[..., in]` to `[..., out]`, in the dtype of `x`.

    Unless something is rounded, these are XLA's own matmuls, which forward mode and `jax.checkpoint`'s policies know.
    """
    if isinstance(weight.base, Nvfp4Kernel):
        y = weight.base.multiply(x) + (linear(x, Weight(None, None, weight.lora)) if weight.lora else 0)
        return y if weight.bias is None else add_bias(y, weight.bias)
    if not (fp8 or weight.lora or weight.is_quantized):
        parts = token_parts(x, weight, implementation)
        return narrow_linear(x, weight, parts) if parts > 1 else matmuls.forward(Contraction(), x, [weight])[0]
    options: dict[str, Any] = {"fp8": fp8, "dtype": x.dtype, "implementation": implementation}
    op = FP8_OP if fp8 else "lora_linear" if weight.lora else "linear"
    return run_with_weights(op, on_device, x, [weight], "i o", summed="i", **options)


def on_device(
    x: jax.Array, weight: Weight, *, fp8: bool, dtype: jnp.dtype, implementation: Implementation | None
) -> jax.Array:
    # Cast together, so that the gradients of x are added up before they are summed over devices.
    tokens, weight = vary_together((as_matrix(x), weight))
    weight = weight.on_tokens(x.shape[:-1])
    if fp8:
        passes = [(x.shape[-1], 1, x.dtype), (weight.features_out, 1, dtype)]
        y = _compiled(quantize.choose(FP8_OP, implementation, tokens, passes), dtype, tokens, weight)
    elif weight.is_quantized:
        y = _compiled(None, dtype, tokens, weight)
    else:
        (y,) = matmuls.forward(Contraction(), tokens, [weight])
    return y.reshape(*x.shape[:-1], y.shape[-1])


def as_matrix(x: jax.Array) -> jax.Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _operand(fp8: Implementation | None, tokens: jax.Array, dtype: jnp.dtype) -> Any:
    """`tokens` for a matmul whose result has `dtype`."""
    return dataclasses.replace(quantize.by_rows(fp8, tokens), dtype=dtype) if fp8 else tokens


def _multiply(fp8: Implementation | None, dtype: jnp.dtype, x: jax.Array, weight: Weight) -> tuple[jax.Array, Matrix]:
    (weight,), tokens = in_turn((weight,), _operand(fp8, x, dtype))
    (y,) = matmuls.forward(Contraction(fp8 or "xla"), tokens, [weight.rounded(dtype, fp8)])
    return dense(y), dataclasses.replace(tokens, exact=None) if fp8 and not weight.lora else tokens


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _rounding_linear(fp8: Implementation | None, dtype: jnp.dtype, x: jax.Array, weight: Weight) -> jax.Array:
    """Each pass rounds the base to FP8, or widens it, by itself. `fp8` is the implementation that quantises."""
    return _multiply(fp8, dtype, x, weight)[0]


def _forward(fp8: Implementation | None, dtype: jnp.dtype, *primals: Any) -> Any:
    x, weight = custom_vjp_primal_tree_values(primals)
    y, tokens = _multiply(fp8, dtype, x, weight)
    return y, (Wanted.of(jax.tree.leaves(primals)), tokens, weight)


def _backward(fp8: Implementation | None, dtype: jnp.dtype, saved: Any, dy: Any) -> tuple[Any, ...]:
    if isinstance(dy, SymbolicZero):
        return None, None
    flags, tokens, weight = saved
    run, (x_dtype, wanted) = Contraction(fp8 or "xla"), flags.like((0, weight))
    # Otherwise XLA could round the kernel for this pass during the forward one, and keep that copy.
    (weight,), dy = in_turn((weight,), dy, always=True)
    weight, dy, dx = weight.rounded(dtype, fp8), _operand(fp8, dy, dtype), None
    if x_dtype is not None:
        dx = dense(matmuls.input_gradient(run, [dataclasses.replace(dy, dtype=x_dtype) if fp8 else dy], [weight]))
    return dx, *matmuls.weight_gradients(run, tokens, [dy], [weight], [wanted])


_rounding_linear.defvjp(_forward, _backward, symbolic_zeros=True)
# Equal layers of a model, and repeated eager calls, then share one trace.
_compiled = jax.jit(_rounding_linear, static_argnums=(0, 1))
