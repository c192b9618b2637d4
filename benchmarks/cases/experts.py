"""A mixture of experts, forward plus backward, against the same nine matmuls on equal groups with no gathering."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import pallas_kernels as pk
from benchmarks.case import OURS, Case, Jax, Torch, forward_backward, normal, torch_forward_backward
from pallas_kernels.ops.experts.passes import ExpertInputs, ExpertOptions, through_experts
from pallas_kernels.ops.experts.rounds import Rounds
from pallas_kernels.ops.linear.weight import Weight
from pallas_kernels.ops.mlp.arguments import MlpWeights

_XLA_PATH = "ours, XLA path"
TRAINED = (0, 1, 2, 3, 5)


class _Layer(NamedTuple):
    tokens: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int


def cases(small: bool) -> list[Case]:
    qwen, large = (
        [_Layer(32, 16, 8, 16, 2)] * 2 if small else (_Layer(16384, 2048, 768, 128, 8), _Layer(8192, 4096, 14336, 8, 2))
    )
    skewed = _case("skewed", "The same, half the pairs on 8 experts", qwen, skewed=True)
    return [
        _case("qwen3", "Qwen3 30B-A3B", qwen, target=1.55, target_scratch_mib=1600),
        skewed,
        _over_balanced(skewed, qwen),
        _case("large", "Few large experts", large, target=1.20),
        _case("tenfold", "Qwen3, ten times the tokens", qwen._replace(tokens=10 * qwen.tokens), repeats=10),
        _share("share", "One of 8 devices, over its time with rows for every pair", qwen, small, target=1.0),
        _share("share-overloaded", "The same, with twice its share: two rounds", qwen, small, load=2),
    ]


def _case(name: str, title: str, layer: _Layer, skewed: bool = False, repeats: int = 1, **goals: Any) -> Case:
    tokens, hidden, intermediate, experts, top_k = layer

    def inputs(key: jax.Array) -> tuple[jax.Array, ...]:
        keys, sizes = jax.random.split(key, 7), ((hidden, intermediate), (hidden, intermediate), (intermediate, hidden))
        kernels = (normal(keys[i], (experts, *size), scale=size[0] ** -0.5) for i, size in enumerate(sizes))
        scores = jax.random.normal(keys[3], (tokens, experts))
        _, ids = lax.top_k(scores, top_k)
        if skewed:
            _, popular = lax.top_k(scores[:, :8], top_k // 2)
            ids = jnp.concatenate([popular, 8 + lax.top_k(scores[:, 8:], top_k // 2)[1]], axis=1)
        weights = jax.nn.softmax(normal(keys[4], ids.shape, jnp.float32))
        return normal(keys[5], (tokens, hidden)), *kernels, ids, weights, normal(keys[6], (tokens, hidden))

    def grouped(x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array, *_: jax.Array) -> tuple[jax.Array, ...]:
        rows = jnp.tile(x[: tokens // repeats], (top_k, 1)).reshape(experts, -1, hidden)
        return rows, rows @ gate, gate, up, down

    contenders: dict[str, Jax | Torch] = {
        OURS: Jax(forward_backward(pk.moe_mlp, TRAINED)),
        _XLA_PATH: Jax(forward_backward(functools.partial(pk.moe_mlp, implementation="xla"), TRAINED)),
    }
    if repeats == 1:
        contenders["PyTorch's grouped matmul"] = Torch(_grouped_torch)
        contenders["Liger"] = Torch(_liger, arrange=_as_liger_stores_them)
    return Case(
        name=name,
        title=title,
        shape=f"{tokens} tokens, hidden {hidden}, {top_k} of {experts} experts of {intermediate}",
        inputs=inputs,
        floor=Jax(_nine_matmuls, arrange=grouped, scale=repeats),
        contenders=contenders,
        reference=_XLA_PATH,
        **goals,
    )


def _over_balanced(skewed: Case, layer: _Layer) -> Case:
    """Two cases' times drift apart by more than skew costs, so here the two routings take turns."""

    def balanced(*inputs: jax.Array) -> tuple[jax.Array, ...]:
        _, ids = lax.top_k(jax.random.normal(jax.random.key(1), (layer.tokens, layer.experts)), layer.top_k)
        return *inputs[:4], ids, *inputs[5:]

    step = forward_backward(pk.moe_mlp, TRAINED)
    return dataclasses.replace(
        skewed,
        name="skewed-over-balanced",
        title="The same, over our time with random routing",
        floor=Jax(step, arrange=balanced),
        contenders={OURS: Jax(step)},
        reference=Jax(forward_backward(functools.partial(pk.moe_mlp, implementation="xla"), TRAINED)),
        target=1.10,
    )


def _share(name: str, title: str, layer: _Layer, small: bool, load: int = 1, **goals: Any) -> Case:
    """A device's work between the gather of the tokens and the scatter of their sums. It has the first experts."""
    whole = _case(name, title, layer._replace(tokens=4 * layer.tokens), **goals)
    pairs, own = 4 * layer.tokens * layer.top_k, layer.experts // 8

    def inputs(key: jax.Array) -> tuple[jax.Array, ...]:
        x, *kernels, ids, weights, dy = whole.inputs(key)
        return x, *(kernel[:own] for kernel in kernels), ids // load, weights, dy

    def step(rounds: Rounds) -> Jax:
        def run(x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array, ids: jax.Array, weights: Any) -> Any:
            given = ExpertInputs(x, weights, MlpWeights(Weight(gate), Weight(up), Weight(down)))
            return through_experts(ExpertOptions("silu", "xla" if small else "mosaic", rounds), given, ids)

        return Jax(forward_backward(run, TRAINED))

    contenders = {OURS: step(Rounds.of(own, pairs, 8))}
    floor = step(Rounds(own, capacity=pairs))
    return dataclasses.replace(whole, inputs=inputs, floor=floor, contenders=contenders, reference="floor")


def _nine_matmuls(rows: jax.Array, inner: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> list[Any]:
    results: list[Any] = []
    for left, kernel, cotangent in ((rows, gate, inner), (rows, up, inner), (inner, down, rows)):
        # XLA must not see that two layers share their operands.
        left, cotangent, results = lax.optimization_barrier((left, cotangent, results))
        results += [left @ kernel, cotangent @ kernel.mT, left.mT @ cotangent]
    return results


def _grouped_torch() -> Callable[..., Any]:
    import torch

    def layer(x: Any, gate: Any, up: Any, down: Any, ids: Any, weights: Any) -> Any:
        sorted_ids, order = ids.flatten().sort()
        ends = torch.searchsorted(sorted_ids, torch.arange(len(gate), device=x.device), right=True).int()
        times = functools.partial(torch._grouped_mm, offs=ends)
        rows = x[order // ids.shape[1]]
        outputs = times(torch.nn.functional.silu(times(rows, gate)) * times(rows, up), down)
        return (outputs[order.argsort()].view(*ids.shape, -1) * weights[..., None].to(x.dtype)).sum(1)

    return torch_forward_backward(layer, TRAINED)


def _as_liger_stores_them(x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array, *rest: jax.Array) -> Any:
    return x, jnp.concatenate([gate.mT, up.mT], axis=1), down.mT, *rest


def _liger() -> Callable[..., Any]:
    from liger_kernel.ops import LigerFusedMoEFunction

    def layer(x: Any, gate_up: Any, down: Any, ids: Any, weights: Any) -> Any:
        return LigerFusedMoEFunction.apply(x, gate_up, down, ids.int(), weights)

    as_stored = torch_forward_backward(layer, (0, 1, 2, 4))

    def step(*inputs: Any) -> Any:
        y, (dx, dgate_up, ddown, dweights) = as_stored(*inputs)
        return y, (dx, *dgate_up.mT.chunk(2, dim=2), ddown.mT, dweights)

    return step
