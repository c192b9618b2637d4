"""One value for all that a linear layer multiplies by and adds."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.dispatch import Implementation
from pallas_kernels.ops.checks import float_array, require_choice, require_shape
from pallas_kernels.ops.fp8.matmuls import Fp8Kernel
from pallas_kernels.ops.linear.adapters import LowRank
from pallas_kernels.ops.linear.quantized import Quantized
from pallas_kernels.sharding import run_on_trees

KernelLayout = Literal["IO", "OI"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weight:
    """`x @ base + (x @ lora.a) @ lora.b + bias`. Its leaves are arrays, or whatever stands for each of them.

    Attributes:
      base: `[in, out]`, or `[experts, in, out]`; the reverse for the layout "OI". An array, or `Quantized`.
      lora: `Adapters` as callers give them, and a `LowRank` once `on_tokens` has been called, or for experts.
    """

    base: Any
    bias: Any = None
    lora: Any = None
    layout: KernelLayout = dataclasses.field(default="IO", metadata={"static": True})

    @property
    def features_out(self) -> int:
        return self.lora.b.shape[-1] if self.base is None else self.base.shape[self.layout.index("O") - 2]

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.base, Quantized)

    @property
    def T(self) -> "Weight":
        """The weight that takes a cotangent back to the input."""
        return Weight(self.base, None, self.lora and self.lora.T, "OI" if self.layout == "IO" else "IO")

    def for_rule(self, x: jax.Array) -> "Weight":
        """With its arrays in the shapes that `dims` describes."""
        return dataclasses.replace(self, lora=self.lora and self.lora.stacked(x.ndim - 1))

    def on_tokens(self, token_shape: tuple[int, ...], padding: int = 0) -> "Weight":
        """For one device's tokens as the rows of a matrix, which `padding` more follow."""
        return dataclasses.replace(self, lora=self.lora and LowRank.of(self.lora, token_shape, padding))

    def rounded(self, dtype: DTypeLike, fp8: Implementation | None = None) -> "Weight":
        """With the base as the matmuls take it: in `dtype`, or quantised by the implementation `fp8`."""
        if not fp8:
            return dataclasses.replace(self, base=self.base.astype(dtype))
        base = self.base.in_fp8(fp8, dtype) if self.is_quantized else Fp8Kernel.of(fp8, self.base)
        return dataclasses.replace(self, base=base)

    def dims(self, features_in: str, features_out: str, *, is_last: bool = False, experts: str = "") -> "Weight":
        """Each array's entry in a sharding rule. The last layer's bias is added after any sum over devices."""
        base = self.base is not None and " ".join((experts, *kernel_shape(features_in, features_out, self.layout)))
        a, b = f"{experts or '_'} {features_in} _", f"{experts or '_'} _ {features_out}"
        return Weight(
            self.base.dims(f"{experts} {features_out}") if self.is_quantized else base or None,
            None if self.bias is None else "+" * is_last + f"{experts} {features_out}",
            self.lora and type(self.lora)(a, b, None if self.lora[2] is None else "..."),
            self.layout,
        )


def in_turn[Weights: Sequence[Weight], T](weights: Weights, operand: T, *, always: bool = False) -> tuple[Weights, T]:
    """Holds quantised `weights` back until `operand` is there. XLA could otherwise widen them early, and keep that."""
    is_held = always or any(weight.is_quantized for weight in weights)
    return lax.optimization_barrier((weights, operand)) if is_held else (weights, operand)


def kernel_shape[T](features_in: T, features_out: T, layout: KernelLayout) -> tuple[T, T]:
    return (features_in, features_out) if layout == "IO" else (features_out, features_in)


def checked_features(name: str, value: ArrayLike) -> jax.Array:
    array = float_array(name, value)
    if array.ndim == 0:
        raise ValueError(f"{name} has shape (); it must be [..., features].")
    return array


def checked_weight(
    prefix: str, kernel: ArrayLike, bias: ArrayLike | None, features_in: int, layout: KernelLayout
) -> Weight:
    """From the arguments `{prefix}kernel` and `{prefix}bias`."""
    require_choice("kernel_layout", layout, ("IO", "OI"))
    kernel = float_array(f"{prefix}kernel", kernel)
    if kernel.ndim != 2 or kernel.shape[layout.index("I")] != features_in:
        wanted = f"({features_in}, out)" if layout == "IO" else f"(out, {features_in})"
        raise ValueError(
            f"{prefix}kernel has shape {kernel.shape}; its input has {features_in} features, so it must be {wanted}. "
            f"kernel_layout is {layout!r}: 'IO' is Flax's order, [in, out], and 'OI' is PyTorch's."
        )
    if bias is not None:
        bias, features_out = float_array(f"{prefix}bias", bias), kernel.shape[layout.index("O")]
        require_shape(f"{prefix}bias", bias, (features_out,), f"one value for each output of {prefix}kernel")
    return Weight(kernel, bias, None, layout)


def run_with_weights(
    op: str, local: Callable[..., jax.Array], x: jax.Array, weights: Sequence[Weight], features: str, **options: Any
) -> jax.Array:
    """`run_on_shards` of `local(x, *weights)`. `features` names each weight's input and output, as in "h f, f o"."""
    pairs = [pair.split() for pair in features.split(",")]
    weights = [each.for_rule(x) for each in weights]
    dims = [each.dims(*pair, is_last=pair is pairs[-1]) for each, pair in zip(weights, pairs, strict=True)]
    if any(weight.is_quantized for weight in weights):
        options["whole"] = features.replace(",", "")
    return run_on_trees(op, local, (x, *weights), (f"... {pairs[0][0]}", *dims), f"... {pairs[-1][1]}", **options)
