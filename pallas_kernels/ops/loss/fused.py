"""Fused linear cross-entropy: the loss of `x @ weight.T` without ever holding those logits."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels import dispatch
from pallas_kernels.dispatch import Implementation
from pallas_kernels.ops.checks import float_array, require_choice
from pallas_kernels.ops.lora import adapters
from pallas_kernels.ops.loss import results, schedules
from pallas_kernels.ops.loss.head import WeightLayout
from pallas_kernels.ops.loss.options import (
    AxisNames,
    LossOptions,
    Reduction,
    checked_labels,
    checked_per_class,
    checked_token_weights,
    require_integer,
    true_vocab_size,
)
from pallas_kernels.ops.loss.targets import describe_targets
from pallas_kernels.sharding import run_on_shards
from pallas_kernels.varying import vary_together

_NAME = "fused_linear_cross_entropy"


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
    vocab_axis: AxisNames = None,
    data_axis: AxisNames = None,
    chunk_size: int | None = None,
    low_memory: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """The cross-entropy of the logits `x @ weight.T + bias`, with gradients for `x`, `weight` and `bias`.

    Args:
      x: `[..., hidden]`. The products run in its dtype.
      weight: `[vocabulary, hidden]`, or `[hidden, vocabulary]` with `weight_layout="HV"`.
      labels: Integers `[...]`. One out of range raises if its value is known, and gives NaN under tracing.
      bias: `[vocabulary]`, added before the cap.
      ce_weight: `[vocabulary]` class weights, as in PyTorch.
      ignore_index: Tokens with this label add nothing, and cost next to nothing.
      lse_square_scale: The weight of the z-loss, the squared logsumexp.
      label_smoothing: The share of the target that is spread over all classes.
      reduction: "mean" over the kept tokens (0 if there are none), "sum", or "none".
      softcap: Replaces each logit z by `softcap * tanh(z / softcap)`.
      accum_dtype: Of the running sums of the weight's and the bias's gradients; None means float32.
      use_token_scaling: Multiplies each token's loss by its target's probability, taken as a constant.
      return_z_loss: See `CrossEntropyOutput`, as for the next three.
      return_token_accuracy: Also return the accuracy.
      return_predicted_tokens: Also return each token's argmax.
      return_logsumexp: Also return each token's logsumexp.
      token_weights: Constants `[...]` that multiply each token's loss. "mean" keeps its denominators.
      lora_a: With `lora_b`, an adapter or a stack of them as in `lora_linear`, in the order of `weight_layout`.
      lora_b: Has as many classes as the weight. The op holds a copy of the two joined, but no gradient of that size
        unless the weight is differentiated.
      adapter_ids: Chooses from a stack, as in `lora_linear`.
      weight_layout: "VH", PyTorch's order, or "HV", Flax's. Neither is transposed in memory.
      vocab_size: The true number of classes, where the weight is padded with finite values.
      vocab_axis: Inside `shard_map`, the mesh axes that split the vocabulary.
      data_axis: Inside `shard_map`, the mesh axes that split the tokens. "mean" and "sum" are then global.
      chunk_size: About how many tokens' logits exist at a time.
      low_memory: Recompute the logits in the backward pass, which takes a third more time and little memory.
      implementation: "mosaic", "xla", or None for the fastest that serves these arguments.

    Returns:
      The float32 loss, or a `CrossEntropyOutput` if any `return_*` flag is set.
    """
    x, weight = float_array("x", x), float_array("weight", weight)
    require_choice("weight_layout", weight_layout, ("VH", "HV"))
    class_axis = weight_layout.index("V")
    if x.ndim == 0 or weight.ndim != 2 or weight.shape[1 - class_axis] != x.shape[-1]:
        expected = "[vocabulary, hidden]" if class_axis == 0 else "[hidden, vocabulary]"
        raise ValueError(
            f"x has shape {x.shape} and weight {weight.shape}; with weight_layout={weight_layout!r} they must be "
            f"[..., hidden] and {expected}."
        )
    if chunk_size is not None:
        require_integer("chunk_size", chunk_size, 1, 2**31 - 1)
        chunk_size = int(chunk_size)
    accum_dtype = jnp.dtype(jnp.float32 if accum_dtype is None else accum_dtype)
    require_choice("accum_dtype", accum_dtype.name, ("float32", "bfloat16", "float16"))
    columns = weight.shape[class_axis]
    options = LossOptions(
        vocab_size=true_vocab_size(vocab_size, columns, vocab_axis),
        ignore_index=ignore_index,
        lse_square_scale=lse_square_scale,
        label_smoothing=label_smoothing,
        reduction=reduction,
        softcap=softcap,
        use_token_scaling=use_token_scaling,
        return_z_loss=return_z_loss,
        return_token_accuracy=return_token_accuracy,
        return_predicted_tokens=return_predicted_tokens,
        return_logsumexp=return_logsumexp,
    )
    stack = adapters.checked_stack("", lora_a, lora_b, (x.shape[-1], columns), transposed=class_axis == 0)
    weight_dims = " ".join(weight_layout.lower())
    outputs = run_on_shards(
        _NAME,
        _on_shard,
        f"... h, {weight_dims}, ..., v, v, ..., _ h _, _ _ v, ... -> {results.sharding_rule(options)}",
        x,
        weight,
        checked_labels(labels, x.shape[:-1], options),
        checked_per_class("bias", bias, columns, options.vocab_size, vocab_axis),
        checked_per_class("ce_weight", ce_weight, columns, options.vocab_size, vocab_axis),
        checked_token_weights(token_weights, x.shape[:-1]),
        *(stack or (None, None)),
        adapters.checked_ids(adapter_ids, x.shape[:-1], [stack]),
        whole="h",
        named={"v": "vocab_axis", "...": "data_axis"},
        vocab_axis=vocab_axis,
        data_axis=data_axis,
        options=options,
        implementation=implementation,
        class_axis=class_axis,
        accum_dtype=accum_dtype,
        chunk_size=chunk_size,
        low_memory=low_memory,
    )
    return results.for_caller(outputs, options)


def _on_shard(
    x: jax.Array,
    weight: jax.Array,
    *others: jax.Array | None,
    vocab_axis: AxisNames,
    data_axis: AxisNames,
    options: LossOptions,
    implementation: Implementation | None,
    **choices: Any,
) -> results.Results:
    obstacle = None if x.dtype == jnp.bfloat16 else f"x is {x.dtype}, and the kernel takes bfloat16"
    choice = dispatch.choose(_NAME, implementation, x, weight, needs_hopper=True, obstacle=obstacle)
    return _run(schedules.Schedule(options.on_axes(vocab_axis, data_axis), choice, **choices), x, weight, *others)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _run(
    schedule: schedules.Schedule,
    x: jax.Array,
    weight: jax.Array,
    labels: jax.Array,
    bias: jax.Array | None,
    ce_weight: jax.Array | None,
    token_weights: jax.Array | None,
    lora_a: jax.Array | None,
    lora_b: jax.Array | None,
    adapter_ids: jax.Array | None,
) -> results.Results:
    options, shape = schedule.options, labels.shape
    x, labels, token_weights = jax.tree.map(
        lambda array: array.reshape(math.prod(shape), *array.shape[len(shape) :]), (x, labels, token_weights)
    )
    if lora_a is not None and lora_b is not None:
        x, stack, adapter_ids = vary_together((x, adapters.Stack(lora_a, lora_b), adapter_ids))
        features, columns = adapters.rank_features(x, stack, adapter_ids, shape)
        x, lora_b = jnp.concatenate([x, features], axis=1), columns if schedule.class_axis else columns.T
    is_empty = labels.size == 0
    if is_empty:
        x, token_weights = jnp.pad(x, ((0, 1), (0, 0))), None
        labels = jnp.pad(labels, (0, 1), constant_values=options.ignore_index)
    classes, tokens = describe_targets(labels, ce_weight, token_weights, weight.shape[schedule.class_axis], options)
    inputs = vary_together(schedules.Inputs(x, weight, bias, lora_b, classes, tokens))
    tokens = inputs.tokens
    share, stats = schedules.loss_and_statistics(schedule, inputs)
    if options.return_logsumexp:
        ignored = schedules.statistics_of(schedule, ~tokens.kept, lax.stop_gradient(inputs))
        stats = stats._replace(logsumexp=jnp.where(tokens.kept, stats.logsumexp, ignored.logsumexp))
    if is_empty:
        share, stats, tokens = jax.tree.map(lambda array: array[:0] if array.ndim else array, (share, stats, tokens))
    return results.collect(share, stats, tokens, shape, options)
