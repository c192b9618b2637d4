"""`lora_linear`: a linear layer and its adapter."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_kernels.dispatch import Implementation
from pallas_kernels.ops.checks import require_choice
from pallas_kernels.ops.linear import adapters
from pallas_kernels.ops.linear.op import linear
from pallas_kernels.ops.linear.weight import KernelLayout, Weight, checked_features, checked_weight


def lora_linear(
    x: ArrayLike,
    kernel: ArrayLike | None,
    lora_a: ArrayLike,
    lora_b: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    adapter_ids: ArrayLike | None = None,
    kernel_layout: KernelLayout = "IO",
    implementation: Implementation | None = None,
) -> jax.Array:
    """`x @ kernel + (x @ lora_a) @ lora_b + bias`, in the dtype of `x`. Multiply any scale into `lora_b`.

    Inside `shard_map`, with the input features split, the result is the shard's partial sum, the adapter's included.
    Add a bias after summing those.

    Args:
      x: `[..., in]`.
      kernel: `[in, out]`. None gives the adapters' term alone, to add to another kind of layer's output.
      lora_a: `[in, rank]`, or a stack `[adapters, in, rank]` in which smaller ranks are padded with zeros.
      lora_b: `[rank, out]`, or a stack `[adapters, rank, out]`.
      bias: `[out]`.
      adapter_ids: Each token's place in the stack, or -1 for no adapter. Its shape is `[...]` or leading axes of that,
        such as one id for each sequence. One out of range raises if its value is known, and gives NaN under tracing.
      kernel_layout: "IO" as above, or "OI" for all three matrices in PyTorch's order.
      implementation: None or "xla". These are plain matmuls, with no kernel.

    Returns:
      `[..., out]`.
    """
    x = checked_features("x", x)
    if kernel is not None:
        weight = checked_weight("", kernel, bias, x.shape[-1], kernel_layout)
        features_out = weight.features_out
    elif bias is not None:
        raise ValueError("bias is given, but kernel is None; add the bias with the base layer's matmul.")
    else:
        require_choice("kernel_layout", kernel_layout, ("IO", "OI"))
        weight, features_out = (
            Weight(None),
            (0, 0, *jnp.shape(jnp.asarray(lora_b)))[-2 if kernel_layout == "OI" else -1],
        )
    stack = adapters.checked_stack("", lora_a, lora_b, (x.shape[-1], features_out), transposed=kernel_layout == "OI")
    if stack is None:
        raise TypeError("lora_a and lora_b are None; pass arrays.")
    ids = adapters.checked_ids(adapter_ids, x.shape[:-1], [stack])
    require_choice("implementation", implementation, (None, "xla", "mosaic", "portable"))
    if implementation == "mosaic":
        raise ValueError("lora_linear: implementation='mosaic' cannot run, because it has no kernel. Pass None.")
    return linear(x, dataclasses.replace(weight, lora=stack._replace(ids=ids)))
