"""The options that every cross-entropy takes, and the checks of its arguments."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels.logits import Transform
from pallas_kernels.ops.checks import (
    finite_number,
    float_array,
    require_choice,
    require_integer,
    require_shape,
    stray_id,
)
from pallas_kernels.sharding.call import as_axes

Reduction = Literal["mean", "sum", "none"]
MeshAxes = Hashable | tuple[Hashable, ...] | None

_INT32 = np.iinfo(np.int32)


@dataclasses.dataclass(frozen=True)
class Divergence:
    """What distillation compares the logits with, in place of the labels."""

    beta: float
    transform: Transform  # the teacher's
    class_axis: int  # of the teacher's weight


@dataclasses.dataclass(frozen=True)
class Chunking:
    """The arguments of `fused_linear_cross_entropy` that trade time for memory. Making one checks it."""

    chunk_size: int | None
    low_memory: bool
    keep_logits: bool = False
    accum_dtype: Any = None

    def __post_init__(self) -> None:
        if self.chunk_size is not None:
            require_integer("chunk_size", self.chunk_size, 1, 2**31 - 1)
            object.__setattr__(self, "chunk_size", int(self.chunk_size))
        if self.keep_logits and self.low_memory:
            raise ValueError("keep_logits=True and low_memory=True ask for opposites; pass one of them.")
        object.__setattr__(
            self, "accum_dtype", jnp.dtype(jnp.float32 if self.accum_dtype is None else self.accum_dtype)
        )
        require_choice("accum_dtype", self.accum_dtype.name, ("float32", "bfloat16", "float16"))


@dataclasses.dataclass(frozen=True)
class LossOptions:
    """Everything about a loss that is known at trace time. Making one checks it."""

    vocab_size: int  # the true number of classes, over all shards
    transform: Transform
    ignore_index: int
    reduction: Reduction
    _: dataclasses.KW_ONLY
    lse_square_scale: float = 0.0
    label_smoothing: float = 0.0
    # Multiplies each token's loss, as a constant. It gets the targets' log-probabilities and `Tokens.context`.
    token_factor: Callable[[jax.Array, Any], jax.Array] | None = None
    divergence: Divergence | None = None
    # Under "none", the entropy and the logsumexp are then returned with gradients.
    needs_entropy: bool = False
    fp8: bool = False
    return_log_prob: bool = False
    return_z_loss: bool = False
    return_token_accuracy: bool = False
    return_predicted_tokens: bool = False
    return_logsumexp: bool = False
    vocab_axis: tuple[Hashable, ...] = ()
    data_axis: tuple[Hashable, ...] = ()

    def __post_init__(self) -> None:
        require_choice("reduction", self.reduction, ("mean", "sum", "none"))
        require_integer("ignore_index", self.ignore_index, _INT32.min + 1, _INT32.max - 1)
        object.__setattr__(self, "ignore_index", int(self.ignore_index))
        for name in ("lse_square_scale", "label_smoothing"):
            object.__setattr__(self, name, finite_number(name, getattr(self, name)))
        if not 0 <= self.label_smoothing <= 1:
            raise ValueError(f"label_smoothing={self.label_smoothing} is no probability; pass a value from 0 to 1.")
        if shared := set(self.vocab_axis) & set(self.data_axis):
            raise ValueError(
                f"vocab_axis and data_axis both name {shared.pop()!r}, but every vocabulary shard must see the same "
                "tokens. All-gather the tokens and labels over that axis first, and drop it from data_axis."
            )

    def on_axes(self, vocab_axis: MeshAxes, data_axis: MeshAxes) -> "LossOptions":
        return dataclasses.replace(
            self, vocab_axis=mesh_axes("vocab_axis", vocab_axis), data_axis=mesh_axes("data_axis", data_axis)
        )

    @property
    def needs_argmax(self) -> bool:
        return self.return_token_accuracy or self.return_predicted_tokens


def checked_transform(
    prefix: str, softcap: float | None, logit_scale: float = 1.0, temperature: float = 1.0
) -> Transform:
    """Scale, cap, then temperature, which is the same as scaling and capping by their quotients with it."""
    given = {f"{prefix}softcap": softcap, f"{prefix}logit_scale": logit_scale, "temperature": temperature}
    for (name, value), neutral in zip(given.items(), (None, 1, 1), strict=True):
        if (value is not None or neutral) and finite_number(name, value) <= 0:
            raise ValueError(f"{name}={value} is not positive; pass {neutral} to leave the logits as they are.")
    return Transform(float(logit_scale) / float(temperature), softcap and float(softcap) / float(temperature))


def mesh_axes(name: str, value: MeshAxes) -> tuple[Hashable, ...]:
    axes = as_axes(value)
    for axis in axes:
        try:
            lax.axis_size(axis)
        except NameError:
            raise ValueError(
                f"{name}={value!r} names no axis of an enclosing shard_map. Outside shard_map, leave it out and pass "
                "sharded arrays."
            ) from None
    return axes


def true_vocab_size(vocab_size: int | None, columns: int, vocab_axis: MeshAxes) -> int:
    """The number of classes, given the `columns` that this shard stores."""
    stored = columns * lax.axis_size(mesh_axes("vocab_axis", vocab_axis))
    if stored == 0:
        raise ValueError("The vocabulary has size 0; a softmax needs at least one class.")
    if vocab_size is None:
        return stored
    require_integer("vocab_size", vocab_size, 1, stored)
    return int(vocab_size)


def integer_labels(name: str, labels: ArrayLike) -> jax.Array | np.ndarray:
    """`labels` as a signed array. NumPy labels stay in NumPy, since JAX would wrap 64-bit values silently."""
    array = labels if isinstance(labels, jax.Array) else np.asarray(labels)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} has dtype {array.dtype}; pass integer class ids.")
    if jnp.issubdtype(array.dtype, jnp.unsignedinteger) and array.dtype.itemsize >= 4:
        array = array.clip(max=_INT32.max)
    return array if array.dtype in (np.int32, np.int64) else array.astype(np.int32)


def checked_labels(labels: ArrayLike, shape: tuple[int, ...], options: LossOptions) -> jax.Array:
    """`labels` as int32. One that is out of range raises here if its value is known."""
    array = integer_labels("labels", labels)
    require_shape("labels", array, shape, "one class id for each token")  # type: ignore[arg-type]
    if (stray := stray_id(array, options.vocab_size, options.ignore_index)) is not None:
        raise ValueError(
            f"labels holds {stray}; each label must be a class from 0 to {options.vocab_size - 1}, or "
            f"ignore_index={options.ignore_index}."
        )
    if array.dtype == np.int64:
        array = array.clip(_INT32.min, _INT32.max).astype(np.int32)
    return jnp.asarray(array)


def checked_token_weights(token_weights: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array | None:
    if token_weights is None:
        return None
    array = jnp.asarray(token_weights)
    require_shape("token_weights", array, shape, "one weight for each token")
    return lax.stop_gradient(array.astype(jnp.float32))


def checked_per_class(
    name: str, value: ArrayLike | None, columns: int, vocab_size: int, vocab_axis: MeshAxes
) -> jax.Array | None:
    """A vector with one entry for each of this shard's `columns`. It may be given whole, padded or not."""
    if value is None:
        return None
    array = float_array(name, value)
    axes = mesh_axes("vocab_axis", vocab_axis)
    stored = columns * lax.axis_size(axes)
    if array.shape not in ((vocab_size,), (stored,)) or array.shape == (columns,):
        require_shape(name, array, (columns,), "one entry for each class")
        return array
    whole = jnp.pad(array, (0, stored - array.size))
    return lax.dynamic_slice_in_dim(whole, lax.axis_index(axes) * columns, columns) if axes else whole
