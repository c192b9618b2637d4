"""`tiled`: any token-wise function, with the memory of one tile."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from pallas_kernels import dispatch
from pallas_kernels.ops.checks import float_array, require_choice
from pallas_kernels.ops.tiling.loop import check_num_shards, over_tiles, tile_size
from pallas_kernels.ops.tiling.sums import finish_sums, start_sums
from pallas_kernels.ops.wanted import Wanted
from pallas_kernels.sharding import run_on_shards, spans_devices
from pallas_kernels.sharding.hidden import warn_if_mesh_is_hidden
from pallas_kernels.varying import vary, varying_axes


def tiled(
    fn: Callable[..., Any],
    x: ArrayLike,
    *params: Any,
    num_shards: int | None = None,
    implementation: dispatch.Implementation | None = None,
) -> Any:
    """`fn(x, *params)`, computed a tile of tokens at a time.

    Only `x` and `params` are saved. The backward pass recomputes each tile, and sums the parameters' gradients over
    the tiles in float32.

    Args:
      fn: Maps `[tokens, features]` and `params` to an array `[tokens, ...]`, or a pytree of them. Each token's result
        must depend on that token alone.
      x: `[..., features]`. All leading axes count as tokens.
      *params: Pytrees of arrays, passed whole to every call. Arrays that `fn` closes over get gradients too, but
        on a mesh every array that is sharded or differentiated must be passed here.
      num_shards: How many tiles to cut the tokens into, at most. By default a tile has up to 4096 tokens.
      implementation: None or "xla". The loop is plain JAX, and the ops in `fn` choose their own paths.

    Returns:
      What `fn` returns, with the leading axes of `x` in place of `tokens`.
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}; pass a function fn(x, *params) first, then x.")
    x = float_array("x", x)
    if x.ndim == 0:
        raise ValueError("x has shape (); it must be [..., features].")
    check_num_shards(num_shards)
    require_choice("implementation", implementation, (None, "xla", "mosaic"))
    if implementation == "mosaic":
        raise ValueError("tiled: implementation='mosaic' cannot run, because the loop has no kernel. Pass it in fn.")
    leaves, structure = jax.tree.flatten(params)
    if not spans_devices(x, *filter(_is_array, leaves)):
        with jax.named_scope("tiled"):
            return warn_if_mesh_is_hidden("tiled", _local(fn, num_shards, x, params))
    return _on_mesh(fn, num_shards, x, leaves, structure)


def _on_mesh(fn: Callable[..., Any], num_shards: int | None, x: jax.Array, leaves: list[Any], structure: Any) -> Any:
    """Each device tiles its own tokens. What `fn` does with a parameter is unknown, so each is gathered, once."""
    arrays = list(filter(_is_array, leaves))
    others = [None if _is_array(leaf) else leaf for leaf in leaves]

    def as_params(arrays: Sequence[jax.Array]) -> Any:
        remaining = iter(arrays)
        return structure.unflatten([next(remaining) if other is None else other for other in others])

    def local(x: jax.Array, *arrays: jax.Array) -> jax.Array | tuple[jax.Array, ...]:
        outputs = jax.tree.leaves(_local(fn, num_shards, x, as_params(arrays)))
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    def unsharded(shape: tuple[int, ...], like: jax.Array) -> jax.Array:
        return vary(jnp.zeros(shape, like.dtype), varying_axes(like))

    def one_token() -> Any:
        return fn(unsharded((1, x.shape[-1]), x), *as_params([unsharded(array.shape, array) for array in arrays]))

    results, result_structure = jax.tree.flatten(jax.eval_shape(one_token))
    rule = "... _" + ", *" * len(arrays) + " -> " + ", ".join("..." + " _" * (result.ndim - 1) for result in results)
    return jax.tree.unflatten(result_structure, jax.tree.leaves(run_on_shards("tiled", local, rule, x, *arrays)))


def _local(fn: Callable[..., Any], num_shards: int | None, x: jax.Array, params: tuple[Any, ...]) -> Any:
    tokens = math.prod(x.shape[:-1])
    rows = x.reshape(tokens, x.shape[-1])
    size = tile_size(tokens, num_shards)
    lengths = [tokens] if tokens <= size else sorted({size, tokens % size or size})
    program, operands = _trace(fn, rows, params, lengths)
    # A parameter shared by shards that hold different tokens has its gradient summed over them. Casting it here puts
    # that collective after the loop, where the cast that JAX adds inside `fn` would repeat it for every tile.
    token_axes = varying_axes(rows) & program.output_axes
    if token_axes:
        params = jax.tree.map(lambda leaf: vary(leaf, token_axes) if _is_array(leaf) else leaf, params)
        program, operands = _trace(fn, rows, params, lengths)
    outputs = _tiled(program, size, rows, operands)
    return program.structure.unflatten([out.reshape(*x.shape[:-1], *out.shape[1:]) for out in outputs])


@dataclasses.dataclass(frozen=True, eq=False)
class _Program:
    """`fn` traced for each length of tile, as a function of the tile and of every other array that it reads."""

    by_length: dict[int, tuple[Any, list[int]]]  # the jaxpr, and which operands it takes before the tile
    structure: Any
    output_axes: frozenset[Any]

    def __call__(self, tile: jax.Array, operands: Sequence[jax.Array]) -> list[jax.Array]:
        jaxpr, positions = self.by_length[tile.shape[0]]
        return jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *(operands[position] for position in positions), tile)


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array)


def _trace(
    fn: Callable[..., Any], rows: jax.Array, params: tuple[Any, ...], lengths: list[int]
) -> tuple[_Program, list[jax.Array]]:
    """Makes operands of the parameters and of whatever `fn` closes over, which a custom_vjp could not differentiate."""
    operands: dict[int, jax.Array] = {}
    by_length = {}
    for length in lengths:
        first = rows[:length]
        closed, results = jax.make_jaxpr(lambda tile: fn(tile, *params), return_shape=True)(first)
        for result in jax.tree.leaves(results):
            if result.shape[:1] != (length,):
                raise ValueError(
                    f"fn returned shape {result.shape} for a tile of {length} tokens; it must return one row per "
                    "token. Reduce over tokens outside tiled."
                )
        operands.update((id(constant), constant) for constant in closed.consts)
        order = list(operands)
        # A jaxpr holds on to its constants, and a tracer among them would outlive its trace.
        opened = jax.make_jaxpr(functools.partial(jax.core.eval_jaxpr, closed.jaxpr))(closed.consts, first)
        by_length[length] = opened, [order.index(id(constant)) for constant in closed.consts]
    output_axes = frozenset.intersection(*(aval.mat.varying for aval in closed.out_avals))
    return _Program(by_length, jax.tree.structure(results), output_axes), list(operands.values())


def _outputs(program: _Program, size: int, x: jax.Array, operands: list[jax.Array]) -> list[jax.Array]:
    return over_tiles(lambda tile, _: (program(tile, operands), None), x, None, size)[0]


def _forward(program: _Program, size: int, x: Any, operands: list[Any]) -> tuple[list[jax.Array], Any]:
    wanted = [Wanted.of([primal]) for primal in (x, *operands)]  # one each, as there can be any number
    x, operands = x.value, [operand.value for operand in operands]
    return _outputs(program, size, x, operands), (x, operands, wanted)


def _backward(program: _Program, size: int, saved: Any, cotangents: list[Any]) -> tuple[Any, list[Any]]:
    x, operands, flags = saved
    # Position 0 is x, and the operands follow.
    wanted = [position for position, flag in enumerate(flags) if flag.dtypes[0] is not None]
    used = {index: dy for index, dy in enumerate(cotangents) if not _is_zero(dy)}

    def step(tiles: Any, sums: dict[int, jax.Array]) -> tuple[jax.Array | None, dict[int, jax.Array]]:
        x_tile, dy_tiles = tiles
        inputs = dict(enumerate([x_tile, *operands]))

        @jax.checkpoint  # or XLA would keep the forward pass's values wherever a tile is outside the loop
        def recompute(chosen: dict[int, jax.Array]) -> dict[int, jax.Array]:
            tile, *rest = (inputs | chosen).values()
            outputs = program(tile, rest)
            return {index: outputs[index] for index in used}

        (gradients,) = jax.vjp(recompute, {position: inputs[position] for position in wanted})[1](dy_tiles)
        return gradients.get(0), {at: total + gradients[at].astype(total.dtype) for at, total in sums.items()}

    trained = {position: operands[position - 1] for position in wanted if position}
    zeros, inputs = start_sums(trained, (x, used))
    dx, sums = over_tiles(step, inputs, zeros, size)
    gradients, dx = finish_sums(sums, trained, dx)
    return dx, [gradients.get(position + 1) for position in range(len(operands))]


def _is_zero(cotangent: Any) -> bool:
    return isinstance(cotangent, SymbolicZero) or cotangent.dtype == jax.dtypes.float0


_tiled = jax.custom_vjp(_outputs, nondiff_argnums=(0, 1))
_tiled.defvjp(_forward, _backward, symbolic_zeros=True)
