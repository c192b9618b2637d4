"""Finds out, by running a small copy, whether somebody's module is a gated MLP that the fused op reproduces."""

import contextlib
import inspect
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend import core

import pallas_kernels
from flax_modules.acceleration import obstacles
from flax_modules.acceleration.obstacles import NotReproducibleError, ProjectionNames
from flax_modules.layers import arguments
from flax_modules.layers.mlp import GATED_ACTIVATIONS, PLAIN_ACTIVATIONS, GatedActivation

# The two GELUs differ by about ten times this.
_TOLERANCE = 2e-5


def gated_activation(module: nnx.Module, names: ProjectionNames) -> GatedActivation:
    """The activation with which the fused op computes what `module` does."""
    obstacles.require_plain_mlp(module, names)
    obstacles.named_scopes(type(module).__call__)
    if len(inspect.signature(module.__call__).parameters) != 1:
        raise NotReproducibleError("its call takes more than the input")
    # Callers may be under jit, with abstract parameters; the copy's are concrete.
    with jax.ensure_compile_time_eval(), jax.default_matmul_precision("highest"):
        copy, x = _small_copy(module, names)
        expected = _trial(copy, x)
        gate, up, down = (getattr(copy, name) for name in names)
        for activation in GATED_ACTIVATIONS:
            if _agree(fused_call(x, gate, up, down, activation, "xla"), expected):
                break
        else:
            formula = f"{names[2]}(f({names[0]}(x)) * {names[1]}(x))"
            raise NotReproducibleError(f"it does not compute {formula} with f one of {', '.join(GATED_ACTIVATIONS)}")
        for set_mode in (copy.eval, copy.train):
            set_mode()
            if not _agree(_trial(copy, x), expected):
                raise NotReproducibleError("it computes something else in training than in evaluation")
        _require_same_gradients(copy, names, activation, x)
    _require_only_arithmetic(copy, x)
    _require_same_dtypes(module, copy, names, x)
    return activation


def fused_call(
    x: jax.Array,
    gate: nnx.Linear,
    up: nnx.Linear,
    down: nnx.Linear,
    activation: GatedActivation,
    implementation: pallas_kernels.Implementation | None,
) -> jax.Array:
    gate_bias, up_bias, down_bias = (None if layer.bias is None else layer.bias[...] for layer in (gate, up, down))
    return pallas_kernels.gated_mlp(
        x,
        gate.kernel[...],
        up.kernel[...],
        down.kernel[...],
        gate_bias=gate_bias,
        up_bias=up_bias,
        down_bias=down_bias,
        activation=activation,
        implementation=implementation,
    )


def _small_copy(module: nnx.Module, names: ProjectionNames) -> tuple[nnx.Module, jax.Array]:
    """A float32 copy with few intermediate features and random weights, and an input for it."""
    copy, random = nnx.clone(module), np.random.default_rng(0)
    devices = max(1, jax.sharding.get_abstract_mesh().size)
    width, hidden = math.lcm(16, devices), getattr(copy, names[0]).in_features

    def normal(*shape: int, scale: float | np.ndarray = 1.0) -> jax.Array:
        return jnp.asarray((random.standard_normal(shape) * scale).astype(np.float32))

    shapes = (hidden, width), (hidden, width), (width, getattr(copy, names[2]).out_features)
    for name, (inputs, outputs) in zip(names, shapes, strict=True):
        layer = getattr(copy, name)
        layer.dtype = None
        layer.kernel = nnx.Param(normal(inputs, outputs, scale=inputs**-0.5))
        if layer.bias is not None:
            layer.bias = nnx.Param(normal(outputs))
    # Large tokens reveal clamps, and tokens near 1 tell the activations apart.
    return copy, normal(devices, 8, hidden, scale=np.array([0.5, 1, 1, 1, 2, 8, 64, 1024])[:, None])


@contextlib.contextmanager
def _skipping_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise NotReproducibleError(f"a trial call raised {type(error).__name__}: {error}") from error


def _trial(copy: Any, x: jax.Array) -> jax.Array:
    before = set(vars(copy))
    with _skipping_on_error():
        y = copy(x)
    if added := set(vars(copy)) - before:
        raise NotReproducibleError(f"its call stores {min(added)!r}")
    if not isinstance(y, jax.Array):
        raise NotReproducibleError(f"its call returns a {type(y).__name__}, not an array")
    return y


def _require_same_gradients(
    copy: nnx.Module, names: ProjectionNames, activation: GatedActivation, x: jax.Array
) -> None:
    """Equal values do not rule out a `stop_gradient`, or a derivative of the module's own."""
    graph, state = nnx.split(copy)

    def gradients(call: Callable[[Any, jax.Array], jax.Array]) -> list[jax.Array]:
        # Large tokens would drown the others in the weights' gradients.
        y, pullback = jax.vjp(lambda state, x: call(nnx.merge(graph, state), x), state, jnp.tanh(x))
        return [leaf.ravel() for leaf in jax.tree.leaves(pullback(y))]

    def formula(copy: nnx.Module, x: jax.Array) -> jax.Array:
        gate, up, down = (getattr(copy, name) for name in names)
        return down(PLAIN_ACTIVATIONS[activation](gate(x)) * up(x))

    with _skipping_on_error():
        ours, theirs = gradients(formula), gradients(operator.call)
    if not all(map(_agree, ours, theirs)):
        raise NotReproducibleError("its gradients are not those of its formula")


def _require_only_arithmetic(copy: nnx.Module, x: jax.Array) -> None:
    """Equal numbers do not rule out what the caller relies on for memory, accuracy or reports."""
    graph, state = nnx.split(copy)
    with _skipping_on_error(), jax.default_matmul_precision(None):
        pending = [jax.make_jaxpr(lambda state, x: nnx.merge(graph, state)(x))(state, x).jaxpr]
    for jaxpr in pending:
        pending.extend(core.subjaxprs(jaxpr))
        for equation in jaxpr.eqns:
            if equation.primitive in (core.primitives.remat_p, core.primitives.name_p):
                raise NotReproducibleError("its call uses jax.checkpoint, or names values for it")
            if equation.effects:
                raise NotReproducibleError(f"its call has a side effect, in {equation.primitive}")
            if equation.params.get("precision") is not None:
                raise NotReproducibleError("its call sets the precision of a product")


def _require_same_dtypes(module: nnx.Module, copy: Any, names: ProjectionNames, x: jax.Array) -> None:
    """A float32 trial hides casts, so trace the copy in the module's own dtypes."""
    for name in names:
        layer, original = getattr(copy, name), getattr(module, name)
        layer.dtype = original.dtype
        for attribute in ("kernel", "bias"):
            if (param := getattr(layer, attribute)) is not None:
                param.set_value(param[...].astype(getattr(original, attribute).dtype))
    (graph, state), gate = nnx.split(copy), getattr(copy, names[0])
    for dtype in ("float32", "bfloat16", "float16"):
        with _skipping_on_error(), jax.numpy_dtype_promotion("standard"):
            given = x.astype(dtype)
            ours = arguments.activations(given, gate.dtype, gate.kernel[...]).dtype
            theirs = jax.eval_shape(lambda state, x: nnx.merge(graph, state)(x), state, given).dtype
        if ours != theirs:
            raise NotReproducibleError(f"it returns {theirs} for {dtype} input, where its layers give {ours}")


def _agree(ours: jax.Array, theirs: jax.Array) -> bool:
    """Whether each row of the two is the same, up to rounding."""
    if ours.shape != theirs.shape:
        return False
    actual, expected = np.asarray(ours), np.asarray(theirs)
    return bool(np.all(np.linalg.norm(actual - expected, axis=-1) <= _TOLERANCE * np.linalg.norm(actual, axis=-1)))
