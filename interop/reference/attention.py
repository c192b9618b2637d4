"""Attention, on the whole matrix of scores."""

import torch
from torch import Tensor

from interop.reference.precision import widened


def dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    local_window_size: int | tuple[int | None, int | None] | None = None,
    segment_ids: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    q = widened(query).transpose(-3, -2)
    k, v = (widened(x).transpose(-3, -2).repeat_interleave(query.shape[-2] // x.shape[-2], -3) for x in (key, value))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)

    left, right = local_window_size if isinstance(local_window_size, tuple | list) else (local_window_size,) * 2
    right = 0 if is_causal else right
    visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device)
    visible = visible if left is None else visible.triu(-left)
    visible = visible if right is None else visible.tril(right)
    if segment_ids is not None:
        ids = segment_ids[..., None, :, None]
        visible = visible & (ids == ids.mT) & (ids >= 0)

    # A sink is a key without a value. The lowest finite one takes all the weight of a query that sees nothing else.
    lowest = scores.new_full((1,), torch.finfo(scores.dtype).min)
    sink = (lowest if sinks is None else sinks.to(scores.dtype))[:, None, None].expand(*scores.shape[:-1], 1)
    weights = torch.cat([scores.where(visible, -torch.inf), sink], -1).softmax(-1)[..., :-1]
    dtype = torch.promote_types(query.dtype, torch.promote_types(key.dtype, value.dtype))
    return (weights @ v).transpose(-3, -2).to(dtype)
