"""The functions of a table's logits that never hold them: cross-entropy, token statistics, GRPO and distillation."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

import pallas_kernels
from flax_modules.layers import arguments
from flax_modules.layers import fp8 as fp8_option
from flax_modules.layers.vocabulary import shards
from flax_modules.layers.vocabulary.shards import HeadOperands, TableLayout
from flax_modules.layers.vocabulary.table import VocabularyTable
from flax_modules.parallel.token_split import TokenSplit
from pallas_kernels import TokenStatistics
from pallas_kernels.internal import (
    Placed,
    as_axes,
    checked_mask,
    laid_out_like,
    reads_sequences,
    report,
    require_varying_types,
)

# The ops' array arguments, by what they hold a value for.
_PER_CLASS = "bias", "ce_weight", "teacher_bias"
PER_TOKEN = "labels", "token_weights", "mask", "old_log_probs", "ref_log_probs", "segment_ids"
PER_TOKEN_OR_MORE = "advantages", "sampler_weights", "num_items_in_batch"
_GRPO_OPTIONS = tuple(inspect.signature(pallas_kernels.grpo_loss).parameters)
_OF_THE_WEIGHT = "weight_layout", "vocab_size", "vocab_axis", "lora_a", "lora_b", "teacher_weight_layout"


class VocabularyLosses(VocabularyTable):
    """Each method takes its op's options, less the ones that describe the weight. Labels are already shifted.

    `bias` and `ce_weight` are whole and unpadded. A scalar covers all tokens; inside the caller's `shard_map`, those
    along `data_axis`.
    """

    def loss(self, x: ArrayLike, labels: ArrayLike, *, adapter_ids: ArrayLike | None = None, **options: Any) -> Any:
        """`pallas_kernels.fused_linear_cross_entropy` of this table, with `causal_lm_loss`'s `num_items_in_batch`.

        An option `fp8` takes the place of the layer's.
        """
        call = _LossCall(self, x, adapter_ids, options | {"fp8": fp8_option.checked(options.get("fp8", self.fp8))})
        return call.run(shards.cross_entropy, labels=call.checked_labels(labels))

    def token_statistics(
        self, x: ArrayLike, labels: ArrayLike, *, adapter_ids: ArrayLike | None = None, **options: Any
    ) -> TokenStatistics:
        """`pallas_kernels.token_statistics` of this table."""
        call = _LossCall(self, x, adapter_ids, options)
        return call.run(pallas_kernels.token_statistics, labels=call.checked_labels(labels))

    def grpo_loss(
        self,
        x: ArrayLike,
        labels: ArrayLike,
        advantages: ArrayLike,
        *,
        adapter_ids: ArrayLike | None = None,
        **options: Any,
    ) -> Any:
        """`pallas_kernels.fused_linear_grpo_loss` of this table."""
        split = TokenSplit.current(jnp.shape(x)[:-1])
        if split and split.context and reads_sequences(**options):
            return self._grpo_loss_in_two_steps(x, labels, advantages, adapter_ids=adapter_ids, **options)
        call = _LossCall(self, x, adapter_ids, options, whole_rows=reads_sequences(**options))
        op = pallas_kernels.fused_linear_grpo_loss
        return call.run(op, labels=call.checked_labels(labels), advantages=advantages, marks="segment_ids")

    def _grpo_loss_in_two_steps(self, x: ArrayLike, labels: ArrayLike, advantages: ArrayLike, **options: Any) -> Any:
        """Sequences that are split keep the head's work split. Only their log-probabilities are joined."""
        of_objective = {name: options.pop(name) for name in _GRPO_OPTIONS if name in options}
        found = self.token_statistics(x, labels, **options)
        mask = jnp.asarray(labels) != options.get("ignore_index", -100)
        log_probs, entropy = (laid_out_like(mask, each) for each in (found.log_prob, found.entropy))
        result = pallas_kernels.grpo_loss(log_probs, advantages, mask, **of_objective)
        if not of_objective.get("return_metrics"):
            return result
        axes = as_axes(of_objective.get("data_axis"))
        total, count = lax.psum((lax.stop_gradient(entropy).sum(), mask.sum()), axes)
        return result[0], result[1] | {"entropy": total / jnp.maximum(count, 1)}

    def distillation_loss(
        self,
        x: ArrayLike,
        teacher_x: ArrayLike,
        teacher: VocabularyTable,
        *,
        adapter_ids: ArrayLike | None = None,
        teacher_adapter_ids: ArrayLike | None = None,
        vocab_size: int | None = None,
        **options: Any,
    ) -> jax.Array:
        """`pallas_kernels.fused_linear_distillation_loss` of this table against that of `teacher`.

        Args:
          teacher: An `LMHead` or `Embedding`, of any width, padding and parallelism. It gets no gradient.
          teacher_adapter_ids: The teacher's `adapter_ids`.
          vocab_size: The classes that the two share, where their `num_embeddings` differ. Both softmaxes end there.
        """
        if not isinstance(teacher, VocabularyTable):
            raise TypeError(f"teacher is a {type(teacher).__name__}; pass its LMHead, or its Embedding if it is tied.")
        call = _LossCall(self, x, adapter_ids, options)
        call.add_teacher(teacher, teacher_x, teacher_adapter_ids, _shared_classes(self, teacher, vocab_size))
        return call.run(pallas_kernels.fused_linear_distillation_loss, marks="mask")


class _LossCall:
    """Takes a layer's inputs onto the shards, and runs an op there."""

    def __init__(
        self,
        layer: VocabularyTable,
        x: ArrayLike,
        adapter_ids: ArrayLike | None,
        options: dict[str, Any],
        *,
        whole_rows: bool = False,
    ) -> None:
        for name in _OF_THE_WEIGHT:
            if name in options:
                raise TypeError(f"{name} describes the layer's own weight, so the layer sets it; leave it out.")
        self.layer, self.table, self.options = layer, layer._table, {"implementation": layer.implementation, **options}
        placement = layer._placement
        if (data_axis := self.options.pop("data_axis", None)) is not None:
            axes: tuple[Any, ...] = as_axes(data_axis)
            placement = dataclasses.replace(placement, data_axes=axes)
        region, x, weight = layer._enter(placement, x, whole_rows=whole_rows)
        self.region, self.token_shape = region, x.shape[:-1]
        self.head = HeadOperands(
            region.features(x, layer.features_padded), weight, layer._adapter_operands(region, adapter_ids)
        )
        self.teacher: HeadOperands | None = None
        self.teacher_table: TableLayout | None = None

    def checked_labels(self, labels: ArrayLike) -> jax.Array:
        return arguments.token_ids("labels", labels, self.table.vocab_size, self.options.get("ignore_index", -100))

    def add_teacher(self, teacher: VocabularyTable, x: ArrayLike, adapter_ids: ArrayLike | None, classes: int) -> None:
        region, placement = self.region, teacher._placement
        if region.axis in as_axes(placement.fsdp_axis):
            raise ValueError(
                f"The teacher's fsdp_axis={region.axis!r} is the student's axis; give it another, or None."
            )
        x = arguments.activations(x, teacher.dtype, teacher._param()[...])
        if x.shape[:-1] != self.token_shape:
            raise ValueError(f"teacher_x has shape {x.shape}; its tokens must be those of x, {self.token_shape}.")
        inputs = region.features(teacher._padded(region, x), teacher.features_padded)
        head = HeadOperands(
            dataclasses.replace(inputs, layout=inputs.layout[: len(self.token_shape)]),
            teacher._storage.operand(region, teacher._param(), x.dtype),
            teacher._adapter_operands(region, adapter_ids),
        )
        self.teacher = jax.tree.map(lambda part: dataclasses.replace(part, value=lax.stop_gradient(part.value)), head)
        self.table, self.teacher_table = dataclasses.replace(self.table, vocab_size=classes), teacher._table
        self.options["teacher_is_split"] = region.axis is not None and placement.axis == region.axis
        if (bias := self.options.get("teacher_bias")) is not None:
            bias = teacher._checked_per_class("teacher_bias", bias)[:classes]
            self.options["teacher_bias"] = jnp.pad(bias, (0, self.layer.num_embeddings - classes))

    def run(self, op: Callable[..., Any], marks: str | None = None, **arrays: ArrayLike) -> Any:
        """`marks` is the argument that `op` needs beside any labels to leave added tokens out."""
        region, given = self.region, self.options | arrays
        if self.layer.fp8 and op is not shards.cross_entropy:
            report(f"The head in {op.__name__}", self.head.x.value.dtype.name, "only the cross-entropy runs it in FP8")
        if marks and given.get(marks) is None:
            given[marks] = region.ones_if_padded()
        names = [name for name in given if name in _PER_CLASS + PER_TOKEN + PER_TOKEN_OR_MORE]
        operands = {name: self._operand(name, given.pop(name)) for name in names}
        manual_data_axes = tuple(name for name in region.placement.data_axes or () if name in region.mesh.manual_axes)
        if not region.mesh.are_all_axes_manual:
            require_varying_types("data_axis", manual_data_axes, region.mesh)
        totals, per_token = region.run(
            shards.run_op,
            self.head,
            self.teacher,
            operands,
            results=", ...",
            op=op,
            axis=region.axis,
            table=self.table,
            teacher_table=self.teacher_table,
            data_axis=manual_data_axes + region.data_axes or None,
            **_static(given),
        )
        return jax.tree.map(lambda a, b: b if a is None else a, totals, per_token, is_leaf=lambda leaf: leaf is None)

    def _operand(self, name: str, given: ArrayLike | None) -> Placed | None:
        if given is None:
            return None
        if name in _PER_CLASS:
            return self.layer._per_class(self.region, name, given)
        values, or_more = checked_mask(given) if name == "mask" else jnp.asarray(given), name in PER_TOKEN_OR_MORE
        if or_more and values.shape == (*self.token_shape[:-1], 1) != self.token_shape:
            values = values[..., 0]
        if name in ("labels", "segment_ids"):
            values = arguments.signed(values)
        fill = {"labels": self.options.get("ignore_index", -100), "segment_ids": -1}.get(name, 0)
        return self.region.per_token(name, values, or_sequence=or_more, fill=fill)


def _shared_classes(student: VocabularyTable, teacher: VocabularyTable, vocab_size: int | None) -> int:
    sizes = student.num_embeddings, teacher.num_embeddings
    if vocab_size is None and sizes[0] == sizes[1]:
        return sizes[0]
    if vocab_size is None or arguments.positive("vocab_size", vocab_size) > min(sizes):
        raise ValueError(
            f"vocab_size={vocab_size}, but the student has {sizes[0]} classes and the teacher {sizes[1]}. If they "
            f"share a tokenizer, pass its size, at most {min(sizes)}."
        )
    return int(vocab_size)


def _static(options: dict[str, Any]) -> dict[str, Any]:
    for name, value in options.items():
        if isinstance(value, jax.Array):
            raise TypeError(f"{name} is an array; pass a Python value, and make it a static argument under jit.")
    return options
