"""The arguments that both gated MLPs take, their checks, and how they may be sharded."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.typing import ArrayLike

from pallas_kernels.ops.checks import float_array, require_choice, require_shape
from pallas_kernels.ops.mlp.products import KernelLayout, kernel_shape
from pallas_kernels.sharding import run_on_shards


class Weights(NamedTuple):
    gate_kernel: jax.Array
    up_kernel: jax.Array
    down_kernel: jax.Array
    gate_bias: jax.Array | None = None
    up_bias: jax.Array | None = None
    down_bias: jax.Array | None = None


def check_features(name: str, value: ArrayLike) -> jax.Array:
    array = float_array(name, value)
    if array.ndim == 0:
        raise ValueError(f"{name} has shape (); it must be [..., features].")
    return array


def check_linear(
    prefix: str, kernel: ArrayLike, bias: ArrayLike | None, features_in: int, layout: KernelLayout
) -> tuple[jax.Array, jax.Array | None, int]:
    """The arguments `{prefix}kernel` and `{prefix}bias` as arrays, and how many features they put out."""
    require_choice("kernel_layout", layout, ("IO", "OI"))
    kernel = float_array(f"{prefix}kernel", kernel)
    if kernel.ndim != 2 or kernel.shape[layout.index("I")] != features_in:
        wanted = f"({features_in}, out)" if layout == "IO" else f"(out, {features_in})"
        raise ValueError(
            f"{prefix}kernel has shape {kernel.shape}; its input has {features_in} features, so it must be {wanted}. "
            f"kernel_layout is {layout!r}: 'IO' is Flax's order, [in, out], and 'OI' is PyTorch's."
        )
    features_out = kernel.shape[layout.index("O")]
    if bias is not None:
        bias = float_array(f"{prefix}bias", bias)
        require_shape(f"{prefix}bias", bias, (features_out,), f"one value for each output of {prefix}kernel")
    return kernel, bias, features_out


def check_weights(x: jax.Array, given: tuple[Any, ...], layout: KernelLayout) -> Weights:
    """`given` is in the order of `Weights`."""
    raw, hidden = Weights(*given), x.shape[-1]
    gate_kernel, gate_bias, intermediate = check_linear("gate_", raw.gate_kernel, raw.gate_bias, hidden, layout)
    up_kernel = float_array("up_kernel", raw.up_kernel)
    require_shape("up_kernel", up_kernel, kernel_shape(hidden, intermediate, layout), "the shape of gate_kernel")
    _, up_bias, _ = check_linear("up_", up_kernel, raw.up_bias, hidden, layout)
    down_kernel, down_bias, _ = check_linear("down_", raw.down_kernel, raw.down_bias, intermediate, layout)
    return Weights(gate_kernel, up_kernel, down_kernel, gate_bias, up_bias, down_bias)


def as_matrix(x: jax.Array) -> jax.Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def run_sharded(op: str, local: Callable[..., jax.Array], x: jax.Array, weights: Weights, **options: Any) -> jax.Array:
    """Tokens and intermediate features may be split; hidden and output features stay whole."""
    kernels = "h f, h f, f o" if options["layout"] == "IO" else "f h, f h, o f"
    rule = f"... h, {kernels}, f, f, +o -> ... o"
    return run_on_shards(op, local, rule, x, *weights, whole="h o", summed="f", **options)
