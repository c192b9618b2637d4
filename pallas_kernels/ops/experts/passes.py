"""The experts' `custom_vjp` on one device. It keeps the first round's x, gate and up, and recomputes any others'."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from pallas_kernels.activations import Gating
from pallas_kernels.dispatch import Implementation
from pallas_kernels.mosaic.epilogues import experts as kernels
from pallas_kernels.mosaic.epilogues import gated_mlp
from pallas_kernels.mosaic.launch import run_once
from pallas_kernels.ops.experts import xla_path
from pallas_kernels.ops.experts.rounds import Round, Rounds
from pallas_kernels.ops.linear import matmuls
from pallas_kernels.ops.linear.contraction import Contraction
from pallas_kernels.ops.linear.weight import Weight, in_turn
from pallas_kernels.ops.mlp.arguments import MlpWeights
from pallas_kernels.ops.mlp.block import reads_product
from pallas_kernels.ops.wanted import Wanted
from pallas_kernels.residuals import MLP, named


class ExpertOptions(NamedTuple):
    activation: Gating
    implementation: Implementation
    rounds: Rounds


class ExpertInputs(NamedTuple):
    x: Any
    shares: Any  # the router's weights, in float32
    weights: MlpWeights
    adapted: Any = None  # like `shares`: `LowRank.mask` for each pair


class _Kept(NamedTuple):
    round: Round
    x: jax.Array  # as it arrived
    gate_and_up: list[jax.Array]


def _for_round(
    weights: Sequence[Weight], adapted: jax.Array | None, round: Round, operand: jax.Array
) -> tuple[list[Weight], jax.Array]:
    """`weights` as the matmuls of `round` take them."""
    weights, operand = in_turn(weights, operand)
    mask = None if adapted is None else round.of_pairs(adapted)[:, None]
    masked = (dataclasses.replace(each, lora=each.lora and each.lora._replace(mask=mask)) for each in weights)
    return [each.rounded(operand.dtype) for each in masked], operand


def _gated_product(
    options: ExpertOptions, given: ExpertInputs, ids: jax.Array, index: jax.Array | int, save: gated_mlp.Saved
) -> tuple[jax.Array, _Kept]:
    activation, implementation, rounds = options
    round = rounds.take(implementation, ids, index)
    x, run = round.send(implementation, given.x), Contraction(implementation, round.routing.groups)
    weights, x = _for_round(given.weights[:2], given.adapted, round, x)
    gate_and_up = matmuls.for_epilogue(run, round.routing.of_tokens(implementation, x), weights)
    h, *saved = (gated_mlp if implementation != "xla" else xla_path).gated_product(activation, gate_and_up, save)
    return h, _Kept(round, x, saved)


def _run(options: ExpertOptions, given: ExpertInputs, ids: jax.Array, save: gated_mlp.Saved) -> tuple[jax.Array, _Kept]:
    def output(h: jax.Array, kept: _Kept) -> jax.Array:
        run = Contraction(options.implementation, kept.round.routing.groups)
        down, h = _for_round(given.weights[2:], given.adapted, kept.round, h)
        (rows,) = matmuls.forward(run, h, down)
        return kept.round.to_tokens(options.implementation, rows, given.shares)

    def later(index: jax.Array) -> jax.Array:
        return output(*_gated_product(options, given, ids, index, "nothing"))

    h, kept = _gated_product(options, given, ids, 0, save)
    return options.rounds.add_later(output(h, kept), ids, later), kept


def _gradients(
    options: ExpertOptions, given: ExpertInputs, wanted: ExpertInputs, dy: jax.Array, kept: _Kept
) -> ExpertInputs:
    (activation, implementation, _), (round, x, gate_and_up), routing = options, kept, kept.round.routing
    run = Contraction(implementation, routing.groups)
    weights, dy = _for_round(given.weights, given.adapted, round, dy)
    dy = routing.of_tokens(implementation, round.send(implementation, dy))
    *inner, h, d_shares = (kernels if implementation != "xla" else xla_path).inner_gradients(
        activation,
        matmuls.for_epilogue(run, dy, [weights[2].T]),
        gate_and_up,
        round.of_pairs(given.shares),
        with_product=reads_product(wanted.weights),
    )
    d_down = matmuls.weight_gradients(run, h, [dy], weights[2:], wanted.weights[2:])
    # The barriers let one array of `[rows, hidden]` exist at a time, and stop XLA from keeping the forward pass's.
    d_down, x, inner = lax.optimization_barrier((d_down, x, inner))
    d_inputs = matmuls.weight_gradients(
        run, routing.of_tokens(implementation, x), inner, weights[:2], wanted.weights[:2]
    )
    d_inputs, inner = lax.optimization_barrier((d_inputs, inner))
    dx = None if wanted.x is None else round.to_tokens(implementation, matmuls.input_gradient(run, inner, weights[:2]))
    d_shares = None if wanted.shares is None else round.to_pairs(d_shares)
    return ExpertInputs(dx, d_shares, MlpWeights(*d_inputs, *d_down))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _experts(options: ExpertOptions, given: ExpertInputs, ids: jax.Array) -> jax.Array:
    return _run(options, given, ids, "nothing")[0]


def _forward(options: ExpertOptions, *primals: Any) -> tuple[jax.Array, Any]:
    given, ids = custom_vjp_primal_tree_values(primals)
    y, kept = _run(options, given, ids, "gate and up")
    # The round goes with its rows, since a router that is run again may break a tie the other way.
    y, round, gate_and_up = named(MLP, (y, kept.round, run_once(kept.gate_and_up)))
    kept = _Kept(round, kept.x, gate_and_up)
    return y, (Wanted.of(jax.tree.leaves(primals[0])), given, ids, kept)


def _backward(options: ExpertOptions, residuals: Any, dy: Any) -> tuple[Any, None]:
    if isinstance(dy, SymbolicZero):
        return None, None
    flags, given, ids, kept = residuals
    gradients = functools.partial(_gradients, options, given, flags.like(given), dy)

    def later(index: jax.Array) -> ExpertInputs:
        return gradients(_gated_product(options, given, ids, index, "gate and up")[1])

    return options.rounds.add_later(gradients(kept), ids, later), None


_experts.defvjp(_forward, _backward, symbolic_zeros=True)
# Equal layers of a model, and repeated eager calls, then share one trace.
through_experts = jax.jit(_experts, static_argnums=0)
