"""What every function of a head's logits shares: its checks, its way onto the shards, and its choice of path."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels import device, dispatch
from pallas_kernels.dispatch import Implementation
from pallas_kernels.mosaic.rows.logits import too_narrow
from pallas_kernels.ops.fp8 import quantize
from pallas_kernels.ops.linear import adapters
from pallas_kernels.ops.loss import results, schedules
from pallas_kernels.ops.loss.divergence import Teacher
from pallas_kernels.ops.loss.head import WeightLayout, checked_head
from pallas_kernels.ops.loss.options import (
    Chunking,
    LossOptions,
    MeshAxes,
    checked_labels,
    checked_per_class,
    checked_token_weights,
    true_vocab_size,
)
from pallas_kernels.ops.loss.passes import LossInputs, LossSchedule
from pallas_kernels.ops.loss.results import Results
from pallas_kernels.ops.loss.targets import describe_targets
from pallas_kernels.sharding import run_on_shards
from pallas_kernels.varying import vary_together


class LinearHead(NamedTuple):
    """The checked arguments that make the logits."""

    x: jax.Array
    weight: jax.Array
    bias: jax.Array | None
    class_axis: int  # of the weight
    vocab_size: int  # the true number of classes, over all shards
    vocab_axis: MeshAxes
    lora: tuple[jax.Array | None, ...]  # the two factors, and the adapter ids

    @property
    def columns(self) -> int:
        return self.weight.shape[self.class_axis]


def linear_head(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    weight_layout: WeightLayout,
    vocab_size: int | None,
    vocab_axis: MeshAxes,
    lora_a: ArrayLike | None,
    lora_b: ArrayLike | None,
    adapter_ids: ArrayLike | None,
) -> LinearHead:
    x, weight, class_axis = checked_head("", x, weight, weight_layout)
    columns = weight.shape[class_axis]
    vocab_size = true_vocab_size(vocab_size, columns, vocab_axis)
    stack = adapters.checked_stack("", lora_a, lora_b, (x.shape[-1], columns), transposed=class_axis == 0)
    lora = *(stack or (None, None))[:2], adapters.checked_ids(adapter_ids, x.shape[:-1], [stack])
    bias = checked_per_class("bias", bias, columns, vocab_size, vocab_axis)
    return LinearHead(x, weight, bias, class_axis, vocab_size, vocab_axis, lora)


def over_head(
    op: str,
    head: LinearHead,
    labels: ArrayLike,
    options: LossOptions,
    chunking: Chunking,
    data_axis: MeshAxes,
    implementation: Implementation | None,
    ce_weight: ArrayLike | None = None,
    token_weights: ArrayLike | None = None,
    *,
    context: jax.Array | None = None,
    teacher: Teacher | None = None,
) -> Results:
    """Most arguments are those of `fused_linear_cross_entropy`.

    Args:
      op: The public name.
      context: `[..., n]` float32 constants of each token, for `LossOptions.token_factor`.
      teacher: For `LossOptions.divergence`. Its weight has as many classes as the head's.
    """
    tokens, weight_dims = head.x.shape[:-1], "h v" if head.class_axis else "v h"
    teacher_dims = "t v" if options.divergence and options.divergence.class_axis else "v t"
    outputs = run_on_shards(
        op,
        _on_shard,
        f"... h, {weight_dims}, ..., v, v, ..., ... c, _ h _, _ _ v, ..., ... t, {teacher_dims}, v "
        f"-> {results.sharding_rule(options)}",
        head.x,
        head.weight,
        checked_labels(labels, tokens, options),
        head.bias,
        checked_per_class("ce_weight", ce_weight, head.columns, head.vocab_size, head.vocab_axis),
        checked_token_weights(token_weights, tokens),
        lax.stop_gradient(context),
        *head.lora,
        *lax.stop_gradient(teacher or (None, None, None)),
        whole="h c t",
        hidden="h",
        named={"v": "vocab_axis", "...": "data_axis"},
        name=op,
        vocab_axis=head.vocab_axis,
        data_axis=data_axis,
        options=options,
        implementation=implementation,
        class_axis=head.class_axis,
        chunking=chunking,
    )
    return Results(*outputs)


def _on_shard(
    x: jax.Array,
    weight: jax.Array,
    *others: jax.Array | None,
    name: str,
    vocab_axis: MeshAxes,
    data_axis: MeshAxes,
    options: LossOptions,
    implementation: Implementation | None,
    class_axis: int,
    chunking: Chunking,
) -> tuple[jax.Array | None, ...]:
    # The exponentials need bfloat16's range, and their epilogue the wgmma main loop.
    fuses = x.dtype == jnp.bfloat16 and dispatch.takes_hopper(implementation, x, weight)
    narrow = None if fuses else too_narrow(weight.shape[class_axis])
    obstacle = quantize.hardware_obstacle(device.current_gpu(x, weight) or device.target_gpu()) if options.fp8 else None
    choice = dispatch.choose(name, implementation, x, weight, obstacle=obstacle, xla_wins=narrow)
    schedule = LossSchedule(
        options.on_axes(vocab_axis, data_axis),
        choice,
        fuses and choice == "mosaic",
        class_axis,
        chunking,
        portable=implementation == "portable" and not options.fp8,
    )
    return tuple(_run(schedule, x, weight, *others))


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _run(
    schedule: LossSchedule,
    x: jax.Array,
    weight: jax.Array,
    labels: jax.Array,
    bias: jax.Array | None,
    ce_weight: jax.Array | None,
    token_weights: jax.Array | None,
    context: jax.Array | None,
    lora_a: jax.Array | None,
    lora_b: jax.Array | None,
    adapter_ids: jax.Array | None,
    teacher_x: jax.Array | None,
    teacher_weight: jax.Array | None,
    teacher_bias: jax.Array | None,
) -> Results:
    options, shape = schedule.options, labels.shape
    x, labels, token_weights, context, teacher_x = jax.tree.map(
        lambda array: array.reshape(math.prod(shape), *array.shape[len(shape) :]),
        (x, labels, token_weights, context, teacher_x),
    )
    if lora_a is not None and lora_b is not None:
        x, columns = adapters.with_rank_features(x, adapters.Adapters(lora_a, lora_b, adapter_ids), shape)
        lora_b = columns if schedule.class_axis else columns.T
    is_empty = labels.size == 0
    if is_empty:
        x, context, teacher_x = jax.tree.map(lambda rows: jnp.pad(rows, ((0, 1), (0, 0))), (x, context, teacher_x))
        labels, token_weights = jnp.pad(labels, (0, 1), constant_values=options.ignore_index), None
    classes, tokens = describe_targets(labels, ce_weight, token_weights, weight.shape[schedule.class_axis], options)
    teacher = None if teacher_x is None or teacher_weight is None else Teacher(teacher_x, teacher_weight, teacher_bias)
    inputs = vary_together(LossInputs(x, weight, bias, lora_b, classes, tokens._replace(context=context), teacher))
    tokens = inputs.tokens
    shares, stats = schedules.loss_and_statistics(schedule, inputs)
    if options.return_logsumexp:
        ignored = schedules.statistics_of(schedule, ~tokens.kept, lax.stop_gradient(inputs))
        stats = stats._replace(logsumexp=jnp.where(tokens.kept, stats.logsumexp, ignored.logsumexp))
    if is_empty:
        shares, stats, tokens = jax.tree.map(lambda array: array[:0] if array.ndim else array, (shares, stats, tokens))
    return results.collect(shares, stats, tokens, shape, options)
