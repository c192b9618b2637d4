"""The forward and backward steps of a gated MLP on a matrix of tokens, which the plain and the tiled op share."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
from jax.custom_derivatives import CustomVJPPrimal, custom_vjp_primal_tree_values
from jax.typing import DTypeLike

from pallas_kernels.mosaic.epilogues import gated_mlp as kernels
from pallas_kernels.ops import activation as rows
from pallas_kernels.ops.mlp import products
from pallas_kernels.ops.mlp.arguments import Weights
from pallas_kernels.ops.mlp.plan import Plan
from pallas_kernels.ops.wanted import Wanted

# dgate, dup and h. One that no wanted gradient needs may be None.
Inner = tuple[Any, Any, Any]


def in_dtype(weights: Weights, dtype: DTypeLike) -> Weights:
    """Casts the kernels to the dtype that the products run in."""
    gate, up, down = (kernel.astype(dtype) for kernel in weights[:3])
    return weights._replace(gate_kernel=gate, up_kernel=up, down_kernel=down)


def forward(plan: Plan, x: jax.Array, weights: Weights, *, keep: bool = False) -> list[jax.Array]:
    """[y], or with `keep` [y, gate, up], where the plan may put h for up."""
    h, *kept = _gated_product(plan, x, weights, keep)
    if keep and plan.saves_product:
        kept.append(h)
    return [products.project(h, weights.down_kernel, weights.down_bias, plan.layout), *kept]


def inner_from_saved(
    plan: Plan, gate: jax.Array, up: jax.Array, dy: jax.Array, weights: Weights, wanted: Collection[str]
) -> Inner:
    """Writes dgate and dup over `gate` and `up`."""
    if not reaches_gate_or_up(wanted):
        return None, None, rows.product(plan.activation, plan.implementation, gate, up)
    if plan.fused:
        options: dict[str, Any] = {"transposed": plan.layout == "OI", "with_product": "down_kernel" in wanted}
        return kernels.gradients_from_saved(plan.activation, dy, weights.down_kernel, gate, up, **options)
    dh = products.input_gradient(dy, weights.down_kernel, plan.layout)
    return rows.gradients_and_product(plan.activation, plan.implementation, gate, up, dh, overwrite=True)


def inner_from_product(plan: Plan, gate: jax.Array, h: jax.Array, dy: jax.Array, weights: Weights) -> Inner:
    """Writes dgate and dup over `gate` and `h`."""
    down, transposed = weights.down_kernel, plan.layout == "OI"
    return *kernels.gradients_from_product(plan.activation, dy, down, gate, h, transposed=transposed), None


def inner_from_input(plan: Plan, x: jax.Array, dy: jax.Array, weights: Weights, wanted: Collection[str]) -> Inner:
    """Recomputes gate and up."""
    if not reaches_gate_or_up(wanted):
        return None, None, _gated_product(plan, x, weights, keep=False)[0]
    if not plan.fused:
        return inner_from_saved(plan, *_gate_and_up(plan, x, weights), dy, weights, wanted)
    dh = products.input_gradient(dy, weights.down_kernel, plan.layout)
    layers = _input_layers(plan, weights)
    return kernels.gradients_from_input(plan.activation, x, layers, dh, with_product="down_kernel" in wanted)


def input_gradient(plan: Plan, inner: Inner, weights: Weights) -> jax.Array:
    dgate, dup, _ = inner
    through_gate = products.input_gradient(dgate, weights.gate_kernel, plan.layout)
    return through_gate + products.input_gradient(dup, weights.up_kernel, plan.layout)


def weight_gradients(
    plan: Plan, x: Any, inner: Inner, dy: jax.Array, dtypes: Mapping[str, DTypeLike]
) -> dict[str, jax.Array]:
    """The gradient of each field of `Weights` that `dtypes` names."""
    dgate, dup, h = inner
    x_again = products.twin(x, dgate) if "gate_kernel" in dtypes else x
    layers = {"gate": (x, dgate), "up": (x_again, dup), "down": (h, dy)}

    def gradient(name: str) -> jax.Array:
        layer, kind = name.split("_")
        layer_input, cotangent = layers[layer]
        if kind == "bias":
            return products.bias_gradient(cotangent, dtypes[name])
        return products.kernel_gradient(layer_input, cotangent, plan.layout, dtypes[name])

    return {name: gradient(name) for name in dtypes}


def unwrap(x: CustomVJPPrimal, weights: Weights) -> tuple[jax.Array, Weights, Wanted]:
    """A forward rule's inputs as arrays, and which of them are differentiated."""
    primals: list[Any] = [x, *weights]
    return x.value, custom_vjp_primal_tree_values(weights), Wanted.of(primals)


def gradient_dtypes(wanted: Wanted) -> dict[str, DTypeLike]:
    """By name, for the differentiated ones among "x" and the fields of `Weights`."""
    named = zip(("x", *Weights._fields), wanted.dtypes, strict=True)
    return {name: dtype for name, dtype in named if dtype is not None}


def as_cotangent(gradients: Mapping[str, jax.Array]) -> Weights:
    """None stands for the gradient of a frozen weight."""
    return Weights._make(gradients.get(name) for name in Weights._fields)


def reaches_gate_or_up(wanted: Collection[str]) -> bool:
    return any(not name.startswith("down_") for name in wanted)


def _gate_and_up(plan: Plan, x: jax.Array, weights: Weights) -> tuple[jax.Array, jax.Array]:
    gate = products.project(x, weights.gate_kernel, weights.gate_bias, plan.layout)
    return gate, products.project(products.twin(x, gate), weights.up_kernel, weights.up_bias, plan.layout)


def _gated_product(plan: Plan, x: jax.Array, weights: Weights, keep: bool) -> list[jax.Array]:
    if plan.fused:
        kept: kernels.Kept = "gate" if plan.saves_product else "gate and up"
        return kernels.gated_product(plan.activation, x, _input_layers(plan, weights), keep=kept if keep else "nothing")
    gate, up = _gate_and_up(plan, x, weights)
    h = rows.product(plan.activation, plan.implementation, gate, up)
    return [h, gate, up] if keep else [h]


def _input_layers(plan: Plan, weights: Weights) -> kernels.GateAndUp:
    return kernels.GateAndUp(
        (weights.gate_kernel, weights.up_kernel), (weights.gate_bias, weights.up_bias), plan.layout == "OI"
    )
