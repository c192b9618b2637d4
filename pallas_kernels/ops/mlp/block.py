"""The forward and backward steps of a gated MLP on a matrix of tokens. The plain and the tiled op share them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import DTypeLike

from pallas_kernels import activations
from pallas_kernels.fp8_scales import dense
from pallas_kernels.mosaic.epilogues import gated_mlp as kernels
from pallas_kernels.ops import activation as rows
from pallas_kernels.ops.fp8 import quantize
from pallas_kernels.ops.linear import matmuls
from pallas_kernels.ops.linear.contraction import Matrix
from pallas_kernels.ops.linear.weight import Weight
from pallas_kernels.ops.mlp.arguments import MlpWeights
from pallas_kernels.ops.mlp.strategy import MlpStrategy


def rounded(strategy: MlpStrategy, weights: MlpWeights, dtype: DTypeLike) -> MlpWeights:
    return MlpWeights._make(each.rounded(dtype, strategy.implementation if strategy.fp8 else None) for each in weights)


def operand(strategy: MlpStrategy, tokens: jax.Array) -> Any:
    """x or dy as the steps below take them."""
    return quantize.by_rows(strategy.implementation, tokens) if strategy.fp8 else tokens


def output(strategy: MlpStrategy, h: Matrix, down: Weight, residual: jax.Array | None = None) -> jax.Array:
    return dense(matmuls.forward(strategy.contraction, h, [down], residual)[0])


def inner_from_saved(
    strategy: MlpStrategy, saved: Sequence[Any], dy: Any, down: Weight, *, with_product: bool
) -> Sequence[Any]:
    """dgate and dup, over the two arrays that were saved. Then h, which may be None unless `with_product`."""
    (gate, other, *_), activation, implementation = saved, strategy.activation, strategy.implementation
    if strategy.fused:
        dh, from_product = matmuls.for_epilogue(strategy.contraction, dy, [down.T]), strategy.saves_product
        return kernels.gradients_from_saved(
            activation, dh, gate, other, from_product=from_product, with_product=with_product
        )
    dh = matmuls.input_gradient(strategy.contraction, [dy], [down])
    if not strategy.fp8:
        return rows.gradients_and_product(activation, implementation, gate, other, dh, overwrite=True)
    if strategy.saves_product:
        return *quantize.results_by_rows(implementation, "gated_fp8_backward", _chain, [gate, other, dh], 2), None
    formula = functools.partial(activations.gated_gradients, activation)
    return quantize.results_by_rows(implementation, "gated_fp8_backward", formula, [gate, other, dh], 3)


def inner_from_input(
    strategy: MlpStrategy, x: Any, dy: Any, weights: MlpWeights, *, with_product: bool
) -> Sequence[Any]:
    """The same, from a gate and an up that are computed again."""
    run = strategy.contraction
    if not strategy.fused:
        return inner_from_saved(strategy, matmuls.forward(run, x, weights[:2]), dy, weights.down, with_product=True)
    gate_and_up, dh = matmuls.for_epilogue(run, x, weights[:2]), matmuls.input_gradient(run, [dy], [weights.down])
    return kernels.gradients_from_input(strategy.activation, gate_and_up, dh, with_product=with_product)


def reads_product(wanted: MlpWeights) -> bool:
    """Whether one of the gradients with these dtypes is made from h."""
    return bool(jax.tree.leaves((wanted.down.base, wanted.down.lora)))


def product(strategy: MlpStrategy, gate: Any, up: Any, *, save: bool = False) -> list[Any]:
    """h, from a pass between the matmuls, and with `save` what the backward pass needs."""
    count = 3 if save else 1
    if not strategy.fp8:
        return [rows.product(strategy.activation, strategy.implementation, gate, up), gate, up][:count]

    def formula(gate: jax.Array, up: jax.Array) -> list[jax.Array]:
        *derivatives, h = activations.gated_gradients(strategy.activation, gate, up, 1.0)
        return [h, *(derivatives if strategy.saves_product else (gate, up))][:count]

    return quantize.results_by_rows(strategy.implementation, "gated_fp8_forward", formula, [gate, up], count)


def gated_product(strategy: MlpStrategy, x: Any, weights: MlpWeights, save: bool) -> list[jax.Array]:
    """[h], or with `save` [h, gate, up]. Where h is saved too, only gate follows it, or in FP8 its two derivatives."""
    if not strategy.fused:
        return product(strategy, *matmuls.forward(strategy.contraction, x, weights[:2]), save=save)
    saved: kernels.Saved = "gate" if strategy.saves_product else "gate and up"
    gate_and_up = matmuls.for_epilogue(strategy.contraction, x, weights[:2])
    return kernels.gated_product(strategy.activation, gate_and_up, saved if save else "nothing")


def _chain(by_gate: jax.Array, by_up: jax.Array, dh: jax.Array) -> list[jax.Array]:
    return [by_gate * dh, by_up * dh]
