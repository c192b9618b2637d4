"""The linear layer in front of the fused loss, and its three matmuls."""

import dataclasses
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.dispatch import Implementation
from pallas_kernels.fp8_scales import E5M2
from pallas_kernels.ops.checks import float_array, require_choice
from pallas_kernels.ops.linear.contraction import Contraction, Term
from pallas_kernels.ops.loss.options import LossOptions
from pallas_kernels.ops.loss.targets import Classes, at_columns
from pallas_kernels.ops.tiling.loop import round_up
from pallas_kernels.varying import vary, varying_axes

WeightLayout = Literal["VH", "HV"]


class Gradients[T](NamedTuple):
    """One value for each differentiable input."""

    x: T
    weight: T
    bias: T


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LocalHead:
    weight: jax.Array  # in the activations' dtype
    bias: jax.Array | None  # float32
    classes: Classes
    implementation: Implementation = dataclasses.field(metadata={"static": True})  # of the matmuls
    class_axis: int = dataclasses.field(metadata={"static": True})  # of the weight
    # The weight's gradient starts at this hidden feature.
    first_trained: int = dataclasses.field(default=0, metadata={"static": True})

    @property
    def columns(self) -> int:
        return self.weight.shape[self.class_axis]

    @property
    def hidden(self) -> int:
        return self.weight.shape[1 - self.class_axis]

    @property
    def gradient_shape(self) -> tuple[int, int]:
        return self.oriented(self.columns, self.hidden - self.first_trained)

    def oriented[T](self, along_classes: T, along_hidden: T) -> tuple[T, T]:
        """The two values in the order of the weight's axes."""
        return (along_classes, along_hidden) if self.class_axis == 0 else (along_hidden, along_classes)

    def padded(self, columns: int, hidden: int) -> "LocalHead":
        """The same head, with zeros added up to the given sizes."""
        extra = columns - self.columns
        bias, weights = jax.tree.map(lambda vector: jnp.pad(vector, (0, extra)), (self.bias, self.classes.weights))
        weight = jnp.pad(self.weight, self.oriented((0, extra), (0, hidden - self.hidden)))
        return dataclasses.replace(self, weight=weight, bias=bias, classes=self.classes._replace(weights=weights))

    def part(self, start: jax.Array, columns: int) -> Self:
        """The head of `columns` classes from `start` on."""
        bias, weights = jax.tree.map(
            lambda vector: lax.dynamic_slice_in_dim(vector, start, columns), (self.bias, self.classes.weights)
        )
        classes = self.classes._replace(class_count=self.classes.class_count - start, weights=weights)
        weight = lax.dynamic_slice_in_dim(self.weight, start, columns, self.class_axis)
        return dataclasses.replace(self, weight=weight, bias=bias, classes=classes)

    def logits(self, x: jax.Array, *, rounded: bool = False) -> jax.Array:
        """Before scale and cap. They are float32, or if `rounded` and there is no bias, of the dtype of `x`."""
        logits = self._times(x, self.class_axis == 0, x.dtype if rounded and self.bias is None else jnp.float32)
        return logits if self.bias is None else logits + self.bias[None]

    def target_logits(self, x: jax.Array, column: jax.Array, options: LossOptions) -> jax.Array:
        """Each token's capped logit at its target, from whichever shard holds it."""
        logits = self._at_targets(x, column)
        logits = jnp.where(column >= 0, logits, 0)
        if self.bias is not None:
            logits += at_columns(self.bias, column)
        return vary(options.transform(lax.psum(logits, options.vocab_axis)), varying_axes(logits))

    def _at_targets(self, x: jax.Array, column: jax.Array) -> jax.Array:
        if self.class_axis == 0:
            return self._logits_at(x, column)
        # Columns are read an element at a time. In order, neighbours share their memory traffic.
        order = jnp.argsort(column)
        ordered = self._logits_at(lax.optimization_barrier(x[order].T), column[order])
        return jnp.zeros_like(ordered).at[order].set(ordered, unique_indices=True)

    def _logits_at(self, x: jax.Array, column: jax.Array) -> jax.Array:
        """One dot product for each token; the tokens of `x` lie along the weight's class axis."""
        chosen = jnp.take(self.weight, column, axis=self.class_axis, mode="clip")
        return (x.astype(jnp.float32) * chosen.astype(jnp.float32)).sum(axis=1 - self.class_axis)

    def x_gradient(self, logit_gradient: jax.Array) -> jax.Array:
        return self._times(logit_gradient, self.class_axis == 1, jnp.float32)

    def weight_gradient(self, logit_gradient: jax.Array, x: jax.Array, total: jax.Array | None) -> jax.Array:
        operands = self.oriented(logit_gradient, x[:, self.first_trained :])
        return Contraction(self.implementation).over_tokens(*operands, jnp.float32, total)

    def _times(self, rows: jax.Array, transposed: bool, dtype: DTypeLike) -> Any:
        return Contraction(self.implementation).sum_of_terms([Term(rows, self.weight, transposed)], dtype=dtype)


class LogitGradient(NamedTuple):
    """A block of the logits' gradient, with its scales kept apart so that they cost no pass over it."""

    matrix: jax.Array  # in the activations' dtype, or E5M2
    row_scale: jax.Array | None = None  # applied to the small operand of each matmul
    scale: jax.Array | None = None  # a scalar, applied to each matmul

    def times(self, per_row: jax.Array) -> "LogitGradient":
        if self.scale is None:
            return self._replace(row_scale=per_row if self.row_scale is None else self.row_scale * per_row)
        # In float16 the rows' scales must stay near 1.
        largest = jnp.where(jnp.isfinite(per_row), jnp.abs(per_row), 0).max()
        return LogitGradient(self.matrix, per_row / jnp.where(largest == 0, 1, largest), self.scale * largest)

    def pull_back(
        self, x: jax.Array, head: LocalHead, wanted: Gradients[bool], totals: Gradients[Any] | None = None
    ) -> Gradients[jax.Array | None]:
        """The wanted gradients of this block, in float32. Those of weight and bias are added to any `totals`."""
        row_scale = 1.0 if self.row_scale is None else self.row_scale[:, None]
        dtype = jnp.float32 if self.matrix.dtype == E5M2 else x.dtype
        scaled_x = (x.astype(x.dtype if self.row_scale is None else jnp.float32) * row_scale).astype(dtype)
        # Where it can, the matmul adds to the total itself.
        _, total, bias_total = totals or (None, None, None)
        in_place = total if total is not None and total.dtype == jnp.float32 and self.scale is None else None
        gradients = Gradients[Any](
            head.x_gradient(self.matrix) * row_scale if wanted.x else None,
            head.weight_gradient(self.matrix, scaled_x, in_place) if wanted.weight else None,
            (self.matrix.astype(jnp.float32) * row_scale).sum(axis=0) if wanted.bias else None,
        )
        dx, *summed = gradients if self.scale is None else jax.tree.map(lambda each: each * self.scale, gradients)
        pending = zip((total if in_place is None else None, bias_total), summed, strict=True)
        return Gradients(dx, *(new if old is None else old + new.astype(old.dtype) for old, new in pending))


def padded_to(multiple: int, x: jax.Array, head: LocalHead) -> tuple[jax.Array, LocalHead]:
    """With zeros added up to a `multiple` of hidden features and of columns."""
    hidden, columns = round_up(max(head.hidden, 1), multiple), round_up(head.columns, multiple)
    return jnp.pad(x, ((0, 0), (0, hidden - head.hidden))), head.padded(columns, hidden)


def checked_head(
    prefix: str, x: ArrayLike, weight: ArrayLike, layout: WeightLayout
) -> tuple[jax.Array, jax.Array, int]:
    """The two arrays, and the weight's class axis. Messages put `prefix` before the arguments' names."""
    x, weight = float_array(f"{prefix}x", x), float_array(f"{prefix}weight", weight)
    require_choice(f"{prefix}weight_layout", layout, ("VH", "HV"))
    class_axis = layout.index("V")
    if x.ndim == 0 or weight.ndim != 2 or weight.shape[1 - class_axis] != x.shape[-1]:
        expected = "[vocabulary, hidden]" if class_axis == 0 else "[hidden, vocabulary]"
        raise ValueError(
            f"{prefix}x has shape {x.shape} and {prefix}weight {weight.shape}; with {prefix}weight_layout={layout!r} "
            f"they must be [..., hidden] and {expected}."
        )
    return x, weight, class_axis
