"""The forward and backward steps of a gated MLP with adapters, on a matrix of tokens.

Adding an adapter's term to gate, up or dh would write and read that `[tokens, intermediate]` array once more, and
part the activation from its product. So the rank features join the product as further depth instead.
"""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from pallas_kernels.mosaic.epilogues import gated_mlp as kernels
from pallas_kernels.mosaic.matmul import DEPTH, Operands
from pallas_kernels.ops import activation as rows
from pallas_kernels.ops.lora.adapters import select
from pallas_kernels.ops.mlp import block, products
from pallas_kernels.ops.mlp.arguments import Weights
from pallas_kernels.ops.mlp.plan import Plan
from pallas_kernels.ops.wanted import Wanted


class Adapters(NamedTuple):
    """Gate gains `features @ gate_b`, up `features @ up_b`, and the output `(h @ down_a) @ down_b`."""

    features: Any = None
    gate_b: Any = None
    up_b: Any = None
    down_a: Any = None
    down_b: Any = None


# The arguments of `select` for the down adapter's columns, if there is one.
type Selection = Any


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _adapted(plan: Plan, x: jax.Array, weights: Weights, lora: Adapters, selection: Selection) -> jax.Array:
    return _outputs(plan, x, weights, lora, selection, keep=False)[0]


def _outputs(
    plan: Plan, x: jax.Array, weights: Weights, lora: Adapters, selection: Selection, *, keep: bool
) -> list[jax.Array]:
    """[y], or with `keep` [y, gate, up]."""
    weights = block.in_dtype(weights, x.dtype)
    h, *kept = _gated_product(plan, x, weights, lora, keep)
    y = products.project(h, weights.down_kernel, weights.down_bias, plan.layout)
    if lora.down_a is not None:
        y += _times(select(_times(products.twin(h, y), lora.down_a), *selection), lora.down_b)
    return [y, *kept]


def _gated_product(plan: Plan, x: jax.Array, weights: Weights, lora: Adapters, keep: bool) -> list[jax.Array]:
    pair, biases = (weights.gate_kernel, weights.up_kernel), (weights.gate_bias, weights.up_bias)
    if plan.fused:
        layers = kernels.GateAndUp(pair, biases, plan.layout == "OI")
        extra = None if lora.features is None else _extra(lora.features, [lora.gate_b, lora.up_b], layers.transposed)
        return kernels.gated_product(plan.activation, x, layers, keep="gate and up" if keep else "nothing", extra=extra)
    gate = products.project(x, pair[0], biases[0], plan.layout)
    up = products.project(products.twin(x, gate), pair[1], biases[1], plan.layout)
    if lora.features is not None:
        gate, up = gate + _times(lora.features, lora.gate_b), up + _times(products.twin(lora.features, up), lora.up_b)
    h = rows.product(plan.activation, plan.implementation, gate, up)
    return [h, gate, up] if keep else [h]


def _forward(plan: Plan, *primals: Any) -> tuple[jax.Array, Any]:
    x, weights, lora, _ = primals
    inputs = custom_vjp_primal_tree_values(primals)
    y, gate, up = _outputs(plan, *inputs, keep=True)
    # Gate and up come last, where `run_on_shards` looks for the arrays that an op keeps.
    return y, (Wanted.of([x, *weights, *lora]), inputs, gate, up)


def _backward(plan: Plan, saved: Any, dy: Any) -> tuple[jax.Array | None, Weights, Adapters, None]:
    if isinstance(dy, SymbolicZero):
        return None, block.as_cotangent({}), Adapters(), None
    flags, (x, weights, lora, selection), gate, up = saved
    named = zip(("x", *Weights._fields, *Adapters._fields), flags.dtypes, strict=True)
    wanted = {name: dtype for name, dtype in named if dtype is not None}
    # Otherwise XLA sees that the forward pass already made the product, and keeps that one alive.
    gate, up, dy = lax.optimization_barrier((gate, up, dy))
    dtypes = {name: dtype for name, dtype in wanted.items() if name in Weights._fields}
    weights = block.in_dtype(weights, dy.dtype)
    dcolumns = None if lora.down_a is None else select(_times(dy, lora.down_b.T), *selection)
    inner = dgate, dup, h = _inner(plan, gate, up, dy, weights, (dcolumns, lora.down_a), wanted)

    def summed_over_tokens(left: Any, right: Any, like: jax.Array) -> jax.Array:
        return products.kernel_gradient(left, right, "IO", like.dtype)

    gradients = {
        "features": lambda: _times(dgate, lora.gate_b.T) + _times(dup, lora.up_b.T),
        "gate_b": lambda: summed_over_tokens(lora.features, dgate, lora.gate_b),
        "up_b": lambda: summed_over_tokens(products.twin(lora.features, dup), dup, lora.up_b),
        "down_a": lambda: summed_over_tokens(h, dcolumns, lora.down_a),
        # Saved, `h @ down_a` would differ between the shards of the intermediate features, which no sharding describes.
        "down_b": lambda: summed_over_tokens(select(_times(h, lora.down_a), *selection), dy, lora.down_b),
    }
    return (
        block.input_gradient(plan, inner, weights) if "x" in wanted else None,
        block.as_cotangent(block.weight_gradients(plan, x, inner, dy, dtypes)),
        Adapters(**{name: gradient() for name, gradient in gradients.items() if name in wanted}),
        None,
    )


def _inner(
    plan: Plan, gate: jax.Array, up: jax.Array, dy: jax.Array, weights: Weights, down: Any, wanted: Collection[str]
) -> block.Inner:
    """(dgate, dup, h). `down` is the gradient of the down adapter's columns, and its `a`."""
    dcolumns, down_a = down
    if all(name.startswith("down_") for name in wanted):
        return None, None, rows.product(plan.activation, plan.implementation, gate, up)
    if plan.fused:
        return kernels.gradients_from_saved(
            plan.activation,
            dy,
            weights.down_kernel,
            gate,
            up,
            transposed=plan.layout == "OI",
            with_product=not {"down_kernel", "down_a", "down_b"}.isdisjoint(wanted),
            extra=None if down_a is None else _extra(dcolumns, [down_a.T], plan.layout == "IO"),
        )
    dh = products.input_gradient(products.twin(dy, gate), weights.down_kernel, plan.layout)
    if down_a is not None:
        dh += _times(dcolumns, down_a.T)
    return rows.gradients_and_product(plan.activation, plan.implementation, gate, up, dh, overwrite=True)


def _extra(lhs: jax.Array, rhs: list[jax.Array], transposed: bool) -> Operands:
    """`lhs @ rhs` as whole steps of the main loop."""
    missing = (0, -lhs.shape[1] % DEPTH if lhs.shape[1] else DEPTH)
    padded = [jnp.pad(matrix.astype(lhs.dtype), (missing, (0, 0))) for matrix in rhs]
    return Operands(jnp.pad(lhs, ((0, 0), missing)), [matrix.T if transposed else matrix for matrix in padded])


def _times(activations: jax.Array, matrix: jax.Array) -> jax.Array:
    return activations @ matrix.astype(activations.dtype)


_adapted.defvjp(_forward, _backward, symbolic_zeros=True)
# Equal layers of a model, and repeated eager calls, then share one trace.
run = jax.jit(_adapted, static_argnums=0)
