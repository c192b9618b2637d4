"""The fused loss's `custom_vjp`: when the logits are computed, and what is kept of them.

Under "mean" and "sum" the cotangent is one scalar, so the forward rule makes the gradients while each chunk of logits
exists, and the backward rule only scales them: three products. Otherwise the backward rule recomputes the logits:
four products, but no float32 copy of the weight's gradient.

An adapter is further hidden features: `x` arrives with its rank features appended, and `lora_b` continues the weight.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import custom_vjp_primal_tree_values

from pallas_kernels.dispatch import Implementation
from pallas_kernels.mosaic.epilogues.loss import ALIGNMENT
from pallas_kernels.ops.loss import formulas, kernel_path, results, xla_path
from pallas_kernels.ops.loss.formulas import Statistics
from pallas_kernels.ops.loss.head import Gradients, Head
from pallas_kernels.ops.loss.options import LossOptions
from pallas_kernels.ops.loss.packing import Packing, even_chunk
from pallas_kernels.ops.loss.targets import Classes, Tokens
from pallas_kernels.ops.precision import common_dtype
from pallas_kernels.ops.wanted import Wanted


@dataclasses.dataclass(frozen=True)
class Schedule:
    options: LossOptions
    implementation: Implementation
    class_axis: int
    accum_dtype: jnp.dtype
    chunk_size: int | None
    low_memory: bool

    @property
    def path(self) -> Any:
        """`kernel_path` or `xla_path`, which have the same functions."""
        return kernel_path if self.implementation == "mosaic" else xla_path

    @property
    def recomputes(self) -> bool:
        return self.low_memory or self.options.reduction == "none" or not self.path.can_keep_logits(self.options)


class Inputs(NamedTuple):
    x: jax.Array
    weight: jax.Array
    bias: jax.Array | None
    lora_b: jax.Array | None
    classes: Classes
    tokens: Tokens


class _Saved(NamedTuple):
    """Its tree structure does not depend on what is differentiated; see `Wanted`."""

    wanted: Wanted
    shapes: list[Any]  # of x, weight, bias and lora_b: each is that of an empty array, after its first axis
    values: Any


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def loss_and_statistics(schedule: Schedule, inputs: Inputs) -> tuple[jax.Array, Statistics]:
    """This shard's share of the loss, and the statistics of the kept tokens."""
    stats = statistics_of(schedule, inputs.tokens.kept, inputs)
    return results.loss_share(stats, inputs.tokens, schedule.options), stats


def statistics_of(schedule: Schedule, selected: jax.Array, inputs: Inputs) -> Statistics:
    """The statistics of the `selected` tokens, and zeros for the others. No logits are stored."""
    x, head = _operands(schedule, inputs)
    return _scan(schedule, selected, x, head, inputs.tokens, Gradients(False, False, False))[0]


def _operands(schedule: Schedule, inputs: Inputs, first_trained: int = 0) -> tuple[jax.Array, Head]:
    x, weight, bias, lora_b, classes, _ = inputs
    if bias is not None:
        bias = jnp.where(classes.is_real(bias.size), bias.astype(jnp.float32), 0)
    weight = weight.astype(x.dtype)
    if lora_b is not None:
        weight = jnp.concatenate([weight, lora_b.astype(x.dtype)], axis=1 - schedule.class_axis)
    return schedule.path.aligned(x, Head(weight, bias, classes, schedule.class_axis, first_trained))


def _scan(
    schedule: Schedule, selected: jax.Array, x: jax.Array, head: Head, tokens: Tokens, wanted: Gradients[bool]
) -> tuple[Statistics, Gradients[Any]]:
    """One pass over the logits, in chunks of tokens: statistics, and the wanted gradients under a cotangent of 1."""
    options, path = schedule.options, schedule.path
    most = schedule.chunk_size or path.default_chunk(head, schedule.low_memory)
    packing = Packing.of(selected, even_chunk(selected.size, most, path.ROW_MULTIPLE))
    target_logits = head.target_logits(x, tokens.column, options)

    def visit(index: jax.Array) -> tuple[Any, Any]:
        rows, row_tokens, target_logit = packing.pack((x, tokens, target_logits), index)
        sums, gradient = path.scan_logits(rows, head, row_tokens.column, target_logit, options, keep=any(wanted))
        stats = formulas.statistics(sums, target_logit, head.classes, options)
        if not any(wanted):
            return (stats, None), (None, None)
        dx, *summed = gradient(formulas.slopes(stats, row_tokens, head.classes, options)).products(rows, head, wanted)
        return (stats, dx), jax.tree.map(lambda part: part.astype(schedule.accum_dtype), summed)

    per_token, summed = packing.over_chunks(visit)
    stats, dx = packing.unpack(per_token)
    return stats, Gradients(dx, *summed)


def _with_smoothing(gradients: Gradients[Any], x: jax.Array, head: Head, smoothing: jax.Array) -> Gradients[Any]:
    """Adds the smoothing term, which without a cap is the outer product of a token vector and a class vector."""
    weights = head.classes.dense_weights(head.columns)
    along_classes = jnp.expand_dims(weights, 1 - head.class_axis)
    dx, dweight, dbias = gradients
    if dx is not None:
        dx -= smoothing[:, None] * (along_classes * head.weight.astype(jnp.float32)).sum(axis=head.class_axis)[None]
    if dweight is not None:
        total_x = jnp.where(smoothing[:, None] == 0, 0, smoothing[:, None] * x.astype(jnp.float32)).sum(axis=0)
        outer = along_classes * jnp.expand_dims(total_x[head.first_trained :], head.class_axis)
        dweight = dweight.astype(jnp.float32) - outer
    if dbias is not None:
        dbias = dbias.astype(jnp.float32) - weights * smoothing.sum()
    return Gradients(dx, dweight, dbias)


def _forward(schedule: Schedule, primals: Any) -> tuple[tuple[jax.Array, Statistics], _Saved]:
    wanted = Wanted.of(primals[:4])
    inputs = x, weight, bias, lora_b, classes, tokens = custom_vjp_primal_tree_values(primals)
    shapes = jax.tree.map(lambda array: jnp.zeros((0, *array.shape)), [x, weight, bias, lora_b])
    options = schedule.options
    if schedule.recomputes:
        stats = statistics_of(schedule, tokens.kept, inputs)
        saved: Any = (inputs, stats)
    else:
        dtypes, first_trained = _needed(wanted, weight.shape[1 - schedule.class_axis])
        x, head = _operands(schedule, inputs, first_trained)
        stats, gradients = _scan(schedule, tokens.kept, x, head, tokens, Gradients(*(d is not None for d in dtypes)))
        smoothing = formulas.slopes(stats, tokens, classes, options).smoothing
        if smoothing is not None and schedule.path.leaves_out_smoothing(options):
            gradients = _with_smoothing(gradients, x, head, smoothing)
        saved = Gradients(*(jnp.zeros(0) if gradient is None else gradient for gradient in gradients))
    return (results.loss_share(stats, tokens, options), stats), _Saved(wanted, shapes, saved)


def _needed(wanted: Wanted, weight_hidden: int) -> tuple[Gradients[Any], int]:
    """The dtypes of the gradients to make, and the hidden feature at which the joined weight's starts."""
    x, weight, bias, lora_b = wanted.dtypes
    if lora_b is None:
        return Gradients(x, weight, bias), 0
    if weight is None:
        return Gradients(x, lora_b, bias), weight_hidden - weight_hidden % ALIGNMENT
    return Gradients(x, common_dtype(weight, lora_b), bias), 0


def _backward(schedule: Schedule, saved: _Saved, cotangents: tuple[Any, Any]) -> tuple[Any, ...]:
    cotangent, _ = cotangents
    if isinstance(cotangent, jax.custom_derivatives.SymbolicZero):
        return (None,)
    hidden_axis = 1 - schedule.class_axis
    weight_hidden = saved.shapes[1].shape[1 + hidden_axis]
    dtypes, first_trained = _needed(saved.wanted, weight_hidden)
    if schedule.recomputes:
        inputs, stats = saved.values
        options, tokens = schedule.options, inputs.tokens
        slopes = formulas.slopes(stats, tokens, inputs.classes, options, cotangent)
        x, head = _operands(schedule, inputs, first_trained)
        gradients = schedule.path.recomputed_gradients(
            x, head, tokens.kept, tokens.column, slopes, options, dtypes, schedule.accum_dtype, schedule.chunk_size
        )
    else:
        made = zip(saved.values, dtypes, strict=True)
        gradients = Gradients(
            *(None if dtype is None else unit.astype(jnp.float32) * cotangent for unit, dtype in made)
        )

    def like_input(gradient: jax.Array, start: int, empty: Any, dtype: jnp.dtype | None) -> jax.Array | None:
        if dtype is None:
            return None
        rest = lax.slice_in_dim(gradient, start, None, axis=hidden_axis) if start else gradient
        return lax.slice(rest, (0,) * rest.ndim, empty.shape[1:]).astype(dtype)

    starts = 0, 0, 0, weight_hidden - first_trained
    found = map(like_input, (*gradients, gradients.weight), starts, saved.shapes, saved.wanted.dtypes)
    return (Inputs._make([*found, None, None]),)


loss_and_statistics.defvjp(_forward, _backward, symbolic_zeros=True)
