"""Rotary position embedding, on tensors."""

import math
from typing import Any

import torch
from torch import Tensor

import pallas_kernels
from interop.bridge.autograd import torch_function
from interop.nn.buckets import bucket, tokenwise

_rope = torch_function(pallas_kernels.rope)
_rope_of_tokens = tokenwise(pallas_kernels.rope, feature_axes=2, x=0, cos=0, sin=0)
_rope_of_pair = torch_function(pallas_kernels.apply_rotary_pos_emb)
_rope_of_pair_of_tokens = tokenwise(pallas_kernels.apply_rotary_pos_emb, feature_axes=2, q=0, k=0, cos=0, sin=0)


@torch.compiler.disable
def rope(x: Tensor, cos: Tensor, sin: Tensor, *, head_axis: int = -2, **options: Any) -> Tensor:
    """`pallas_kernels.rope`. The tables get no gradient."""
    tables = cos.detach(), sin.detach()
    if rows := _rows_for_padding(tables, head_axis, x):
        return _laid_out_as(
            x, head_axis, _rope_of_tokens(x.movedim(head_axis, -2), *rows, head_axis=x.ndim - 2, **options)
        )
    if _heads_lie_inside(head_axis, cos, x):
        return _rope_of_tokens(x.transpose(1, 2), *tables, head_axis=2, **options).transpose(1, 2)
    return _rope(x, *tables, head_axis=head_axis, **options)


@torch.compiler.disable
def apply_rotary_pos_emb(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1, **options: Any
) -> tuple[Tensor, Tensor]:
    """Takes the place of transformers' function of this name. The tables get no gradient."""
    tables = cos.detach(), sin.detach()
    if rows := _rows_for_padding(tables, unsqueeze_dim, q, k):
        moved = q.movedim(unsqueeze_dim, -2), k.movedim(unsqueeze_dim, -2)
        new_q, new_k = _rope_of_pair_of_tokens(*moved, *rows, unsqueeze_dim=q.ndim - 2, **options)
        return _laid_out_as(q, unsqueeze_dim, new_q), _laid_out_as(k, unsqueeze_dim, new_k)
    if _heads_lie_inside(unsqueeze_dim, cos, q, k):
        q, k = _rope_of_pair_of_tokens(q.transpose(1, 2), k.transpose(1, 2), *tables, unsqueeze_dim=2, **options)
        return q.transpose(1, 2), k.transpose(1, 2)
    return _rope_of_pair(q, k, *tables, unsqueeze_dim=unsqueeze_dim, **options)


def _heads_lie_inside(head_axis: int, table: Tensor, *tensors: Tensor) -> bool:
    """Attention layers make `[batch, heads, sequence, head_dim]` as a transposed view. Working on the memory's own
    order spares a pass over it."""
    return (
        head_axis in (1, -3)
        and table.ndim < 4
        and all(t.ndim == 4 and t.transpose(1, 2).is_contiguous() for t in tensors)
    )


def _rows_for_padding(tables: tuple[Tensor, Tensor], head_axis: int, x: Tensor, *others: Tensor) -> list[Tensor]:
    """The tables with a row for each token. None of them if the tokens fill a bucket, or if the op will refuse."""
    if x.ndim < 3 or not isinstance(head_axis, int) or head_axis not in (-3, -2, x.ndim - 3, x.ndim - 2):
        return []
    *batch, length = tokens = [size for axis, size in enumerate(x.shape[:-1]) if axis != head_axis % x.ndim]
    if bucket(math.prod(tokens)) == math.prod(tokens) or any(other.ndim != x.ndim for other in others):
        return []
    cos, sin = (table.squeeze(head_axis) if table.ndim == x.ndim else table for table in tables)
    if not 2 <= cos.ndim < x.ndim or tables[0].shape != tables[1].shape:
        return []
    *table_batch, positions, _ = cos.shape
    allowed = batch if len(table_batch) == len(batch) else [1] * len(table_batch)
    if positions < length or any(size not in (1, full) for size, full in zip(table_batch, allowed, strict=True)):
        return []
    return [table[..., :length, :].expand(*tokens, -1) for table in (cos, sin)]


def _laid_out_as(x: Tensor, head_axis: int, rotated: Tensor) -> Tensor:
    """Callers may `view` the result as they could `x`."""
    rotated = rotated.movedim(-2, head_axis)
    return rotated.contiguous() if x.is_contiguous() else rotated
