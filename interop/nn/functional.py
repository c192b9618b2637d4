"""The norm, rotary, activation and MLP ops, on tensors. Arguments are those of `pallas_kernels`."""

from typing import Any

import jax
import jax.numpy as jnp
from torch import Tensor

import pallas_kernels
from interop.bridge.autograd import autocast, torch_function

rms_norm = torch_function(pallas_kernels.rms_norm)
add_rms_norm = torch_function(pallas_kernels.add_rms_norm)
swiglu = torch_function(pallas_kernels.swiglu)
geglu = torch_function(pallas_kernels.geglu)
relu2 = torch_function(pallas_kernels.relu2)

_rope = torch_function(pallas_kernels.rope)
_apply_rotary_pos_emb = torch_function(pallas_kernels.apply_rotary_pos_emb)
_swiglu_linear = torch_function(pallas_kernels.swiglu_linear)
_gated_mlp = torch_function(pallas_kernels.gated_mlp)
_tiled_gated_mlp = torch_function(pallas_kernels.tiled_gated_mlp)


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, head_axis: int = -2, **options: Any) -> Tensor:
    """`pallas_kernels.rope`. The tables get no gradient."""
    if _heads_lie_inside(head_axis, cos, x):
        return _rope(x.transpose(1, 2), cos.detach(), sin.detach(), head_axis=2, **options).transpose(1, 2)
    return _rope(x, cos.detach(), sin.detach(), head_axis=head_axis, **options)


def apply_rotary_pos_emb(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1, **options: Any
) -> tuple[Tensor, Tensor]:
    """Takes the place of transformers' function of this name. The tables get no gradient."""
    tables = cos.detach(), sin.detach()
    if _heads_lie_inside(unsqueeze_dim, cos, q, k):
        q, k = _apply_rotary_pos_emb(q.transpose(1, 2), k.transpose(1, 2), *tables, unsqueeze_dim=2, **options)
        return q.transpose(1, 2), k.transpose(1, 2)
    return _apply_rotary_pos_emb(q, k, *tables, unsqueeze_dim=unsqueeze_dim, **options)


def _heads_lie_inside(head_axis: int, table: Tensor, *tensors: Tensor) -> bool:
    """Attention layers make `[batch, heads, sequence, head_dim]` as a transposed view. Working on the memory's own
    order spares a pass over it."""
    return (
        head_axis in (1, -3)
        and table.ndim < 4
        and all(t.ndim == 4 and t.transpose(1, 2).is_contiguous() for t in tensors)
    )


# Products run in the activations' dtype, so under autocast only those are cast here.


def swiglu_linear(gate: Tensor, up: Tensor, kernel: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    """`pallas_kernels.swiglu_linear`. Pass `kernel_layout="OI"` for the weight of an `nn.Linear`."""
    return _swiglu_linear(autocast(gate), autocast(up), kernel, bias, **options)


def gated_mlp(x: Tensor, gate_kernel: Tensor, up_kernel: Tensor, down_kernel: Tensor, **options: Any) -> Tensor:
    """`pallas_kernels.gated_mlp`. Pass `kernel_layout="OI"` for the weights of `nn.Linear`s."""
    return _gated_mlp(autocast(x), gate_kernel, up_kernel, down_kernel, **options)


def tiled_gated_mlp(x: Tensor, gate_kernel: Tensor, up_kernel: Tensor, down_kernel: Tensor, **options: Any) -> Tensor:
    """`pallas_kernels.tiled_gated_mlp`. Pass `kernel_layout="OI"` for the weights of `nn.Linear`s."""
    return _tiled_gated_mlp(autocast(x), gate_kernel, up_kernel, down_kernel, **options)


def tiled_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, num_shards: int | None = None) -> Tensor:
    """`torch.nn.functional.linear`, a piece of the tokens at a time. `weight` is `[out, in]`."""
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)} and x {tuple(x.shape)}; pass [out, in] and [..., in]."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias has shape {tuple(bias.shape)}; it must be ({weight.shape[0]},), one for each output.")
    if not x.is_floating_point():
        raise TypeError(f"x has dtype {x.dtype}; cast it to float32, bfloat16 or float16.")
    return _tiled_linear(autocast(x), weight, bias, num_shards=num_shards)


@torch_function
def _tiled_linear(x: jax.Array, weight: jax.Array, bias: jax.Array | None, **options: Any) -> jax.Array:
    def linear(piece: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
        out = jnp.einsum("...i,oi->...o", piece, weight.astype(piece.dtype))
        return out if bias is None else out + bias.astype(out.dtype)

    return pallas_kernels.tiled(linear, x, weight, bias, **options)
