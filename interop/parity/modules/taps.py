"""Records what passes into and out of a Flax module's layers, and the gradients that come back.

Layers run inside `jit`, `checkpoint` and `scan`, from which only a callback can bring a value out.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from interop.parity.check import as_tensor
from interop.parity.modules import scales
from interop.parity.modules.trace import End, Site, Trace

# The last two are how the layers of `flax_modules` are called for a second result.
_METHODS = "__call__", "with_residual", "with_statistics"

# A place in the traced program: its number, and its layer and end. In a loop it is reached many times.
type _Place = tuple[int, str, End]


class Taps:
    """`targets` holds, for some layers, the size that their outputs are scaled to. Changing it compiles nothing."""

    def __init__(self) -> None:
        self.targets: Mapping[str, float] = {}
        self._numbers = itertools.count()
        self._running: set[str] = set()
        self._without_gradient: set[_Place] = set()
        self._values: dict[_Place, list[tuple[np.ndarray, float]]] = collections.defaultdict(list)
        self._gradients: dict[_Place, list[np.ndarray]] = collections.defaultdict(list)

    def attach(self, path: str, layer: nnx.Module) -> None:
        """Gives `layer` a subclass of its own. Unlike an attribute, that survives transforms and misses their caches."""
        kind: Any = type(layer)
        methods = {name: self._tapped(path, name, getattr(kind, name)) for name in _METHODS if hasattr(kind, name)}
        is_pytree = not jax.tree_util.all_leaves([layer])
        subclass = type(kind)(kind.__name__, (kind,), {"__module__": kind.__module__, **methods}, pytree=is_pytree)
        object.__setattr__(layer, "__class__", subclass)

    def collect(self, backward: Callable[[], Any]) -> tuple[Trace, Any]:
        """Runs the backward pass of the forward pass that is under way. Gives what both recorded, and its result."""
        jax.effects_barrier()
        values, self._values = self._values, collections.defaultdict(list)
        result = jax.block_until_ready(backward())
        jax.effects_barrier()
        trace, calls = Trace(), collections.Counter[tuple[str, End]]()
        for place in sorted(values):
            _, layer, end = place
            for value, factor in values[place]:
                site = Site(layer, end, calls[layer, end])
                calls[layer, end] += 1
                trace.values[site], trace.factors[site] = as_tensor(value), factor
                if place not in self._without_gradient:
                    arrived = self._gradients[place]
                    trace.gradients[site] = as_tensor(arrived.pop() if arrived else np.zeros_like(value))
        # These are values that the backward pass computed again.
        self._values.clear()
        self._gradients.clear()
        return trace, result

    def _tapped(self, path: str, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def tapped(layer: nnx.Module, *args: Any, **kwargs: Any) -> Any:
            # Inside `shard_map` there are only shards to see.
            if path in self._running or jax.sharding.get_abstract_mesh().manual_axes:
                return method(layer, *args, **kwargs)
            adds_residual = name == "with_residual"
            if not adds_residual and (x := _first_float([*args, *kwargs.values()])) is not None:
                seen = self._tap(path, "input", x)
                args = tuple(seen if arg is x else arg for arg in args)
                kwargs = {key: seen if arg is x else arg for key, arg in kwargs.items()}
            self._running.add(path)
            try:
                result = method(layer, *args, **kwargs)
            finally:
                self._running.discard(path)
            leaves, structure = jax.tree.flatten(result)
            if adds_residual:
                # What is normalised is the sum. Its gradient is that of the residual stream too, and so not recorded.
                place: _Place = next(self._numbers), path, "input"
                self._without_gradient.add(place)
                self._record(place, leaves[-1], 1.0)
            if (y := _first_float(leaves)) is None:
                return result
            seen = self._tap(path, "output", y)
            return structure.unflatten(seen if leaf is y else leaf for leaf in leaves)

        return tapped

    def _tap(self, path: str, end: End, x: jax.Array) -> jax.Array:
        place = next(self._numbers), path, end
        factor = self._factor(path, x) if end == "output" else jnp.ones((), x.dtype)
        self._record(place, x, factor)

        def keep(gradient: jax.Array) -> None:
            self._gradients[place].append(np.array(gradient))

        def backward(_: None, gradient: jax.Array) -> tuple[jax.Array]:
            jax.debug.callback(keep, gradient)
            return (gradient,)

        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), backward)
        return identity(x * factor)

    def _record(self, place: _Place, x: jax.Array, factor: Any) -> None:
        def keep(value: jax.Array, factor: jax.Array) -> None:
            self._values[place].append((np.array(value), float(np.asarray(factor))))

        jax.debug.callback(keep, jax.lax.stop_gradient(x), factor)

    def _factor(self, path: str, y: jax.Array) -> jax.Array:
        largest = 2.0 ** (jnp.finfo(y.dtype).maxexp - 1)

        def choose(size: jax.Array) -> np.ndarray:
            factor = scales.factor(float(np.asarray(size)), self.targets.get(path))
            return np.asarray(min(factor, largest), np.float32)

        size = jnp.sqrt(jnp.mean(jnp.square(jax.lax.stop_gradient(y).astype(jnp.float32))))
        scalar = jax.ShapeDtypeStruct((), jnp.float32)
        return jax.pure_callback(choose, scalar, size, vmap_method="sequential").astype(y.dtype)


def _first_float(leaves: list[Any]) -> jax.Array | None:
    arrays = (leaf for leaf in leaves if isinstance(leaf, jax.Array) and leaf.size)
    return next((array for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)), None)
