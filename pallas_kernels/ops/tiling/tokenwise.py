"""`tiled`: any token-wise function, with the memory of one tile."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import custom_vjp_primal_tree_values

from pallas_kernels import dispatch
from pallas_kernels.ops.checks import float_array, require_choice
from pallas_kernels.ops.tiling.loop import check_num_shards, over_tiles, tile_size
from pallas_kernels.ops.tiling.sums import finish_sums, start_sums
from pallas_kernels.ops.wanted import Wanted, unless_zero
from pallas_kernels.sharding import run_on_shards, spans_devices
from pallas_kernels.sharding.hidden import warn_if_mesh_is_hidden
from pallas_kernels.varying import vary, varying_axes


def tiled(
    fn: Callable[..., Any],
    x: Any,
    *params: Any,
    num_shards: int | None = None,
    implementation: dispatch.Implementation | None = None,
) -> Any:
    """`fn(x, *params)`, computed a tile of tokens at a time.

    Only `x` and `params` are saved. The backward pass recomputes each tile, and sums the parameters' gradients over
    the tiles in float32.

    Args:
      fn: Maps a tile of `x`, whose arrays have one leading axis of tokens, and `params` to an array `[tokens, ...]`, or
        a pytree of them. Each token's result must depend on that token alone.
      x: `[..., features]`, where all leading axes count as tokens. Or a pytree of token-wise arrays, such as a tuple.
        Its first floating-point array is then `[..., features]`, and the others have any dtype and start with `...`.
      *params: Pytrees of arrays, passed whole to every call. Arrays that `fn` closes over get gradients too, but
        on a mesh every array that is sharded or differentiated must be passed here.
      num_shards: How many tiles to cut the tokens into, at most. By default a tile has up to 4096 tokens.
      implementation: None or "xla". The loop is plain JAX, and the ops in `fn` choose their own paths.

    Returns:
      What `fn` returns, with the token axes of `x` in place of `tokens`.
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}; pass a function fn(x, *params) first, then x.")
    x, shape = _checked_inputs(x)
    check_num_shards(num_shards)
    require_choice("implementation", implementation, (None, "xla", "mosaic", "portable"))
    if implementation == "mosaic":
        raise ValueError("tiled: implementation='mosaic' cannot run, because the loop has no kernel. Pass it in fn.")
    leaves, structure = jax.tree.flatten(params)
    if not spans_devices(*jax.tree.leaves(x), *filter(_is_array, leaves)):
        with jax.named_scope("tiled"):
            return warn_if_mesh_is_hidden("tiled", _local(fn, num_shards, x, len(shape), params))
    return _on_mesh(fn, num_shards, x, len(shape), leaves, structure)


def _checked_inputs(x: Any) -> tuple[Any, tuple[int, ...]]:
    """`x` with JAX arrays for leaves, and the shape of its tokens."""
    leaves = jax.tree.leaves(x)
    if jax.tree_util.all_leaves([x]) or (leaves and all(isinstance(leaf, int | float) for leaf in leaves)):
        x = jnp.asarray(x)
    named = {f"x{jax.tree_util.keystr(path)}": leaf for path, leaf in jax.tree.leaves_with_path(x)}
    for name, leaf in named.items():
        if not isinstance(leaf, jax.Array | np.ndarray):
            raise TypeError(f"{name} is a {type(leaf).__name__}; x holds token-wise arrays, so pass it in params.")
    if not named:
        raise ValueError(f"x={x!r} holds no array; pass [..., features], or a pytree of token-wise arrays.")
    first = list(named)[_main_position(named.values())]
    if float_array(first, named[first]).ndim == 0:
        raise ValueError(f"{first} has shape (); it must be [..., features].")
    shape = named[first].shape[:-1]
    for name, leaf in named.items():
        if leaf.shape[: len(shape)] != shape:
            raise ValueError(
                f"{name} has shape {leaf.shape}; it must start with {shape}, the tokens of {first}. Broadcast it to "
                "them, or pass it in params if all tokens share it."
            )
    return jax.tree.map(jnp.asarray, x), shape


def _main_position(arrays: Iterable[jax.Array | np.ndarray]) -> int:
    return next((at for at, array in enumerate(arrays) if jnp.issubdtype(array.dtype, jnp.floating)), 0)


def _on_mesh(
    fn: Callable[..., Any], num_shards: int | None, x: Any, rank: int, leaves: list[Any], structure: Any
) -> Any:
    """Each device tiles its own tokens. What `fn` does with a parameter is unknown, so each is gathered, once."""
    inputs, input_structure = jax.tree.flatten(x)
    # The results are laid out like the first operand.
    main = _main_position(inputs)
    inputs.insert(0, inputs.pop(main))
    arrays = list(filter(_is_array, leaves))
    others = [None if _is_array(leaf) else leaf for leaf in leaves]

    def as_params(arrays: Sequence[jax.Array]) -> Any:
        remaining = iter(arrays)
        return structure.unflatten([next(remaining) if other is None else other for other in others])

    def local(*operands: jax.Array) -> jax.Array | tuple[jax.Array, ...]:
        in_order = [*operands[1 : main + 1], operands[0], *operands[main + 1 : len(inputs)]]
        own = jax.tree.unflatten(input_structure, in_order)
        outputs = jax.tree.leaves(_local(fn, num_shards, own, rank, as_params(operands[len(inputs) :])))
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    def unsharded(shape: tuple[int, ...], like: jax.Array) -> jax.Array:
        return vary(jnp.zeros(shape, like.dtype), varying_axes(like))

    def one_token() -> Any:
        token = jax.tree.map(lambda array: unsharded((1, *array.shape[rank:]), array), x)
        return fn(token, *as_params([unsharded(array.shape, array) for array in arrays]))

    results, result_structure = jax.tree.flatten(jax.eval_shape(one_token))
    given = ["..." + " _" * (array.ndim - rank) for array in inputs] + ["*"] * len(arrays)
    rule = ", ".join(given) + " -> " + ", ".join("..." + " _" * (result.ndim - 1) for result in results)
    return jax.tree.unflatten(result_structure, jax.tree.leaves(run_on_shards("tiled", local, rule, *inputs, *arrays)))


def _local(fn: Callable[..., Any], num_shards: int | None, x: Any, rank: int, params: tuple[Any, ...]) -> Any:
    shape = jax.tree.leaves(x)[0].shape[:rank]
    tokens = math.prod(shape)
    rows = jax.tree.map(lambda array: array.reshape(tokens, *array.shape[rank:]), x)
    size = tile_size(tokens, num_shards)
    lengths = [tokens] if tokens <= size else sorted({size, tokens % size or size})
    program, operands = _trace(fn, rows, params, lengths)
    # A parameter shared by shards that hold different tokens has its gradient summed over them. Casting it here puts
    # that collective after the loop, where the cast that JAX adds inside `fn` would repeat it for every tile.
    token_axes = varying_axes(rows) & program.output_axes
    if token_axes:
        params = jax.tree.map(lambda leaf: vary(leaf, token_axes) if _is_array(leaf) else leaf, params)
        program, operands = _trace(fn, rows, params, lengths)
    outputs = _tiled(program, size, jax.tree.leaves(rows), operands)
    return program.structure.unflatten([out.reshape((*shape, *out.shape[1:])) for out in outputs])


@dataclasses.dataclass(frozen=True, eq=False)
class _TracedFunction:
    """`fn` traced for each length of tile, as a function of the tile and of every other array that it reads."""

    by_length: dict[int, tuple[Any, list[int]]]  # the jaxpr, and which operands it takes before the tile
    structure: Any
    output_axes: frozenset[Any]

    def __call__(self, tile: Sequence[jax.Array], operands: Sequence[jax.Array]) -> list[jax.Array]:
        jaxpr, positions = self.by_length[len(tile[0])]
        return jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *(operands[position] for position in positions), *tile)


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array)


def _trace(
    fn: Callable[..., Any], rows: Any, params: tuple[Any, ...], lengths: list[int]
) -> tuple[_TracedFunction, list[jax.Array]]:
    """Makes operands of the parameters and of whatever `fn` closes over, which a custom_vjp could not differentiate."""
    operands: dict[int, jax.Array] = {}
    by_length = {}
    for length in lengths:
        first = jax.tree.map(operator.itemgetter(slice(length)), rows)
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
        opened = jax.make_jaxpr(functools.partial(jax.core.eval_jaxpr, closed.jaxpr))(
            closed.consts, *jax.tree.leaves(first)
        )
        by_length[length] = opened, [order.index(id(constant)) for constant in closed.consts]
    output_axes = frozenset.intersection(*(aval.mat.varying for aval in closed.out_avals))
    return _TracedFunction(by_length, jax.tree.structure(results), output_axes), list(operands.values())


def _outputs(program: _TracedFunction, size: int, x: list[jax.Array], operands: list[jax.Array]) -> list[jax.Array]:
    return over_tiles(lambda tile, _: (program(tile, operands), None), x, None, size)[0]


def _forward(program: _TracedFunction, size: int, x: Any, operands: list[Any]) -> tuple[list[jax.Array], Any]:
    wanted = [Wanted.of([primal]) for primal in (*x, *operands)]  # one each, as there can be any number
    x, operands = custom_vjp_primal_tree_values((x, operands))
    return _outputs(program, size, x, operands), (x, operands, wanted)


def _backward(program: _TracedFunction, size: int, saved: Any, cotangents: list[Any]) -> tuple[Any, list[Any]]:
    x, operands, flags = saved
    # The arrays of x have the first positions, and the operands follow.
    wanted = [position for position, flag in enumerate(flags) if flag.dtypes[0] is not None]
    used = {index: dy for index, dy in enumerate(cotangents) if unless_zero(dy) is not None}

    def step(tiles: Any, sums: dict[int, jax.Array]) -> tuple[dict[int, jax.Array], dict[int, jax.Array]]:
        x_tile, dy_tiles = tiles
        inputs = dict(enumerate([*x_tile, *operands]))

        @jax.checkpoint  # or XLA would keep the forward pass's values wherever a tile is outside the loop
        def recompute(chosen: dict[int, jax.Array]) -> dict[int, jax.Array]:
            arrays = list((inputs | chosen).values())
            outputs = program(arrays[: len(x)], arrays[len(x) :])
            return {index: outputs[index] for index in used}

        (gradients,) = jax.vjp(recompute, {position: inputs[position] for position in wanted})[1](dy_tiles)
        dx_tile = {at: gradient for at, gradient in gradients.items() if at < len(x)}
        return dx_tile, {at: total + gradients[at].astype(total.dtype) for at, total in sums.items()}

    trained = {position: operands[position - len(x)] for position in wanted if position >= len(x)}
    zeros, inputs = start_sums(trained, (x, used))
    dx, sums = over_tiles(step, inputs, zeros, size)
    gradients, dx = finish_sums(sums, trained, dx)
    return [dx.get(at) for at in range(len(x))], [gradients.get(at) for at in range(len(x), len(flags))]


_tiled = jax.custom_vjp(_outputs, nondiff_argnums=(0, 1))
_tiled.defvjp(_forward, _backward, symbolic_zeros=True)
