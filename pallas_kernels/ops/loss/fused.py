"""Fused linear cross-entropy: the loss of `x @ weight.T` without ever holding those logits."""

from typing import Any

from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.dispatch import Implementation
from pallas_kernels.ops.loss import formulas, results
from pallas_kernels.ops.loss.core import linear_head, over_head
from pallas_kernels.ops.loss.head import WeightLayout
from pallas_kernels.ops.loss.options import Chunking, LossOptions, MeshAxes, Reduction, checked_transform


def fused_linear_cross_entropy(
    x: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    ce_weight: ArrayLike | None = None,
    ignore_index: int = -100,
    lse_square_scale: float = 0.0,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
    softcap: float | None = None,
    logit_scale: float = 1.0,
    temperature: float = 1.0,
    accum_dtype: DTypeLike | None = None,
    use_token_scaling: bool = False,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    return_logsumexp: bool = False,
    token_weights: ArrayLike | None = None,
    lora_a: ArrayLike | None = None,
    lora_b: ArrayLike | None = None,
    adapter_ids: ArrayLike | None = None,
    weight_layout: WeightLayout = "VH",
    vocab_size: int | None = None,
    vocab_axis: MeshAxes = None,
    data_axis: MeshAxes = None,
    chunk_size: int | None = None,
    low_memory: bool = False,
    keep_logits: bool = False,
    fp8: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """The cross-entropy of the logits `x @ weight.T + bias`, with gradients for `x`, `weight` and `bias`.

    Args:
      x: `[..., hidden]`. The matmuls run in its dtype.
      weight: `[vocabulary, hidden]`, or `[hidden, vocabulary]` with `weight_layout="HV"`.
      labels: Integers `[...]`. One out of range raises if its value is known, and gives NaN under tracing.
      bias: `[vocabulary]`, added before the cap.
      ce_weight: `[vocabulary]` class weights, as in PyTorch.
      ignore_index: Tokens with this label add nothing, and cost next to nothing.
      lse_square_scale: The weight of the z-loss, the squared logsumexp.
      label_smoothing: The share of the target that is spread over all classes.
      reduction: "mean" over the kept tokens (0 if there are none), "sum", or "none".
      softcap: Replaces each logit z by `softcap * tanh(z / softcap)`.
      logit_scale: Multiplies the logits, before the cap.
      temperature: Divides them, after the cap.
      accum_dtype: Of the running sums of the weight's and the bias's gradients; None means float32.
      use_token_scaling: Multiplies each token's loss by its target's probability, taken as a constant.
      return_z_loss: See `CrossEntropyOutput`, as for the next three.
      return_token_accuracy: Also return the accuracy.
      return_predicted_tokens: Also return each token's argmax.
      return_logsumexp: Also return each token's logsumexp, which costs ignored tokens one matmul.
      token_weights: Constants `[...]` that multiply each token's loss. "mean" keeps its denominators.
      lora_a: With `lora_b`, an adapter or a stack of them as in `lora_linear`, in the order of `weight_layout`.
      lora_b: Has as many classes as the weight. The op holds a copy of the two joined, but no gradient of that size
        unless the weight is differentiated.
      adapter_ids: Chooses from a stack, as in `lora_linear`.
      weight_layout: "VH", PyTorch's order, or "HV", Flax's. Neither is transposed in memory.
      vocab_size: The true number of classes, where the weight is padded with finite values. Vectors may be too.
      vocab_axis: Inside `shard_map`, the mesh axes that split the vocabulary.
      data_axis: Inside `shard_map`, the mesh axes that split the tokens. "mean" and "sum" are then global.
      chunk_size: About how many tokens' logits exist at a time. The fused kernels round it up to a multiple of 256.
      low_memory: Recompute the logits in the backward pass, which takes a third more time and little memory.
      keep_logits: Under "none", keep a `[tokens, vocabulary]` array for the backward pass, which spares it a matmul.
      fp8: Run all three matmuls in FP8, an adapter's `lora_b` included. Every result is that of the rounded logits.
      implementation: "mosaic", "portable", "xla", or None for the fastest that serves these arguments.

    Returns:
      The float32 loss, or a `CrossEntropyOutput` if any `return_*` flag is set.
    """
    head = linear_head(x, weight, bias, weight_layout, vocab_size, vocab_axis, lora_a, lora_b, adapter_ids)
    options = LossOptions(
        head.vocab_size,
        checked_transform("", softcap, logit_scale, temperature),
        ignore_index,
        reduction,
        lse_square_scale=lse_square_scale,
        label_smoothing=label_smoothing,
        token_factor=formulas.target_probability if use_token_scaling else None,
        fp8=bool(fp8),
        return_z_loss=return_z_loss,
        return_token_accuracy=return_token_accuracy,
        return_predicted_tokens=return_predicted_tokens,
        return_logsumexp=return_logsumexp,
    )
    op, chunking = "fused_linear_cross_entropy", Chunking(chunk_size, low_memory, keep_logits, accum_dtype)
    found = over_head(op, head, labels, options, chunking, data_axis, implementation, ce_weight, token_weights)
    return results.for_caller(found)
