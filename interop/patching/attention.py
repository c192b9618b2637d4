"""Our attention as one of transformers' `attn_implementation`s."""

import functools
from collections.abc import Callable
from typing import Any, get_args

import torch
from torch import Tensor, nn

from interop.nn.attention import dot_product_attention
from pallas_kernels.internal import AttentionImplementation, require_choice

_OTHERWISE = 'or use attn_implementation="eager"'
# Keywords with which some models change the scores, or ask for them.
_UNSERVED_KEYWORDS = ("position_bias", "head_mask", "output_attentions", "cache", "block_table")


def register_attention(name: str = "pallas_kernels", *, implementation: AttentionImplementation | None = None) -> str:
    """Offers `dot_product_attention` to every transformers model, as `attn_implementation=name`.

    It serves causal self-attention with padding, packed documents, sliding windows, a softcap and sinks, and builds no
    mask of pairs. It raises on dropout, on any other mask, and on keys from a cache.

    Args:
      name: What to call it.
      implementation: "mosaic", "cudnn", "xla", or None for the fastest.

    Returns:
      `name`, for `model.set_attn_implementation` or `from_pretrained`.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    require_choice("implementation", implementation, (None, *get_args(AttentionImplementation)))
    if not isinstance(name, str) or not name.isidentifier() or any(word in name for word in ("flash", "flex", "sdpa")):
        raise ValueError(f"{name=} would not reach our attention; pass a plain word without flash, flex or sdpa in it.")
    if AttentionMaskInterface().get(name, _describe_mask) is not _describe_mask:
        raise ValueError(f"{name=} is already another attention's; pass a name of your own.")
    AttentionInterface.register(name, functools.partial(_attend, implementation))
    AttentionMaskInterface.register(name, _describe_mask)
    return name


class _CausalMask:
    """What transformers hands to each layer in place of a mask. `starts` and `real` are `[batch, length]`."""

    def __init__(self, starts: Tensor, real: Tensor, window: int | None) -> None:
        self.window, self._starts, self._real = window, starts, real
        self._ids: list[Tensor | None] = []

    def segment_ids(self, position_ids: Tensor | None, boundaries: Tensor | None) -> Tensor | None:
        """None where causality hides all that must be hidden. The host waits for that verdict once, for all layers."""
        if not self._ids:
            starts, real = self._starts.clone(), self._real
            # transformers leaves documents out of the mask beside a cache, even an empty one, or an `attention_mask`.
            if position_ids is not None and position_ids.ndim == 2:
                starts |= (position_ids.to(real.device) == 0) & real
            if boundaries is not None:
                if len(real) > 1:
                    raise ValueError(f"cu_seq_lens_q comes with {len(real)} rows; pass one, or position_ids alone.")
                starts[0] |= torch.isin(torch.arange(real.shape[1], device=real.device), boundaries.to(real.device))
            is_split = (real[:, 1:] & (starts[:, 1:] | ~real[:, :-1])).any()
            self._ids.append(starts.cumsum(1, dtype=torch.int32).where(real, -1) if is_split else None)
        return self._ids[0]


@torch.compiler.disable
def _describe_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Tensor],
    q_offset: int | Tensor = 0,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: Any,
) -> _CausalMask:
    """Reads transformers' rule for pairs of tokens along a few diagonals, and checks that it is one that we compute."""
    _require_no_cache(q_length, kv_length + int(q_offset))
    if attention_mask is not None and attention_mask.shape != (batch_size, q_length):
        raise ValueError(
            f"attention_mask has shape {tuple(attention_mask.shape)}; pass {(batch_size, q_length)}, {_OTHERWISE}."
        )
    refusal = ValueError(
        f"The model's mask is more than causal attention with a window, padding and packed documents; drop the rest, "
        f"{_OTHERWISE}."
    )
    # transformers asks for `vmap` where a model has added a rule of its own.
    if use_vmap:
        raise refusal
    reach = q_length if local_size is None else local_size
    powers = [1 << power for power in range(q_length.bit_length())]
    distances = torch.tensor([1, 0, reach - 1, reach, *powers, *(-power for power in powers)], device=device)
    rows, queries = (
        torch.arange(batch_size, device=device)[:, None, None],
        torch.arange(q_length, device=device)[:, None],
    )
    keys = (queries - distances).clamp(0, q_length - 1)
    seen = mask_function(rows, torch.zeros_like(rows[:1]), queries, keys).expand(batch_size, *keys.shape)
    starts = ~seen[..., 0]
    ids = starts.cumsum(1)
    if not torch.equal(seen, (keys <= queries) & (queries - keys < reach) & (ids[..., None] == ids[:, keys])):
        raise refusal
    return _CausalMask(starts, torch.ones_like(starts) if attention_mask is None else attention_mask.bool(), local_size)


@torch.compiler.disable
def _attend(
    implementation: AttentionImplementation | None,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes `[batch, heads, length, head size]`, and gives `[batch, length, heads, head size]`."""
    if dropout:
        raise ValueError(
            f"{dropout=}, but our attention has none; set attention_dropout=0 in the config, {_OTHERWISE}."
        )
    for keyword in _UNSERVED_KEYWORDS:
        if kwargs.get(keyword) is not None and kwargs[keyword] is not False:
            raise ValueError(f"Our attention cannot serve {keyword}; leave it out, {_OTHERWISE}.")
    _require_no_cache(query.shape[2], key.shape[2])
    if isinstance(attention_mask, _CausalMask):
        is_causal, window = True, attention_mask.window
        ids = attention_mask.segment_ids(kwargs.get("position_ids"), kwargs.get("cu_seq_lens_q"))
    else:
        # Some layers, such as those of a vision tower, get no mask at all.
        is_causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
        ids, window = None, kwargs.get("sliding_window")
        if attention_mask is not None or kwargs.get("cu_seq_lens_q") is not None or (window and not is_causal):
            raise ValueError(
                "Our attention takes no ready-made mask; pass a [batch, length] attention_mask, or position_ids that "
                f"restart at each document, {_OTHERWISE}."
            )
    output = dot_product_attention(
        *(array.transpose(1, 2) for array in (query, key, value)),
        scale=scaling,
        is_causal=is_causal,
        local_window_size=None if window is None or window >= query.shape[2] else (window - 1, 0),
        segment_ids=None if ids is None else ids.to(query.device),
        softcap=kwargs.get("softcap"),
        sinks=kwargs.get("s_aux"),
        implementation=implementation,
    )
    return output, None


def _require_no_cache(queries: int, keys: int) -> None:
    if queries != keys:
        raise ValueError(
            f"Our attention takes no keys from a cache or another sequence, but {queries} queries meet {keys} keys; "
            f"pass use_cache=False, {_OTHERWISE}."
        )
