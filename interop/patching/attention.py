"""Our attention as one of transformers' `attn_implementation`s."""

import functools
from typing import Any, get_args

import torch
from torch import Tensor, nn

from interop.nn.attention import dot_product_attention
from interop.patching import callers, documents, mask
from interop.patching.mask import OTHERWISE
from pallas_kernels.internal import AttentionImplementation, require_choice

# The `torch` extra declares the same.
_OLDEST_TRANSFORMERS = "5.4"
# Keywords that `_attend` follows, or that do not change its result.
_SERVED_KEYWORDS = {"is_causal", "sliding_window", "softcap", "s_aux", *documents.MARKS}
_SERVED_KEYWORDS |= {"max_length_q", "max_length_k", "deterministic"}
# Keywords that change the scores, or ask for them, even where a layer only passes them on.
_UNSERVED_KEYWORDS = ("position_bias", "head_mask", "output_attentions", "cache", "block_table")


def register_attention(name: str = "pallas_kernels", *, implementation: AttentionImplementation | None = None) -> str:
    """Offers `dot_product_attention` to every transformers model, as `attn_implementation=name`.

    It serves causal self-attention with padding, packed documents, sliding windows, a softcap and sinks, and builds no
    mask of pairs. It raises on dropout, on any other mask or argument, and on keys from a cache. Recurrent and
    convolutional layers are not attention, so it does not keep documents apart in them.

    Args:
      name: What to call it.
      implementation: "mosaic", "portable", "cudnn", "xla", or None for the fastest.

    Returns:
      `name`, for `model.set_attn_implementation` or `from_pretrained`.
    """
    import transformers
    from packaging.version import Version

    if Version(transformers.__version__).release < Version(_OLDEST_TRANSFORMERS).release:
        raise ImportError(
            f"register_attention needs transformers {_OLDEST_TRANSFORMERS} or newer, and {transformers.__version__} is "
            "installed; upgrade it."
        )
    require_choice("implementation", implementation, (None, *get_args(AttentionImplementation)))
    if not isinstance(name, str) or not name.isidentifier() or any(word in name for word in ("flash", "flex", "sdpa")):
        raise ValueError(f"{name=} would not reach our attention; pass a plain word without flash, flex or sdpa in it.")
    if transformers.AttentionMaskInterface().get(name, mask.describe) is not mask.describe:
        raise ValueError(f"{name=} is already another attention's; pass a name of your own.")
    transformers.AttentionInterface.register(name, functools.partial(_attend, implementation))
    transformers.AttentionMaskInterface.register(name, mask.describe)
    return name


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
        raise ValueError(f"{dropout=}, but our attention has none; set attention_dropout=0 in the config, {OTHERWISE}.")
    _require_served(module, kwargs)
    mask.require_no_cache(query.shape[2], key.shape[2])
    if isinstance(attention_mask, mask.CausalMask):
        is_causal, window = True, attention_mask.window
        ids = attention_mask.segment_ids(documents.marks_in(kwargs))
    else:
        # Some layers, such as those of a vision tower, get no mask at all.
        is_causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
        ids, window = None, kwargs.get("sliding_window")
        if attention_mask is not None or (window and not is_causal):
            raise ValueError(
                "Our attention takes no ready-made mask; pass a [batch, length] attention_mask, or position_ids that "
                f"restart at each document, {OTHERWISE}."
            )
        marks = documents.marks_in(kwargs) + (documents.marks_of_running_models() if is_causal else [])
        if marks and documents.starts(marks, torch.ones_like(query[:, 0, :, 0], dtype=torch.bool)).any():
            raise ValueError(
                f"{type(module).__name__} builds no mask, so our attention cannot keep packed documents apart; pass "
                "one in each row."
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


def _require_served(module: nn.Module, keywords: dict[str, Any]) -> None:
    """What a layer adds is meant for its attention. What it only passes on, as a trainer's keywords, is not."""
    passed_on = next((given for called, given in callers.calls() if called is module), {})
    for name, value in keywords.items():
        if value is None or value is False or name in _SERVED_KEYWORDS:
            continue
        if name in _UNSERVED_KEYWORDS or passed_on.get(name) is not value:
            raise ValueError(f"Our attention cannot serve {name}; leave it out, {OTHERWISE}.")
