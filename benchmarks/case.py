"""What a benchmark case declares. Declaring one allocates, traces and imports nothing."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

# The contender that a case's targets apply to.
OURS = "ours"
LIGER_AT_ITS_BEST = "Liger, `chunk_mem_const=8`"


@dataclasses.dataclass(frozen=True)
class Jax:
    """A JAX function of the case's inputs. It is jitted here.

    Attributes:
      fn: The timed function.
      arrange: Turns the case's inputs into the tuple of `fn`'s arguments, outside the timing.
      scale: Multiplies the measured time, for a floor that runs a known fraction of the work.
      checked: Whether `fn` computes what the reference does. Floors are never checked.
      compiler_options: XLA's, for this function alone.
      updates: `fn` returns so many of its first arguments before its results. They are donated, and used again.
    """

    fn: Callable[..., Any]
    arrange: Callable[..., Sequence[Any]] | None = None
    scale: float = 1.0
    checked: bool = True
    compiler_options: dict[str, Any] | None = None
    updates: int = 0


@dataclasses.dataclass(frozen=True)
class Torch:
    """A PyTorch function of its own copies of the case's inputs, which it may overwrite.

    Attributes:
      build: Imports what it needs and returns the timed function. An ImportError means "not installed".
      arrange: As for `Jax`: a JAX function, applied before the arrays become tensors.
      wall_clock: Count the host's time too. By default a short call is charged only for its kernels.
      checked: Whether the function computes what the reference does.
      rehearse: Runs the same compiled code in little memory, so that `--jobs` can compile it in another process.
      borrows: Reads JAX's own arrays, where copies would not fit. `arrange` then gets tensors, and gives views.
    """

    build: Callable[[], Callable[..., Any]]
    arrange: Callable[..., Sequence[Any]] | None = None
    wall_clock: bool = False
    checked: bool = True
    rehearse: Callable[[], None] | None = None
    borrows: bool = False


@dataclasses.dataclass(frozen=True)
class Traffic:
    """The floor of a memory-bound op: this many bytes read or written, at the speed of a large copy."""

    nbytes: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case:
    """One row of a table.

    Attributes:
      name: What patterns match, such as "llama3".
      title: The row's label, such as "Llama 3 8B".
      shape: The sizes, in words.
      inputs: Makes the tuple of arguments (pytrees of arrays) from a random key.
      jit_inputs: Whether `inputs` is one program. That of a model's hundreds of weights takes minutes to compile.
      floor: What the times are divided by. With a contender's label, or None, the tables show plain times.
      contenders: By column label. The targets apply to the one called "ours".
      reference: What results are compared with, leaf by leaf: a function, a `Jax` contender's label, or "floor".
      sample: Picks what to compare from a contender's leaves, where a whole second set would not fit in memory.
        A reference function then returns only that.
      tolerance: The largest relative L2 error that a result may have.
      target: The most time over the floor that "ours" should take.
      target_ms: The most time that "ours" should take on an H100.
      target_scratch_mib: The most scratch memory that "ours" should take.
      target_scratch_over_floor: The same, over the scratch memory of the contender that `floor` names.
      rivals: Contenders so close to "ours" that they need windows as long as those of a target.
      held: Whether to time each contender beside held SMs too.
      target_held: The most that "ours" should slow down beside 4 and beside 16 of them.
      fills_the_card: Whether JAX needs PyTorch's share of the memory too, so that the case runs only without peers.
      headline: Whether the case belongs in the plot of ops.
    """

    name: str
    title: str
    shape: str
    inputs: Callable[[jax.Array], Sequence[Any]]
    jit_inputs: bool = True
    floor: Jax | Torch | Traffic | str | None
    contenders: Mapping[str, Jax | Torch]
    reference: Jax | str
    sample: Callable[[list[jax.Array]], Sequence[jax.Array]] | None = None
    tolerance: float = 2e-2
    target: float | None = None
    target_ms: float | None = None
    target_scratch_mib: float | None = None
    target_scratch_over_floor: float | None = None
    rivals: tuple[str, ...] = ()
    held: bool = False
    target_held: tuple[float, float] | None = None
    fills_the_card: bool = False
    headline: bool = False


def normal(key: jax.Array, shape: Sequence[int], dtype: DTypeLike = jnp.bfloat16, scale: float = 1.0) -> jax.Array:
    return (jax.random.normal(key, shape, jnp.float32) * scale).astype(dtype)


def forward_backward(fn: Callable[..., Any], wrt: Sequence[int], *, cotangent: bool = True) -> Callable[..., Any]:
    """A training step: `(*args, cotangent) -> (fn(*args), gradients of the args numbered in wrt)`.

    With `cotangent=False`, `fn` is a scalar loss and the step takes `*args` alone.
    """
    if not cotangent:
        return jax.value_and_grad(fn, argnums=tuple(wrt))

    def step(*inputs: Any) -> Any:
        *args, output_gradient = inputs

        def of_differentiated(*chosen: Any) -> Any:
            replaced = dict(zip(wrt, chosen, strict=True))
            return fn(*(replaced.get(index, arg) for index, arg in enumerate(args)))

        output, pullback = jax.vjp(of_differentiated, *(args[index] for index in wrt))
        # In a model other layers run between the two passes, so XLA must not fuse them.
        output, pullback, output_gradient = jax.lax.optimization_barrier((output, pullback, output_gradient))
        return output, pullback(output_gradient)

    return step


def torch_forward_backward(fn: Callable[..., Any], wrt: Sequence[int], *, cotangent: bool = True) -> Callable[..., Any]:
    """`forward_backward` for a PyTorch function of tensors. Call it inside `Torch.build`."""
    import torch

    def step(*inputs: Any) -> Any:
        args = list(inputs[:-1] if cotangent else inputs)
        for index in wrt:
            args[index] = args[index].detach().requires_grad_()
        output = fn(*args)
        return output, torch.autograd.grad(output, [args[index] for index in wrt], inputs[-1] if cotangent else None)

    return step
