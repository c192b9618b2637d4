"""`lora_gated_mlp`: the arguments of a gated MLP with adapters, and the operands that its fused block takes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_kernels.activations import Activation
from pallas_kernels.dispatch import Implementation
from pallas_kernels.ops import checks
from pallas_kernels.ops.lora import adapters
from pallas_kernels.ops.lora.adapters import LowRank, Stack
from pallas_kernels.ops.mlp import arguments, gated
from pallas_kernels.ops.mlp.arguments import Weights
from pallas_kernels.ops.mlp.low_rank import Terms, select
from pallas_kernels.ops.mlp.products import KernelLayout
from pallas_kernels.sharding import run_on_shards
from pallas_kernels.varying import vary_together

_NAME = "lora_gated_mlp"


def lora_gated_mlp(
    x: ArrayLike,
    gate_kernel: ArrayLike,
    up_kernel: ArrayLike,
    down_kernel: ArrayLike,
    *,
    gate_lora_a: ArrayLike | None = None,
    gate_lora_b: ArrayLike | None = None,
    up_lora_a: ArrayLike | None = None,
    up_lora_b: ArrayLike | None = None,
    down_lora_a: ArrayLike | None = None,
    down_lora_b: ArrayLike | None = None,
    adapter_ids: ArrayLike | None = None,
    gate_bias: ArrayLike | None = None,
    up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    activation: Activation = "silu",
    kernel_layout: KernelLayout = "IO",
    save_product: bool = True,
    fp8: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`gated_mlp`, with any of its three layers adapted as in `lora_linear`.

    Each `*_lora_a` and `*_lora_b` is an adapter or a stack, and `adapter_ids` chooses from all the stacks, which are
    equally long. Their ranks may differ. The other arguments are `gated_mlp`'s.

    The adapters' products run inside the layers' own, so no kernel is copied and the activation stays fused. The
    backward pass keeps what `gated_mlp`'s does, and forms no gradient for a kernel that is not differentiated.
    """
    x = arguments.check_features("x", x)
    given = gate_kernel, up_kernel, down_kernel, gate_bias, up_bias, down_bias
    weights = arguments.check_weights(x, given, kernel_layout)
    checks.require_activation(activation)
    transposed = kernel_layout == "OI"
    pairs = {"gate_": (gate_lora_a, gate_lora_b), "up_": (up_lora_a, up_lora_b), "down_": (down_lora_a, down_lora_b)}
    stacks = [
        adapters.checked_stack(prefix, *pair, kernel.shape[::-1] if transposed else kernel.shape, transposed=transposed)
        for (prefix, pair), kernel in zip(pairs.items(), weights[:3], strict=True)
    ]
    ids = adapters.checked_ids(adapter_ids, x.shape[:-1], stacks)
    kernels = "f h, f h, o f" if transposed else "h f, h f, f o"
    return run_on_shards(
        _NAME,
        _local,
        f"... h, {kernels}, f, f, +o, _ h _, _ _ f, _ h _, _ _ f, _ f _, _ _ o, ... -> ... o",
        x,
        *weights,
        *(matrix for stack in stacks for matrix in stack or (None, None)),
        ids,
        whole="h o",
        summed="f",
        activation=activation,
        layout=kernel_layout,
        implementation=implementation,
        **gated.saving(x, weights, save_product, fp8),
    )


def _local(x: jax.Array, *arrays: Any, **options: Any) -> jax.Array:
    shape = x.shape[:-1]
    tokens, *others, ids = vary_together((arguments.as_matrix(x), *arrays))
    weights = Weights(*others[:6])
    stacks = [None if a is None else Stack(a, b) for a, b in zip(others[6::2], others[7::2], strict=True)]
    gate, up, down = (None if stack is None else adapters.side_by_side(stack, ids, shape) for stack in stacks)
    stray = next((adapters.stray_tokens(ids, stack, shape) for stack in stacks if stack is not None), None)
    terms = Terms() if gate is None and up is None else Terms(*_input_side(tokens, (gate, up), stray))
    if down is not None:
        terms = terms._replace(down_a=down.a, down_b=down.b, selection=(down.keep, stray))
    y = gated.on_matrix(_NAME, tokens, weights, terms, **options)
    return y.reshape(*shape, y.shape[-1])


def _input_side(tokens: jax.Array, layers: Sequence[LowRank | None], stray: jax.Array | None) -> list[jax.Array]:
    """The rank features of gate and up from one product, and each layer's `b`, with zeros for the other's features."""
    present = [layer for layer in layers if layer is not None]
    a = jnp.concatenate([layer.a.astype(tokens.dtype) for layer in present], axis=1)
    keeps = [layer.keep for layer in present if layer.keep is not None]
    features = select(tokens @ a, jnp.concatenate(keeps, axis=1) if keeps else None, stray)
    gate_b, up_b = (present[0].b[:0] if layer is None else layer.b for layer in layers)
    return [features, jnp.pad(gate_b, ((0, len(up_b)), (0, 0))), jnp.pad(up_b, ((len(gate_b), 0), (0, 0)))]
