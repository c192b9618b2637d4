"""The two passes over logits that exist in memory: one for each row's sums, one for their gradient."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.dispatch import Implementation
from pallas_kernels.mosaic.rows import logits as kernels
from pallas_kernels.ops.loss import formulas
from pallas_kernels.ops.loss.formulas import RowSums, Slopes
from pallas_kernels.ops.loss.options import LossOptions
from pallas_kernels.ops.loss.targets import Classes


@dataclasses.dataclass(frozen=True)
class LogitRows:
    """Logits `[tokens, columns]`, before scale and cap."""

    implementation: Implementation
    logits: jax.Array
    column: jax.Array  # each row's target, or -1
    active: jax.Array  # the kernels do not read the other rows
    classes: Classes
    options: LossOptions
    is_padded: bool = True

    @classmethod
    def pads(cls, columns: int, options: LossOptions) -> bool:
        """Whether any shard of a whole vocabulary of so many columns each has padding."""
        return options.vocab_size < columns * lax.axis_size(options.vocab_axis)

    def sums(self) -> RowSums:
        options = self.options
        if self.implementation == "xla":
            return formulas.row_sums(self.capped(), self.column, self.classes, options)
        wanted = {"weighted": options.label_smoothing > 0, "argmax": options.needs_argmax}
        parts = kernels.segment_sums(self.problem(), options.transform, **wanted, moment=options.needs_entropy)
        shift = parts["shift"].max(axis=1)
        rest, moment = formulas.shifted(parts["rest"], parts.get("moment"), parts["shift"] - shift[:, None])
        sums = RowSums(shift, rest.sum(axis=1), moment=None if moment is None else moment.sum(axis=1))
        if "weighted" in parts:
            sums = sums._replace(weighted=parts["weighted"].sum(axis=1))
        if "best_column" in parts:
            column = jnp.take_along_axis(parts["best_column"], parts["best"].argmax(axis=1, keepdims=True), axis=1)
            sums = sums._replace(best=parts["best"].max(axis=1), best_column=column[:, 0])
        return sums

    def gradient(self, slopes: Slopes, dtype: jnp.dtype, *, in_place: bool = False) -> jax.Array:
        """It is 0 in the rows that are not active."""
        if self.implementation == "mosaic":
            return kernels.gradient(
                self.problem(), self.options.transform, slopes.for_kernels, dtype, in_place=in_place
            )
        gradient = formulas.logit_gradient(self.capped(), self.column, slopes, self.classes, self.options)
        return jnp.where(self.active[:, None], gradient, 0).astype(dtype)

    def capped(self) -> jax.Array:
        return self.options.transform(self.logits.astype(jnp.float32))

    def problem(self) -> kernels.Problem:
        class_count = self.classes.class_count.astype(jnp.int32)[None] if self.is_padded else None
        class_weights = self.classes.weights if self.options.label_smoothing else None
        return kernels.Problem(self.logits, self.active.astype(jnp.int32), self.column, class_count, class_weights)
