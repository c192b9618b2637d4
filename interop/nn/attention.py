"""Attention, on tensors."""

import contextlib
from typing import Any

import torch
from torch import Tensor

import pallas_kernels
from interop.bridge.autograd import autocast, torch_function
from interop.nn.buckets import bucket, padded

_attention = torch_function(pallas_kernels.dot_product_attention)


@torch.compiler.disable
def dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, *, segment_ids: Tensor | None = None, **options: Any
) -> Tensor:
    """`pallas_kernels.dot_product_attention`, with its options and its layout: `[..., length, heads, head size]`.

    `deterministic` follows `torch.use_deterministic_algorithms` unless it is given.
    """
    arrays = [autocast(array) for array in (query, key, value)]
    options.setdefault("deterministic", torch.are_deterministic_algorithms_enabled())
    if _can_pad(arrays, segment_ids, options):
        ids = segment_ids
        # No causal query sees the padding after it. Any other must be told by ids.
        if ids is None and not options.get("is_causal"):
            ids = query.new_zeros(query.shape[:-2], dtype=torch.int32)
        ids = None if ids is None else padded(ids, -1, -1)
        # On an error the op gets the arguments as they came, so that its message shows the caller's own shapes.
        with contextlib.suppress(ValueError):
            output = _attention(*(padded(array, -3) for array in arrays), segment_ids=ids, **options)
            return output.narrow(-3, 0, query.shape[-3]).contiguous()
    return _attention(*arrays, segment_ids=segment_ids, **options)


def _can_pad(arrays: list[Tensor], segment_ids: Tensor | None, options: dict[str, Any]) -> bool:
    """Whether all have one length, which is no bucket, and the padding can be hidden."""
    lengths = {array.shape[-3] if array.ndim >= 3 else 0 for array in arrays}
    if len(lengths) > 1 or bucket(length := lengths.pop()) == length:
        return False
    if segment_ids is None:
        return bool(options.get("is_causal")) or options.get("implementation") != "cudnn"
    return isinstance(segment_ids, Tensor) and segment_ids.is_signed() and segment_ids.shape[-1:] == (length,)
