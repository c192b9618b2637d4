"""RMSNorm, alone and fused with a residual add or with a gate."""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels import activations, dispatch
from pallas_kernels.activations import Activation
from pallas_kernels.dispatch import Implementation
from pallas_kernels.mosaic.rows import merging_vmap
from pallas_kernels.mosaic.rows import norm as kernels
from pallas_kernels.ops import checks
from pallas_kernels.ops.precision import common_dtype
from pallas_kernels.ops.wanted import Wanted, unless_zero, values_of
from pallas_kernels.sharding import run_on_shards
from pallas_kernels.sharding.call import Axes
from pallas_kernels.varying import vary_together

CastingMode = Literal["llama", "gemma", "none"]


@dataclasses.dataclass(frozen=True)
class NormOptions:
    eps: float
    offset: float
    casting_mode: CastingMode


@dataclasses.dataclass(frozen=True)
class _GatedOptions(NormOptions):
    activation: Activation


class _NormPath(NamedTuple):
    options: NormOptions
    implementation: Implementation
    axes: Axes  # the mesh axes that split the rows


def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    casting_mode: CastingMode = "llama",
    implementation: Implementation | None = None,
) -> jax.Array:
    """`x / sqrt(mean(x**2) + eps) * (offset + weight)` over the last axis, in the dtype of `x`.

    Args:
      x: `[..., hidden]`.
      weight: `[hidden]`, or None for no scaling; `offset` then has no effect.
      eps: Added to the mean square.
      offset: Added to the weight. Gemma uses 1.
      casting_mode: Where values are rounded to the dtype of `x`. "llama" rounds before and after scaling by the
        weight, "gemma" only after, and "none" also rounds both factors. Sums are float32 in every mode.
      implementation: "mosaic", "portable", "xla", or None for the kernel wherever it can run.
    """
    options, x = _options(eps, offset, casting_mode), checks.float_array("x", x)
    return _on_shards("rms_norm", "... h, h -> ... h", options, implementation, x, _checked_weight(weight, x))


def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike | None,
    weight: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    casting_mode: CastingMode = "llama",
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`(rms_norm(x + residual), x + residual)` in one pass. Both have the dtype of `x`.

    The norm sees the rounded sum, which is also all that is saved for the backward pass. `residual` has the shape of
    `x`, and the other arguments are those of `rms_norm`.

    A residual of None counts as zero. Use the returned `x` from then on, and the backward pass adds its gradient to
    the norm's without a pass of its own.
    """
    options = _options(eps, offset, casting_mode)
    x = checks.float_array("x", x)
    if residual is not None:
        residual = checks.float_array("residual", residual)
        checks.require_shape("residual", residual, x.shape, "the shape of x")
    operands, keeps = (x, _checked_weight(weight, x), residual), "..." if residual is None else "..., ... h"
    return _on_shards(
        "add_rms_norm", "... h, h, ... h -> ... h, ... h", options, implementation, *operands, keeps=keeps
    )


def gated_rms_norm(
    x: ArrayLike,
    gate: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    activation: Literal["silu", "sigmoid"] = "silu",
    implementation: Implementation | None = None,
) -> jax.Array:
    """`rms_norm(x, weight) * activation(gate)` in one pass: the output norm of linear attention, as in Qwen3.5.

    The result is computed in float32 and rounded once, to the dtype of `x`. Only the inputs are saved for the backward
    pass, whose gradients have the same bits on every run.

    Args:
      x: `[..., features]`. To normalise each head by itself, pass `[..., heads, head size]`.
      gate: Of the shape of `x`. It is applied after the norm, and has no part in the mean square.
      weight: `[features]`, or None for no scaling.
      eps: Added to the mean square.
      activation: "silu" or "sigmoid".
      implementation: "mosaic", "portable", "xla", or None for the kernel wherever it can run.
    """
    checks.require_choice("activation", activation, ("silu", "sigmoid"))
    options = _GatedOptions(**vars(_options(eps, 0.0, "gemma")), activation=activation)
    x, gate = checks.float_array("x", x), checks.float_array("gate", gate)
    checks.require_shape("gate", gate, x.shape, "the shape of x")
    operands = x, _checked_weight(weight, x), None, gate
    return _on_shards("gated_rms_norm", "... h, h, ... h, ... h -> ... h", options, implementation, *operands)


def _on_shards(
    op: str, rule: str, options: NormOptions, implementation: Implementation | None, *operands: Any, keeps: str = "..."
) -> Any:
    run = functools.partial(run_on_shards, op, _local, rule, *operands, keeps=keeps, op=op, options=options)
    if implementation == "mosaic":
        # The kernel needs whole rows, so asking for it gathers them.
        return run(whole="h", implementation=implementation)
    return run(hidden="h", named={"h": "feature_axes"}, implementation=implementation)


def _options(eps: float, offset: float, casting_mode: CastingMode) -> NormOptions:
    eps, offset = checks.finite_number("eps", eps), checks.finite_number("offset", offset)
    if eps < 0:
        raise ValueError(f"eps={eps!r} is negative; pass a small positive number such as 1e-6.")
    checks.require_choice("casting_mode", casting_mode, get_args(CastingMode))
    return NormOptions(eps, offset, casting_mode)


def _checked_weight(weight: ArrayLike | None, x: jax.Array) -> jax.Array | None:
    if x.ndim == 0:
        raise ValueError("x is a scalar; it needs a last axis to normalise over.")
    if weight is None:
        return None
    weight = checks.float_array("weight", weight)
    checks.require_shape("weight", weight, x.shape[-1:], "the last axis of x")
    return weight


def _local(
    x: jax.Array,
    weight: jax.Array | None,
    residual: jax.Array | None = None,
    gate: jax.Array | None = None,
    *,
    op: str,
    options: NormOptions,
    feature_axes: Axes | None = None,
    implementation: Implementation | None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    axes = tuple(axis for axis in feature_axes or () if lax.axis_size(axis) > 1)
    split = f"mesh axes {axes} split the rows, which the kernel would have to gather" if axes else None
    chosen = dispatch.choose(op, implementation, x, obstacle=kernels.obstacle(x.shape), xla_wins=split)
    path = _NormPath(options, chosen if x.size else "xla", axes)
    normed, total = _norm(path, *vary_together((x, residual, gate, weight)))
    return (normed, total) if op == "add_rms_norm" else normed


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _norm(
    path: _NormPath, x: jax.Array, residual: jax.Array | None, gate: jax.Array | None, weight: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """(normed, sum). Without a residual the sum is `x` itself, which `jit` would copy in an eager call."""
    (normed, *total), _ = _values(path, x, residual, gate, weight)
    return normed, total[0] if total else x


@functools.partial(jax.jit, static_argnums=0)
def _values(
    path: _NormPath, x: jax.Array, residual: jax.Array | None, gate: jax.Array | None, weight: jax.Array | None
) -> tuple[tuple[jax.Array, ...], jax.Array | None]:
    """(normed,), or with a residual (normed, sum); and each row's factor, if mesh `axes` split the rows."""
    options, implementation, axes = path
    if implementation == "mosaic":
        run = merging_vmap(lambda matrices, weight: kernels.forward(matrices, weight, **vars(options)))
        return tuple(result.reshape(x.shape) for result in run(_as_matrices(x, residual, gate), weight)), None
    values = x.astype(jnp.float32)
    if residual is not None:
        values = _rounded(values + residual.astype(jnp.float32), x.dtype)
    factor = _inverse_rms(values, options.eps, axes)
    normed = values * (_rounded(factor, x.dtype) if options.casting_mode == "none" else factor)
    if weight is not None:
        scale = _scale(weight, options.offset, x.ndim)
        normed = normed if options.casting_mode == "gemma" else _rounded(normed, x.dtype)
        normed *= _rounded(scale, x.dtype) if options.casting_mode == "none" else scale
    if gate is not None and isinstance(options, _GatedOptions):
        normed = activations.gated(options.activation, gate.astype(jnp.float32), normed)
    results = (normed,) if residual is None else (normed, values)
    return tuple(result.astype(x.dtype) for result in results), factor[..., 0] if axes else None


def _forward(path: _NormPath, *primals: CustomVJPPrimal | None) -> tuple:
    x, residual, gate, weight = values_of(primals)
    if path.axes:
        # Finding the factors again would take another exchange.
        (normed, *total), factor = _values(path, x, residual, gate, weight)
        outputs = normed, total[0] if total else x
    else:
        # The backward pass reads each row anyway, so it finds the row's norm again for free.
        outputs, factor = _norm(path, x, residual, gate, weight), None
    return outputs, (factor, x if residual is None else outputs[1], gate, weight, Wanted.of(primals))


def _backward(path: _NormPath, residuals: tuple, cotangents: tuple) -> tuple:
    factor, x, gate, weight, wanted = residuals
    dy, dsum = map(unless_zero, cotangents)
    if dy is None or all(dtype is None for dtype in wanted.dtypes):
        return wanted.cast(dsum, dsum, None, None)
    dx, dgate, dweight = _gradients(path, wanted.dtypes, x, gate, weight, factor, dy, dsum)
    return wanted.cast(dx, dx, dgate, dweight)


_norm.defvjp(_forward, _backward, symbolic_zeros=True)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _gradients(
    path: _NormPath,
    dtypes: tuple[DTypeLike | None, ...],
    x: jax.Array,
    gate: jax.Array | None,
    weight: jax.Array | None,
    factor: jax.Array | None,
    dy: jax.Array,
    dsum: jax.Array | None,
) -> tuple[jax.Array | None, ...]:
    """The gradients of the normalised array, of the gate, and in float32 of the weight; each None unless wanted."""
    options, implementation, axes = path
    addend_dtypes = [dtype for dtype in dtypes[:2] if dtype is not None]
    dx_dtype = common_dtype(*addend_dtypes) if addend_dtypes else None
    dgate_dtype, want_dweight = dtypes[2], dtypes[3] is not None
    if implementation == "mosaic":

        def run(matrices: Any, weight: jax.Array | None) -> tuple[jax.Array | None, ...]:
            return kernels.backward(
                matrices, weight, dx_dtype=dx_dtype, dgate_dtype=dgate_dtype, want_dweight=want_dweight, **vars(options)
            )

        # Under vmap each example has a dweight of its own, so their rows cannot be merged.
        *per_row, dweight = (run if want_dweight else merging_vmap(run))(_as_matrices(x, dy, dsum, gate), weight)
        return *(None if matrix is None else matrix.reshape(x.shape) for matrix in per_row), dweight
    values, dy, dx, dgate, dweight = x.astype(jnp.float32), dy.astype(jnp.float32), None, None, None
    factor = _inverse_rms(values, options.eps, axes) if factor is None else factor[..., None]
    normed = values * factor
    if gate is not None and isinstance(options, _GatedOptions):
        ungated = normed if weight is None else normed * _scale(weight, options.offset, x.ndim)
        dgate, dy, _ = activations.gated_gradients(options.activation, gate.astype(jnp.float32), ungated, dy)
        dgate = None if dgate_dtype is None else dgate.astype(dgate_dtype)
    if dx_dtype is not None:
        scaled = dy if weight is None else dy * _scale(weight, options.offset, x.ndim)
        dx = factor * (scaled - normed * (factor * _row_mean(scaled * values, axes)))
        dx = (dx if dsum is None else dx + dsum.astype(jnp.float32)).astype(dx_dtype)
    if want_dweight:
        seen = normed if options.casting_mode == "gemma" else _rounded(normed, x.dtype)
        dweight = jnp.sum(dy * seen, axis=tuple(range(x.ndim - 1)))
    return dx, dgate, dweight


def _as_matrices(*arrays: jax.Array | None) -> list[jax.Array]:
    return [array.reshape(-1, array.shape[-1]) for array in arrays if array is not None]


def _inverse_rms(values: jax.Array, eps: float, axes: Axes) -> jax.Array:
    return lax.rsqrt(_row_mean(values * values, axes) + eps)


def _row_mean(values: jax.Array, axes: Axes) -> jax.Array:
    mean = jnp.mean(values, axis=-1, keepdims=True)
    return lax.pmean(mean, axes) if axes else mean


def _scale(weight: jax.Array, offset: float, rank: int) -> jax.Array:
    return lax.broadcast_to_rank(weight.astype(jnp.float32) + offset, rank)


def _rounded(values: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Float32 `values` at the precision of `dtype`. XLA would optimise a cast there and back away."""
    return lax.reduce_precision(values, exponent_bits=8, mantissa_bits=jnp.finfo(dtype).nmant)
