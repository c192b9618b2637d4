"""The JAX side of a bridged function: its forward and backward programs, on flat lists of arrays."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad

from interop.bridge import exchange, residuals


@dataclasses.dataclass(frozen=True)
class Call:
    """All of a call but its tensors' values. Equal calls on equal shapes share their compiled programs."""

    structure: Any
    # Position, type and value of each leaf that is no tensor. The type keeps 1, 1.0 and True apart.
    constants: tuple[tuple[int, type, Any], ...]
    needs_gradient: tuple[bool, ...]

    def apply(self, fn: Callable[..., Any], arrays: Sequence[jax.Array]) -> Any:
        leaves = list(arrays)
        for position, _, value in self.constants:
            leaves.insert(position, value)
        args, kwargs = self.structure.unflatten(leaves)
        return fn(*args, **kwargs)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """What tracing a call found out. `jit` hands back the same plan each time that it reuses the trace."""

    output_structure: Any
    # Positions, among the inputs, outputs and residual buffers, of the values that `backward` reads.
    saved: tuple[int, ...] = ()
    # (saved arrays, a cotangent or None for each output) -> a gradient for each input that needs one
    backward: Callable[..., list[jax.Array]] | None = None


def forward_program(fn: Callable[..., Any]) -> Callable[..., tuple[Plan, list[jax.Array], list[jax.Array]]]:
    """A jitted `(call, arrays) -> (plan, outputs, residual buffers)`."""

    def forward(call: Call, arrays: list[jax.Array]) -> tuple[Plan, list[jax.Array], list[jax.Array]]:
        if any(call.needs_gradient):
            return _differentiate(fn, call, arrays)
        outputs, structure = _flatten_outputs(call.apply(fn, arrays))
        return Plan(structure), outputs, []

    forward.__name__ = getattr(fn, "__name__", "bridged")
    # The program waits for PyTorch's stream through its arguments, so none may be dropped.
    return jax.jit(forward, static_argnums=0, keep_unused=True)


def _flatten_outputs(result: Any) -> tuple[list[jax.Array], Any]:
    leaves, structure = jax.tree.flatten_with_path(result)
    outputs = [jnp.asarray(leaf) for _, leaf in leaves]
    for (path, _), output in zip(leaves, outputs, strict=True):
        exchange.check_exportable(output, f"output{jax.tree_util.keystr(path)}")
    return outputs, structure


def _is_inexact(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _differentiate(
    fn: Callable[..., Any], call: Call, arrays: list[jax.Array]
) -> tuple[Plan, list[jax.Array], list[jax.Array]]:
    output_structures = []

    def outputs_and_pullback(arrays: list[jax.Array]) -> tuple[list[jax.Array], Any]:
        def of_varied(*varied: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
            rest = iter(varied)
            merged = [next(rest) if needs else array for array, needs in zip(arrays, call.needs_gradient, strict=True)]
            outputs, structure = _flatten_outputs(call.apply(fn, merged))
            output_structures.append(structure)
            return [output for output in outputs if _is_inexact(output)], outputs

        varied = [array for array, needs in zip(arrays, call.needs_gradient, strict=True) if needs]
        _, pullback, outputs = jax.vjp(of_varied, *varied, has_aux=True)
        return outputs, pullback

    closed, (output_types, pullback_types) = jax.make_jaxpr(outputs_and_pullback, return_shape=True)(arrays)
    count = len(output_types)
    results = core.jaxpr_as_fun(closed)(*arrays)
    views, own = residuals.find_views(closed.jaxpr, count)
    saved = tuple(sorted({view.source for view in views}))
    pullback_structure = jax.tree.structure(pullback_types)

    # PyTorch has no dtype for random keys, so they are saved as their bits.
    buffers = [results[count + position] for position in own]
    key_kinds = {len(arrays) + count + i: jax.random.key_impl(b) for i, b in enumerate(buffers) if _is_key(b)}
    buffers = [jax.random.key_data(buffer) if _is_key(buffer) else buffer for buffer in buffers]

    def backward(saved_arrays: list[jax.Array], cotangents: list[jax.Array | None]) -> list[jax.Array]:
        sources = dict(zip(saved, saved_arrays, strict=True))
        sources |= {index: jax.random.wrap_key_data(sources[index], impl=kind) for index, kind in key_kinds.items()}
        pullback = jax.tree.unflatten(pullback_structure, [view.of(sources[view.source]) for view in views])
        # PyTorch's complex gradients are the conjugates of JAX's. On real arrays `conj` does nothing.
        # An unused output gets a symbolic zero, since a real one times an infinite derivative is NaN.
        given = [
            ad.Zero(jax.typeof(output)) if cotangent is None else cotangent.conj()
            for output, cotangent in zip(output_types, cotangents, strict=True)
            if _is_inexact(output)
        ]
        return [gradient.conj() for gradient in pullback(given)]

    return Plan(output_structures[0], saved, jax.jit(backward, keep_unused=True)), results[:count], buffers
