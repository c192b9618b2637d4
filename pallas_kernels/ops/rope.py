"""Rotary position embedding."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal
from jax.typing import ArrayLike

from pallas_kernels import dispatch
from pallas_kernels.dispatch import Implementation
from pallas_kernels.mosaic.rows import rope as kernels
from pallas_kernels.ops import checks
from pallas_kernels.ops.wanted import Wanted, unless_zero, values_of
from pallas_kernels.sharding import run_on_shards, spans_devices
from pallas_kernels.sharding.hidden import warn_if_mesh_is_hidden
from pallas_kernels.varying import vary_together, varying_axes


@dataclasses.dataclass(frozen=True)
class Rotation:
    head_axis: int  # -2 or -3
    rotary_dim: int
    interleaved: bool
    inverse: bool = False


def rope(
    x: ArrayLike,
    cos: ArrayLike,
    sin: ArrayLike,
    *,
    head_axis: int = -2,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Rotates pairs of features by the angles of their position, in float32, rounding once.

    Args:
      x: `[..., sequence, heads, head_dim]` or `[..., heads, sequence, head_dim]`.
      cos: `[positions, width]`, or with the batch axes of `x` in front, each of full size or 1. A head axis of size 1
        is allowed too. Only the first `sequence` rows and `rotary_dim / 2` columns are read. It gets no gradient.
      sin: Like `cos`.
      head_axis: Which of the two axes before the last holds the heads.
      rotary_dim: How many leading features rotate; the rest pass through. By default `min(width, head_dim)`, for
        tables that hold their angles twice. Tables that hold them once need it.
      interleaved: Pair features `2i` and `2i + 1`, as GPT-J does, instead of `i` and `i + rotary_dim / 2`.
      implementation: "mosaic", "portable", "xla", or None to choose by the device and the sequence length.
    """
    x = checks.float_array("x", x)
    axis = _head_axis("x", x, "head_axis", head_axis)
    return _on_shards("rope", x, *checked_tables("x", x, cos, sin, axis, rotary_dim, interleaved), implementation)


def apply_rotary_pos_emb(
    q: ArrayLike,
    k: ArrayLike,
    cos: ArrayLike,
    sin: ArrayLike,
    *,
    unsqueeze_dim: int = 1,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`rope` on queries and keys, with the arguments of Hugging Face's function of this name.

    `unsqueeze_dim` is the head axis: 1 for `[batch, heads, sequence, head_dim]`, 2 for
    `[batch, sequence, heads, head_dim]`. The head counts of `q` and `k` may differ.
    """
    q, k = checks.float_array("q", q), checks.float_array("k", k)
    axis = _head_axis("q", q, "unsqueeze_dim", unsqueeze_dim)
    if k.ndim != q.ndim or _without(k.shape, axis) != _without(q.shape, axis):
        raise ValueError(
            f"q has shape {q.shape} and k {k.shape}; they may differ only in the head axis, {unsqueeze_dim=}. "
            "Otherwise call rope on each, with its own tables."
        )
    op = "apply_rotary_pos_emb"
    cos, sin, rotation = checked_tables("q", q, cos, sin, axis, rotary_dim, interleaved)
    if spans_devices(q, k, cos, sin) or varying_axes(q) != varying_axes(k):
        # Few key heads are often replicated where the query heads are split.
        q, k = (_on_shards(op, x, cos, sin, rotation, implementation) for x in (q, k))
    else:
        with jax.named_scope(op):
            q, k = warn_if_mesh_is_hidden(op, _local_together((q, k), cos, sin, op, rotation, implementation))
    return q, k


def checked_tables(
    name: str, x: jax.Array, cos: ArrayLike, sin: ArrayLike, head_axis: int, rotary_dim: int | None, interleaved: bool
) -> tuple[jax.Array, jax.Array, Rotation]:
    cos, sin = checks.float_array("cos", cos), checks.float_array("sin", sin)
    checks.require_shape("sin", sin, cos.shape, "the shape of cos")
    checks.require_choice("interleaved", interleaved, (True, False))
    cos, sin = (lax.stop_gradient(_aligned_table(table, name, x, head_axis)) for table in (cos, sin))
    return cos, sin, Rotation(head_axis, _rotary_dim(rotary_dim, cos.shape[-1], x.shape[-1]), bool(interleaved))


def _head_axis(name: str, x: jax.Array, argument: str, axis: int) -> int:
    if x.ndim < 3:
        raise ValueError(f"{name} has shape {x.shape}; it needs sequence, head and feature axes. Add one of size 1.")
    if not isinstance(axis, numbers.Integral) or axis not in (-3, -2, x.ndim - 3, x.ndim - 2):
        raise ValueError(
            f"{argument}={axis!r} cannot be the head axis of {name}, of shape {x.shape}; pass {x.ndim - 2} for "
            f"[..., sequence, heads, head_dim] or {x.ndim - 3} for [..., heads, sequence, head_dim]."
        )
    return int(axis if axis < 0 else axis - x.ndim)


def _aligned_table(table: jax.Array, name: str, x: jax.Array, head_axis: int) -> jax.Array:
    """`table` as `[*batch, sequence, width]`, where each batch axis is that of `x` or 1."""
    *batch, length, _ = _without(x.shape, head_axis)
    given = table.shape
    if table.ndim == x.ndim and table.shape[head_axis] == 1:
        table = table.squeeze(head_axis)
    elif table.ndim >= 2 and all(size == 1 for size in table.shape[:-2]) and table.ndim < x.ndim:
        table = lax.broadcast_to_rank(table, x.ndim - 1)
    if table.ndim != x.ndim - 1 or any(size not in (1, full) for size, full in zip(table.shape, batch, strict=False)):
        raise ValueError(
            f"cos and sin have shape {given}, which does not fit {name} of shape {x.shape} with its heads on axis "
            f"{x.ndim + head_axis}; pass [positions, width] or [{', '.join(map(str, [*batch, 'positions']))}, width]."
        )
    if table.shape[-2] < length:
        raise ValueError(
            f"cos and sin hold {table.shape[-2]} positions, but {name} of shape {x.shape} with its heads on axis "
            f"{x.ndim + head_axis} has {length}; pass longer tables, or correct the head axis."
        )
    return lax.slice_in_dim(table, 0, length, axis=-2)


def _rotary_dim(requested: int | None, width: int, head_dim: int) -> int:
    if requested is None:
        if width and 2 * width == head_dim:
            raise ValueError(
                f"cos and sin are {width} wide and the heads {head_dim}, which is ambiguous: pass rotary_dim="
                f"{head_dim} if they hold each angle once, or rotary_dim={width} to rotate half of each head."
            )
        if min(width, head_dim) % 2:
            raise ValueError(
                f"cos and sin are {width} wide and the heads {head_dim}, so an odd number of features would rotate; "
                "pass an even rotary_dim."
            )
        return min(width, head_dim)
    if not isinstance(requested, numbers.Integral) or requested % 2 or not 0 <= requested <= head_dim:
        raise ValueError(f"rotary_dim={requested!r} must be an even integer from 0 to the head size, {head_dim}.")
    if width < requested and 2 * width != requested:
        raise ValueError(
            f"cos and sin are {width} wide; rotary_dim={requested} needs {requested // 2} or {requested} columns."
        )
    return int(requested)


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return shape[:axis] + shape[axis + 1 :]


def _on_shards(
    op: str, x: jax.Array, cos: jax.Array, sin: jax.Array, rotation: Rotation, implementation: Implementation | None
) -> jax.Array:
    axes = "s n d" if rotation.head_axis == -2 else "n s d"
    rule = f"... {axes}, ... s _, ... s _ -> ... {axes}"
    return run_on_shards(
        op, _local, rule, x, cos, sin, whole="d", op=op, rotation=rotation, implementation=implementation
    )


def _local(
    x: jax.Array, cos: jax.Array, sin: jax.Array, *, op: str, rotation: Rotation, implementation: Implementation | None
) -> jax.Array:
    return _local_together((x,), cos, sin, op, rotation, implementation)[0]


def _local_together(
    arrays: tuple[jax.Array, ...],
    cos: jax.Array,
    sin: jax.Array,
    op: str,
    rotation: Rotation,
    implementation: Implementation | None,
) -> tuple[jax.Array, ...]:
    head_dim = arrays[0].shape[-1]
    obstacle = kernels.obstacle(head_dim, rotation.interleaved)
    xla_wins = kernels.slower_than_xla(cos.shape[-2], head_dim, rotation.rotary_dim, rotation.head_axis)
    chosen = dispatch.choose(op, implementation, *arrays, obstacle=obstacle, xla_wins=xla_wins)
    has_work = rotation.rotary_dim > 0 and all(x.size for x in arrays)
    return _rotate(rotation, chosen if has_work else "xla", *vary_together((cos, sin, *arrays)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
@functools.partial(jax.jit, static_argnums=(0, 1))
def _rotate(
    rotation: Rotation, implementation: Implementation, cos: jax.Array, sin: jax.Array, *arrays: jax.Array
) -> tuple[jax.Array, ...]:
    if implementation == "xla":
        return tuple(_rotate_in_xla(rotation, x, cos, sin) for x in arrays)
    batch = arrays[0].shape[:-3]
    table_batch = batch if math.prod(cos.shape[:-2]) > 1 else cos.shape[:-2]
    cos, sin = (jnp.broadcast_to(t, table_batch + t.shape[-2:]).reshape(-1, *t.shape[-2:]) for t in (cos, sin))
    results = kernels.rotate([x.reshape(-1, *x.shape[-3:]) for x in arrays], cos, sin, **vars(rotation))
    return tuple(result.reshape(x.shape) for result, x in zip(results, arrays, strict=True))


def _forward(rotation: Rotation, implementation: Implementation, *primals: CustomVJPPrimal) -> tuple:
    cos, sin, *arrays = values_of(primals)
    return _rotate(rotation, implementation, cos, sin, *arrays), (cos, sin, Wanted.of(primals[2:]))


def _backward(rotation: Rotation, implementation: Implementation, residuals: tuple, cotangents: Sequence) -> tuple:
    cos, sin, wanted = residuals
    live = {i: dy for i, dy in enumerate(cotangents) if unless_zero(dy) is not None and wanted.dtypes[i] is not None}
    inverse = dataclasses.replace(rotation, inverse=not rotation.inverse)
    turned = _rotate(inverse, implementation, cos, sin, *live.values()) if live else ()
    gradients = dict(zip(live, turned, strict=True))
    return None, None, *(gradients.get(i) for i in range(len(cotangents)))


_rotate.defvjp(_forward, _backward, symbolic_zeros=True)


def _rotate_in_xla(rotation: Rotation, x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    width, half = rotation.rotary_dim, rotation.rotary_dim // 2
    cos, sin = (jnp.expand_dims(table[..., :half], rotation.head_axis).astype(jnp.float32) for table in (cos, sin))
    sin = -sin if rotation.inverse else sin
    if rotation.interleaved:
        pairs = x[..., :width].reshape(*x.shape[:-1], half, 2).astype(jnp.float32)
        first, second = pairs[..., 0], pairs[..., 1]
    else:
        first, second = x[..., :half].astype(jnp.float32), x[..., half:width].astype(jnp.float32)
    parts = [(first * cos - second * sin).astype(x.dtype), (second * cos + first * sin).astype(x.dtype)]
    if rotation.interleaved:
        parts = [jnp.stack(parts, axis=-1).reshape(*x.shape[:-1], width)]
    return jnp.concatenate([*parts, x[..., width:]], axis=-1)
