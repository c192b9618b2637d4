"""Tells the user when a batch is too short for patched layers to repay their host time."""

import torch
from torch import Tensor

from interop.patching import log

# A layer's GPU time grows with tokens * hidden**2, and its host time does not. On an H100 they meet near here.
_BREAK_EVEN = 3 * 2**34
_ADVICE = (
    "At a hidden size of %d, batches of fewer than about %d tokens leave an H100 waiting for the host, and patched "
    'layers can then be slower than the model\'s own. patch_model(model, parts=["loss"]) avoids that, and still '
    "builds no logits."
)


@torch.compiler.disable
def warn_if_short(x: Tensor) -> None:
    """`x` holds the hidden states that enter a layer."""
    if x.is_cuda and torch.is_grad_enabled() and x.numel() * x.shape[-1] < _BREAK_EVEN:
        log.warn_once(_ADVICE, x.shape[-1], _BREAK_EVEN // x.shape[-1] ** 2)
