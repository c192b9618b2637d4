"""SwiGLU, GeGLU and squared ReLU."""

import functools
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels import activations, dispatch
from pallas_kernels.activations import Activation
from pallas_kernels.dispatch import Implementation
from pallas_kernels.mosaic.rows import elementwise, merging_vmap
from pallas_kernels.ops import checks
from pallas_kernels.ops.precision import common_dtype
from pallas_kernels.ops.wanted import Wanted, unless_zero, values_of
from pallas_kernels.sharding import run_on_shards
from pallas_kernels.varying import vary_together

type _Result = Literal["dgate", "dup", "h"]


def swiglu(gate: ArrayLike, up: ArrayLike, *, implementation: Implementation | None = None) -> jax.Array:
    """`silu(gate) * up`, computed in float32 and rounded once. Only the inputs are saved for the backward pass.

    Args:
      gate: The activated operand, of any shape.
      up: The other operand, of the same shape.
      implementation: "mosaic", "portable", "xla", or None for the kernel wherever it can run.
    """
    return _gated("swiglu", "silu", gate, up, implementation)


def geglu(
    gate: ArrayLike, up: ArrayLike, *, approximate: bool = True, implementation: Implementation | None = None
) -> jax.Array:
    """`gelu(gate) * up`, computed in float32 and rounded once. Only the inputs are saved for the backward pass.

    Args:
      gate: The activated operand, of any shape.
      up: The other operand, of the same shape.
      approximate: Use the tanh form, as Gemma does. False uses the error function.
      implementation: "mosaic", "portable", "xla", or None for the kernel wherever it can run.
    """
    # PyTorch's approximate="none" would otherwise count as true.
    checks.require_choice("approximate", approximate, (True, False))
    return _gated("geglu", "gelu_tanh" if approximate else "gelu_exact", gate, up, implementation)


def relu2(x: ArrayLike, *, implementation: Implementation | None = None) -> jax.Array:
    """`max(x, 0) ** 2`, computed in float32. Only `x` is saved for the backward pass."""
    x, op = checks.float_array("x", x), "relu2"
    return run_on_shards(op, _local, "... -> ...", x, op=op, activation="relu2", implementation=implementation)


def product(activation: Activation, implementation: Implementation, gate: jax.Array, up: jax.Array | None) -> jax.Array:
    """f(gate) * up on local arrays, for ops that bring their own derivative."""
    dtype = gate.dtype if up is None else common_dtype(gate.dtype, up.dtype)
    return _one_pass(activation, implementation, (("h", dtype),), False, _present(gate=gate, up=up))[0]


def gradients_and_product(
    activation: Activation,
    implementation: Implementation,
    gate: jax.Array,
    up: jax.Array,
    dh: jax.Array,
    *,
    overwrite: bool = False,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """(dgate, dup, h) in one pass over local arrays, with the dtypes of (gate, up, dh).

    With `overwrite` the results take over the buffers of (gate, up, dh). XLA first copies any that is still needed.
    """
    results = ("dgate", gate.dtype), ("dup", up.dtype), ("h", dh.dtype)
    dgate, dup, h = _one_pass(activation, implementation, results, overwrite, {"gate": gate, "up": up, "dh": dh})
    return dgate, dup, h


def _gated(
    op: str, activation: Activation, gate: ArrayLike, up: ArrayLike, implementation: Implementation | None
) -> jax.Array:
    gate, up = checks.float_array("gate", gate), checks.float_array("up", up)
    checks.require_shape("up", up, gate.shape, "the shape of gate")
    rule = "..., ... -> ..."
    return run_on_shards(op, _local, rule, gate, up, op=op, activation=activation, implementation=implementation)


def _local(
    gate: jax.Array,
    up: jax.Array | None = None,
    *,
    op: str,
    activation: Activation,
    implementation: Implementation | None,
) -> jax.Array:
    chosen = dispatch.choose(op, implementation, gate, up, obstacle=elementwise.obstacle(gate.size))
    return _activate(activation, chosen, *vary_together((gate, up)))


def _forward(activation: Activation, implementation: Implementation, *primals: CustomVJPPrimal | None) -> tuple:
    inputs = values_of(primals)
    return _activate(activation, implementation, *inputs), (inputs, Wanted.of(primals))


def _backward(activation: Activation, implementation: Implementation, residuals: tuple, dh: jax.Array) -> tuple:
    (gate, up), wanted = residuals
    results = {name: dtype for name, dtype in zip(("dgate", "dup"), wanted.dtypes, strict=True) if dtype is not None}
    if unless_zero(dh) is None or not results:
        return None, None
    # dup does not depend on up, so it need not be read.
    operands = _present(gate=gate, up=up if "dgate" in results else None, dh=dh)
    gradients = _one_pass(activation, implementation, tuple(results.items()), False, operands)
    by_name = dict(zip(results, gradients, strict=True))
    return by_name.get("dgate"), by_name.get("dup")


_activate = jax.custom_vjp(product, nondiff_argnums=(0, 1))
_activate.defvjp(_forward, _backward, symbolic_zeros=True)


def _present(**operands: jax.Array | None) -> dict[str, jax.Array]:
    return {name: operand for name, operand in operands.items() if operand is not None}


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _one_pass(
    activation: Activation,
    implementation: Implementation,
    results: tuple[tuple[_Result, DTypeLike], ...],
    overwrite: bool,
    operands: dict[str, jax.Array],
) -> Sequence[jax.Array]:
    """The named `results` in their dtypes, from "gate" and whichever of "up" and "dh" are given. The others are 1."""
    names = [name for name in ("gate", "up", "dh") if name in operands]
    arrays, dtypes = [operands[name] for name in names], [dtype for _, dtype in results]

    def formula(*values: jax.Array) -> list[jax.Array]:
        given = dict(zip(names, values, strict=True))
        dgate, dup, h = activations.gated_gradients(activation, values[0], given.get("up", 1.0), given.get("dh", 1.0))
        return [{"dgate": dgate, "dup": dup, "h": h}[name] for name, _ in results]

    if implementation == "xla" or not arrays[0].size:
        exact = formula(*(array.astype(jnp.float32) for array in arrays))
        return [result.astype(dtype) for result, dtype in zip(exact, dtypes, strict=True)]
    name = f"{activation}_backward" if "dh" in operands else activation
    run = merging_vmap(lambda flat, _: elementwise.apply(name, formula, flat, dtypes, overwrite=overwrite))
    return [result.reshape(arrays[0].shape) for result in run([array.ravel() for array in arrays], None)]
