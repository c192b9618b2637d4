"""Builds and runs a decoder's blocks: unrolled, or stacked in loops so that the program does not grow with depth."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from flax_modules.decoder.blocks import BlockOutput, Carry, DecoderBlock
from flax_modules.decoder.spec import BlockSpec
from flax_modules.layers.mixers.mixer import Context
from flax_modules.layers.options import LayerOptions
from flax_modules.layers.parameters import StoredParams
from pallas_kernels.internal import RouterStatistics, vary

type Remat = bool | Callable[..., Any]
"""A function is a policy of `jax.checkpoint`."""


def checked_remat(remat: Any) -> Remat:
    if callable(remat):
        return remat
    if remat not in (None, False, True):
        raise ValueError(f"remat={remat!r} is unknown; pass True, False, or a policy from jax.checkpoint_policies.")
    return bool(remat)


class Loop(NamedTuple):
    """`period` consecutive layers, whose kinds come `repeats` times. Each of the `period` has a stack of its own."""

    start: int
    period: int
    repeats: int


type Loops = tuple[Loop, ...]
"""Empty for blocks that are unrolled."""


def loops_of(kinds: Sequence[Hashable]) -> Loops:
    """From the front, the pattern that repeats for longest, and of those the shortest. Stored states depend on this."""
    loops: list[Loop] = []
    while rest := kinds[(start := sum(loop.period * loop.repeats for loop in loops)) :]:
        each = (Loop(start, period, _repeats(rest, period)) for period in range(1, len(rest) // 2 + 1))
        repeating = (loop for loop in each if loop.repeats > 1)
        loops.append(max(repeating, key=lambda loop: loop.period * loop.repeats, default=Loop(start, 1, 1)))
    return tuple(loops)


def build(specs: Sequence[BlockSpec], loops: Loops, hidden_size: int, options: LayerOptions) -> list[DecoderBlock]:
    def stack(spec: BlockSpec, count: int) -> DecoderBlock:
        keys = jax.random.split(options.rngs.params(), count)
        blocks = jax.vmap(lambda key: spec.build(hidden_size, dataclasses.replace(options, rngs=nnx.Rngs(key))))(keys)
        for _, variable in nnx.iter_graph(blocks):
            if isinstance(variable, nnx.Variable) and (split := variable.get_metadata().get("out_sharding")):
                variable.set_metadata("out_sharding", (None, *split))
        return blocks

    if not loops:
        return [spec.build(hidden_size, options) for spec in specs]
    return [stack(specs[loop.start + place], loop.repeats) for loop in loops for place in range(loop.period)]


def params_by_layer(blocks: Sequence[DecoderBlock], loops: Loops) -> list[StoredParams]:
    whole = [block._params() for block in blocks]
    return [
        {key: stored._replace(layer=turn) for key, stored in params.items()}
        for loop, stacks in _with_stacks(loops, whole)
        for turn in range(loop.repeats)
        for params in stacks
    ] or whole


def run[Head](
    blocks: Sequence[DecoderBlock], loops: Loops, remat: Remat, carry: Carry, context: Context, head: Head
) -> tuple[BlockOutput, Head]:
    """The last block's carry, the statistics of the layers with experts in their order, and the `head` to go on with.

    `context.layer_input` holds those of all layers, or None.

    Barriers have the next part's weights gathered beside a block, and their gradients summed beside its backward pass.
    XLA would otherwise merge the collectives of many blocks, and leave the sums to the end.
    """
    overlaps = jax.sharding.get_abstract_mesh().size > 1
    if loops:
        carry, statistics = _scan(blocks, loops, remat, carry, context)
        head, carry = jax.lax.optimization_barrier((head, carry)) if overlaps else (head, carry)
        return (carry, statistics), head
    parts: list[Any] = [*blocks, head]
    by_layer = []
    for index in range(len(blocks)):
        if overlaps:
            parts[index + 1], carry = jax.lax.optimization_barrier((parts[index + 1], carry))
        own = context._replace(layer_input=context.layer_input and context.layer_input[index])
        carry, statistics = _run_block(parts[index], remat, not overlaps, carry, own)
        by_layer.append(statistics)
    return (carry, _stacked(by_layer)), parts[-1]


def _stacked[T](by_layer: Sequence[T | None]) -> T | None:
    present = [each for each in by_layer if each is not None]
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *present) if present else None


def _run_block(block: DecoderBlock, remat: Remat, finish: bool, carry: Carry, context: Context) -> BlockOutput:
    """What a block only reads of `carry.shared` goes past it, so that a loop keeps one copy and not one a layer."""
    x, changes, statistics = _traced_block(block, remat, finish, carry, context)
    return carry._replace(x=x, **changes), statistics


type _BlockUpdate = tuple[jax.Array, dict[str, Any], RouterStatistics | None]


# Equal blocks share one trace and one lowering.
@functools.partial(jax.jit, static_argnums=(1, 2))
def _traced_block(block: DecoderBlock, remat: Remat, finish: bool, carry: Carry, context: Context) -> _BlockUpdate:
    def call(block: DecoderBlock, carry: Carry) -> _BlockUpdate:
        (x, shared), statistics = block(carry, context)
        return x, {} if shared is carry.shared else {"shared": shared}, statistics

    @functools.partial(jax.checkpoint, policy=remat if callable(remat) else None)
    def with_remat(block: DecoderBlock, carry: Carry) -> _BlockUpdate:
        # Transposed, this finishes the weights' gradients before the next block starts. XLA may otherwise leave them
        # to the end of the step, and keep every block's recomputed activations until then. Outside the checkpoint, its
        # results would be residuals, and a scan would stack a second copy of every weight.
        return call(*jax.lax.optimization_barrier((block, carry))) if finish else call(block, carry)

    return with_remat(block, carry) if remat else call(block, carry)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _scan(stacks: Sequence[DecoderBlock], loops: Loops, remat: Remat, carry: Carry, context: Context) -> BlockOutput:
    overlaps = jax.sharding.get_abstract_mesh().size > 1

    def turn(carry: Carry, layers: Sequence[tuple[DecoderBlock, Any]], in_loop: bool = True) -> BlockOutput:
        by_layer = []
        for place, (block, own) in enumerate(layers):
            # The end of a turn finishes its first block's gradients anyway, and a barrier there exposes their sums.
            finish = not (overlaps and in_loop and place == 0)
            carry, statistics = _run_block(block, remat, finish, carry, context._replace(layer_input=own))
            by_layer.append(statistics)
        return carry, _stacked(by_layer)

    by_loop = []
    for loop, blocks in _with_stacks(loops, stacks):
        inputs = (context.layer_input or ())[loop.start : loop.start + loop.period * loop.repeats]
        layers = [(block, _stacked(inputs[place :: loop.period])) for place, block in enumerate(blocks)]
        first = functools.partial(jax.tree.map, lambda stack: stack[0], layers)
        if loop.repeats == 1:  # no loop, so it may add to the carry
            carry, statistics = turn(carry, first(), in_loop=False)
        else:
            if jax.sharding.get_abstract_mesh().manual_axes:
                carry = _varying_like(carry, jax.jit(turn).trace(carry, first()).jaxpr.out_avals)
            carry, statistics = jax.lax.scan(turn, carry, layers)
            statistics = jax.tree.map(lambda sums: jax.lax.collapse(sums, 0, 2), statistics)
        by_loop += [] if statistics is None else [statistics]
    return carry, jax.tree.map(lambda *sums: jnp.concatenate(sums), *by_loop) if by_loop else None


def _varying_like(carry: Carry, after_a_turn: Sequence[Any]) -> Carry:
    """A loop's carry keeps its type, but a block's weights and masks may make it vary over more devices.

    What is shared may take after the residual stream a turn later. It may also be split by head, as that is not.
    """
    leaves, structure = jax.tree.flatten(carry)
    each = zip(leaves, after_a_turn, strict=False)
    of_stream = after_a_turn[0].mat.varying
    return jax.tree.unflatten(structure, [vary(leaf, after.mat.varying | of_stream) for leaf, after in each])


def _repeats(kinds: Sequence[Hashable], period: int) -> int:
    alike = next((index for index, kind in enumerate(kinds) if kind != kinds[index % period]), len(kinds))
    return alike // period


def _with_stacks[T](loops: Loops, stacks: Sequence[T]) -> Iterator[tuple[Loop, list[T]]]:
    remaining = iter(stacks)
    return ((loop, [next(remaining) for _ in range(loop.period)]) for loop in loops)
