"""An adapter's arguments, and how a stack of them becomes two plain products.

A stack of `n` adapters of rank `r` is one adapter of rank `n * r`, in which each token keeps only its own `r` columns
of `x @ a`. So every matrix is read once, whatever the ids are, and the ids change no shape.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_kernels.ops.checks import float_array, require_shape, stray_id
from pallas_kernels.ops.mlp.low_rank import select
from pallas_kernels.varying import vary_together

NO_ADAPTER = -1


class Stack(NamedTuple):
    """A lone adapter is a stack of one."""

    a: jax.Array  # [adapters, in, rank]
    b: jax.Array  # [adapters, rank, out]


class LowRank(NamedTuple):
    """A stack's adapters side by side."""

    a: jax.Array  # [in, columns]
    b: jax.Array  # [columns, out]
    keep: jax.Array | None  # bool [tokens, columns]; None keeps all


def checked_stack(
    prefix: str, a: ArrayLike | None, b: ArrayLike | None, features: tuple[int, ...], *, transposed: bool
) -> Stack | None:
    """The arguments `{prefix}lora_a` and `{prefix}lora_b` of a layer with (in, out) `features`."""
    a_name, b_name = f"{prefix}lora_a", f"{prefix}lora_b"
    if a is None and b is None:
        return None
    if a is None or b is None:
        raise ValueError(f"{a_name if a is None else b_name} is None; pass both {a_name} and {b_name}, or neither.")
    a, b = float_array(a_name, a), float_array(b_name, b)
    features_in, features_out = features
    if a.ndim not in (2, 3) or a.shape[-1 if transposed else -2] != features_in:
        wanted = f"rank, {features_in}" if transposed else f"{features_in}, rank"
        raise ValueError(
            f"{a_name} has shape {a.shape}; it must be ({wanted}), in the order of the layer's weight, or "
            f"(adapters, {wanted}) for a stack."
        )
    b_shape = (features_out, a.shape[-2]) if transposed else (a.shape[-1], features_out)
    require_shape(b_name, b, (*a.shape[:-2], *b_shape), f"to match {a_name} and the layer's outputs")
    matrices = (a.mT, b.mT) if transposed else (a, b)
    return Stack(*(matrix if matrix.ndim == 3 else matrix[None] for matrix in matrices))


def checked_ids(
    ids: ArrayLike | None, token_shape: tuple[int, ...], stacks: Sequence[Stack | None]
) -> jax.Array | None:
    """`adapter_ids` as int32, with an axis of length 1 for each token axis that it lacks."""
    counts = sorted({len(stack.a) for stack in stacks if stack is not None})
    if len(counts) > 1:
        raise ValueError(f"The stacks hold {counts} adapters; fill the shorter ones with adapters of zeros.")
    if ids is None:
        if counts not in ([], [1]):
            raise ValueError(f"adapter_ids is None; pass it to choose among the {counts[0]} stacked adapters.")
        return None
    if not counts:
        raise ValueError("adapter_ids is given, but no adapter is; pass lora_a and lora_b, or leave it out.")
    array, (count,) = jnp.asarray(ids) if _holds_tracer(ids) else ids, counts
    array = array if isinstance(array, jax.Array) else np.asarray(array)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"adapter_ids has dtype {array.dtype}; pass integers.")
    if array.shape != token_shape[: array.ndim]:
        raise ValueError(
            f"adapter_ids has shape {array.shape}; it must be {token_shape}, one for each token, or the leading axes "
            "of that, such as one for each sequence."
        )
    if (stray := stray_id(array, count, NO_ADAPTER)) is not None:
        raise ValueError(f"adapter_ids holds {stray}; each must be from 0 to {count - 1}, or -1 for none.")
    if array.dtype.itemsize >= 4:
        # A cast alone could wrap a stray id into range.
        array = array.clip(NO_ADAPTER - 1 if jnp.issubdtype(array.dtype, jnp.signedinteger) else 0, count)
    return jnp.expand_dims(jnp.asarray(array.astype(np.int32)), range(array.ndim, len(token_shape)))


def side_by_side(stack: Stack, ids: jax.Array | None, token_shape: tuple[int, ...]) -> LowRank:
    count, features_in, rank = stack.a.shape
    if ids is not None and ids.size < min(count, math.prod(token_shape)):
        # There are fewer sequences than adapters, so only those in use are worth multiplying by.
        stack = Stack(*(jnp.take(matrices, ids.ravel(), axis=0, mode="clip") for matrices in stack))
        ids, count = jnp.where((ids >= 0) & (ids < count), jnp.arange(ids.size).reshape(ids.shape), -1), ids.size
    a = stack.a.swapaxes(0, 1).reshape(features_in, count * rank)
    b = stack.b.reshape(count * rank, stack.b.shape[-1])
    return LowRank(a, b, None if ids is None else _per_token(ids, token_shape) == np.arange(count).repeat(rank))


def stray_tokens(ids: jax.Array | None, stack: Stack, token_shape: tuple[int, ...]) -> jax.Array | None:
    """`[tokens, 1]`: whether the token's id is out of range."""
    return None if ids is None else _per_token((ids < NO_ADAPTER) | (ids >= len(stack.a)), token_shape)


def rank_features(tokens: jax.Array, stack: Stack, ids: jax.Array | None, shape: tuple[int, ...]) -> tuple:
    """(s, b), such that the adapters add `s @ b`. `tokens` is `[tokens, in]`, flattened from the axes `shape`."""
    a, b, keep = side_by_side(stack, ids, shape)
    return select(tokens @ a.astype(tokens.dtype), keep, stray_tokens(ids, stack, shape)), b


def absorb_adapter(
    x: jax.Array, kernel: jax.Array, a: jax.Array, b: jax.Array, ids: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """A wider `x` and a deeper `kernel`, `[in, out]`, whose plain product includes the adapter's."""
    shape, stack = x.shape[:-1], checked_stack("", a, b, kernel.shape, transposed=False)
    assert stack is not None
    x, stack, ids = vary_together((x, stack, checked_ids(ids, shape, [stack])))
    features, rows = rank_features(x.reshape(math.prod(shape), x.shape[-1]), stack, ids, shape)
    wider = jnp.concatenate([x, features.reshape(*shape, features.shape[-1])], axis=-1)
    return wider, jnp.concatenate([kernel.astype(x.dtype), rows.astype(x.dtype)])


def _per_token(values: jax.Array, token_shape: tuple[int, ...]) -> jax.Array:
    return jnp.broadcast_to(values, token_shape).reshape(math.prod(token_shape), 1)


def _holds_tracer(ids: ArrayLike) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(ids))
