"""Records what passes into and out of a Flax module's layers, and the gradients that come back.

Layers run inside `jit`, `checkpoint` and `scan`, from which only a callback can bring a value out. Each returns a
factor that the program goes on with, so they run in the layers' order. They are `pure_callback`s, since `checkpoint`
refuses any other that has a result; one that JAX drops or merges leaves its layer uncompared.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from interop.parity.check import as_tensor
from interop.parity.modules import scales
from interop.parity.modules.trace import End, Site, Trace

# The others are how the blocks of `flax_modules` call their layers.
_METHODS = "__call__", "with_residual", "with_statistics", "mix"
_SAMPLED = 1024


class _TapPoint(NamedTuple):
    """A tap in the traced program. In a loop it is reached many times."""

    number: int
    layer: str
    end: End


class _Reading(NamedTuple):
    value: np.ndarray
    factor: float
    expects_gradient: bool


class _Arrival(NamedTuple):
    """A gradient, and a sample of the value that it belongs to."""

    sample: np.ndarray
    gradient: np.ndarray


class Taps:
    """`targets` holds, for some layers, the size that their outputs are scaled to. Changing it compiles nothing."""

    def __init__(self) -> None:
        self.targets: Mapping[str, float] = {}
        self._numbers = itertools.count()
        self._running: set[str] = set()
        self._records: dict[_TapPoint, list[_Reading]] = collections.defaultdict(list)
        self._gradients: dict[_TapPoint, list[_Arrival]] = collections.defaultdict(list)

    def attach(self, path: str, layer: nnx.Module) -> None:
        """Gives `layer` a subclass of its own. Unlike an attribute, it survives transforms and misses their caches."""
        kind: Any = type(layer)
        methods = {name: self._tapped(path, name, getattr(kind, name)) for name in _METHODS if hasattr(kind, name)}
        is_pytree = not jax.tree_util.all_leaves([layer])
        subclass = type(kind)(kind.__name__, (kind,), {"__module__": kind.__module__, **methods}, pytree=is_pytree)
        object.__setattr__(layer, "__class__", subclass)

    def collect(self, backward: Callable[[], Any]) -> tuple[Trace, Any]:
        """Runs the backward pass, after a forward pass that has finished. Gives what both recorded, and its result."""
        records, self._records = self._records, collections.defaultdict(list)
        result = jax.block_until_ready(backward())
        trace, calls = Trace(), collections.Counter[tuple[str, End]]()
        for place in sorted(records):
            gradients = _by_reading(records[place], self._gradients[place])
            for index, (value, factor, expects_gradient) in enumerate(records[place]):
                site = Site(place.layer, place.end, calls[place.layer, place.end])
                calls[place.layer, place.end] += 1
                trace.values[site], trace.factors[site] = as_tensor(value), factor
                if expects_gradient:
                    trace.gradients[site] = as_tensor(gradients.get(index, np.zeros_like(value)))
        # What is left are values that the backward pass computed again.
        self._records.clear()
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
                seen = self._tap(self._new_place(path, "input"), x)
                args = tuple(seen if arg is x else arg for arg in args)
                kwargs = {key: seen if arg is x else arg for key, arg in kwargs.items()}
            self._running.add(path)
            try:
                result = method(layer, *args, **kwargs)
            finally:
                self._running.discard(path)
            leaves, structure = jax.tree.flatten(result)
            if (y := _first_float(leaves)) is None:
                return result
            seen = y
            if adds_residual:
                # What is normalised is the sum. Its gradient is that of the residual stream too, and so not recorded.
                seen *= self._record(self._new_place(path, "input"), leaves[-1], False).astype(y.dtype)
            seen = self._tap(self._new_place(path, "output"), seen)
            return jax.tree.unflatten(structure, [seen if leaf is y else leaf for leaf in leaves])

        return tapped

    def _new_place(self, path: str, end: End) -> _TapPoint:
        return _TapPoint(next(self._numbers), path, end)

    def _tap(self, place: _TapPoint, x: jax.Array) -> jax.Array:
        def keep(value: np.ndarray, gradient: np.ndarray) -> float:
            self._gradients[place].append(_Arrival(_sample(value), gradient))
            return 1.0

        def forward(x: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            factor = self._record(place, x, True)
            return x * factor, (jax.lax.stop_gradient(x), factor)

        def backward(residuals: tuple[jax.Array, jax.Array], gradient: jax.Array) -> tuple[jax.Array]:
            x, factor = residuals
            return (gradient * (factor * _ask_host(keep, x, gradient)),)

        # JAX takes this first route for a value that depends on nothing that is differentiated.
        tap = jax.custom_vjp(lambda x: x * self._record(place, x, False))
        tap.defvjp(forward, backward)
        return tap(x)

    def _record(self, place: _TapPoint, x: jax.Array, expects_gradient: bool) -> jax.Array:
        largest = 2.0 ** (jnp.finfo(x.dtype).maxexp - 1)

        def keep(value: np.ndarray) -> float:
            target = self.targets.get(place.layer) if place.end == "output" else None
            size = np.sqrt(np.mean(np.square(value.astype(np.float64))))
            factor = min(scales.factor(size, target), largest)
            self._records[place].append(_Reading(value, factor, expects_gradient))
            return factor

        return _ask_host(keep, jax.lax.stop_gradient(x))


def _by_reading(readings: list[_Reading], arrivals: list[_Arrival]) -> dict[int, np.ndarray]:
    """Gradients that no later one depends on arrive in any order, so each goes to the reading nearest its value.

    A recomputed value may round differently. Of equal readings, the last gets the first gradient.
    """
    waiting = {index: _sample(each.value) for index, each in enumerate(readings) if each.expects_gradient}
    gradients = {}
    for sample, gradient in arrivals[: len(waiting)]:
        distances = {index: np.abs(other - sample).sum() for index, other in reversed(waiting.items())}
        nearest = min(distances, key=distances.__getitem__)
        gradients[nearest] = gradient
        del waiting[nearest]
    return gradients


def _sample(value: np.ndarray) -> np.ndarray:
    spread = value.flat[:: max(1, value.size // _SAMPLED)]
    return np.nan_to_num(spread.astype(np.float64), posinf=0, neginf=0)


def _ask_host(fn: Callable[..., float], *arrays: jax.Array) -> jax.Array:
    scalar = jax.ShapeDtypeStruct((), arrays[0].dtype)
    return jax.pure_callback(
        lambda *arrays: np.asarray(fn(*map(np.array, arrays)), scalar.dtype), scalar, *arrays, vmap_method="sequential"
    )


def _first_float(leaves: list[Any]) -> jax.Array | None:
    arrays = (leaf for leaf in leaves if isinstance(leaf, jax.Array) and leaf.size)
    return next((array for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)), None)
