"""What Gemma 4 needs in transformers: attention for its heads of 512."""

import copy
from typing import Any

_IN_BLOCKS = "causal_in_blocks"
_BLOCKS = 4


def prepare(model: Any) -> None:
    """cuDNN and FlashAttention refuse heads of 512, and FlexAttention fits them only in tiny tiles.

    At that width plain matmuls beat SDPA's one remaining kernel, so the layers without a window take those.
    """
    import torch
    import transformers

    transformers.AttentionInterface.register(_IN_BLOCKS, causal_in_blocks)
    settings = copy.copy(model.config)
    settings._attn_implementation = _IN_BLOCKS
    for layer in model.model.layers:
        if not layer.self_attn.is_sliding:
            layer.self_attn.config = settings
        # The stride of a layer's own embedding would tie its graph to the model's depth, which a rehearsal lacks.
        layer.register_forward_pre_hook(lambda _, inputs: tuple(each.contiguous() for each in inputs))
    model.model.project_per_layer_inputs = torch.compile(model.model.project_per_layer_inputs, dynamic=False)


def causal_in_blocks(module: Any, query: Any, key: Any, value: Any, mask: Any, scaling: float, **_: Any) -> Any:
    """For rows of one document. Each block of queries meets the keys up to its end, and keeps no scores."""
    import torch
    from torch.utils.checkpoint import checkpoint

    outputs, stop = [], 0
    for block in query.chunk(_BLOCKS, dim=2):
        stop += block.shape[2]
        outputs.append(checkpoint(_attend, block, key[:, :, :stop], value[:, :, :stop], scaling, use_reentrant=False))
    return torch.cat(outputs, dim=1), None


def _attend(query: Any, key: Any, value: Any, scaling: float) -> Any:
    import torch

    batch, heads, rows, size = query.shape
    places = torch.arange(key.shape[2], device=key.device)
    scores = (query.reshape(batch, key.shape[1], -1, size) @ key.mT).view(batch, heads, rows, -1)
    scores = (scores.float() * scaling).masked_fill(places > places[-rows:, None], -torch.inf)
    weights = scores.softmax(-1).to(value.dtype).view(batch, key.shape[1], -1, len(places))
    return (weights @ value).view(batch, heads, rows, -1).transpose(1, 2)
