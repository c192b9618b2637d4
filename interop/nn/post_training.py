"""The post-training losses, on tensors. Arguments are those of `pallas_kernels`."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import jax
import torch
from torch import Tensor

import pallas_kernels
from interop.bridge.autograd import autocast, torch_function
from interop.nn.buckets import tokenwise
from interop.nn.losses import IGNORED_LABELS, checked_labels, for_jax


def _with_detached_metrics(bridged: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(bridged)
    def loss(*args: Any, **options: Any) -> Any:
        result = bridged(*args, **options)
        return result if isinstance(result, Tensor) else (result[0], jax.tree.map(Tensor.detach, result[1]))

    return torch.compiler.disable(loss)


def _of_rollouts(op: Callable[..., Any], **fills: Any) -> Callable[..., Any]:
    constants = dict.fromkeys(("advantages", "old_log_probs", "ref_log_probs", "sampler_weights"), 0)
    bridged = _with_detached_metrics(tokenwise(op, keep_sequences=True, segment_ids=-1, **constants, **fills))

    def loss(*args: Any, **options: Any) -> Any:
        if isinstance(count := options.get("num_items_in_batch"), numbers.Real):
            # As a constant, each count would be compiled anew.
            options["num_items_in_batch"] = torch.tensor(float(count))
        if isinstance(ids := options.get("segment_ids"), Tensor) and not ids.is_signed() and ids.dtype != torch.bool:
            # The padding needs a negative id.
            options["segment_ids"] = ids.long()
        return bridged(*args, **for_jax(options))

    return torch.compiler.disable(functools.wraps(bridged)(loss))


dpo_loss = _with_detached_metrics(torch_function(pallas_kernels.dpo_loss))
simpo_loss = _with_detached_metrics(torch_function(pallas_kernels.simpo_loss))
cpo_loss = _with_detached_metrics(torch_function(pallas_kernels.cpo_loss))
orpo_loss = _with_detached_metrics(torch_function(pallas_kernels.orpo_loss))
kto_loss = _with_detached_metrics(torch_function(pallas_kernels.kto_loss))
grpo_loss = _of_rollouts(pallas_kernels.grpo_loss, feature_axes=0, log_probs=0, mask=0)

_fused_linear_grpo_loss = _of_rollouts(pallas_kernels.fused_linear_grpo_loss, x=0, adapter_ids=0, **IGNORED_LABELS)
_token_statistics = tokenwise(pallas_kernels.token_statistics, x=0, adapter_ids=0, **IGNORED_LABELS)
_distillation_loss = tokenwise(pallas_kernels.fused_linear_distillation_loss, x=0, teacher_x=0, mask=0, adapter_ids=0)


@torch.compiler.disable
def token_statistics(x: Tensor, weight: Tensor, labels: Tensor, **options: Any) -> Any:
    """`pallas_kernels.token_statistics`. `weight` is that of an `nn.Linear`."""
    with checked_labels(labels, weight, options) as labels:
        return _token_statistics(autocast(x), weight, labels, **options)


@torch.compiler.disable
def fused_linear_grpo_loss(x: Tensor, weight: Tensor, labels: Tensor, advantages: Tensor, **options: Any) -> Any:
    """`pallas_kernels.fused_linear_grpo_loss`. `weight` is that of an `nn.Linear`."""
    with checked_labels(labels, weight, options) as labels:
        return _fused_linear_grpo_loss(autocast(x), weight, labels, advantages, **options)


@torch.compiler.disable
def fused_linear_distillation_loss(
    x: Tensor, weight: Tensor, teacher_x: Tensor, teacher_weight: Tensor, *, mask: Tensor | None = None, **options: Any
) -> Tensor:
    """`pallas_kernels.fused_linear_distillation_loss`. The weights are those of `nn.Linear`s."""
    # The mask is what leaves a bucket's padding out.
    mask = x.new_ones(x.shape[:-1], dtype=torch.bool) if mask is None else mask
    teacher = autocast(teacher_x.detach()), teacher_weight.detach()
    return _distillation_loss(autocast(x), weight, *teacher, mask=mask, **for_jax(options))
