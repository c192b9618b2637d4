"""The two MLPs: a column layer and a row layer that share one `shard_map`, and so one sum over devices."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

import pallas_kernels
from flax_modules.layers import arguments
from flax_modules.layers import fp8 as fp8_option
from flax_modules.layers.fp8 import Fp8
from flax_modules.layers.kernels import promotes_as
from flax_modules.layers.linear import DEFAULT_BIAS_INIT, DEFAULT_KERNEL_INIT, Linear, MatmulOptions, placed_source
from flax_modules.layers.parameters import Initializer, Layer
from flax_modules.parallel.placement import AxisNames, axis_size, require_divisible
from flax_modules.parallel.region import Region
from pallas_kernels import Implementation
from pallas_kernels.internal import (
    GATED_ACTIVATIONS,
    GatedActivation,
    MlpOptions,
    MlpWeights,
    NormInput,
    Nvfp4Kernel,
    Quantization,
    Weight,
    require_activation,
    round_up,
    run_gated_mlp,
    run_tiled_gated_mlp,
)

PLAIN_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "relu2": pallas_kernels.relu2,
    "silu": jax.nn.silu,
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
}


class _LinearOptions(NamedTuple):
    """The arguments that an MLP passes to all of its `Linear`s."""

    use_bias: bool
    axis: str | None
    scatter_axis: int | None
    fsdp_axis: AxisNames | None
    data_axis: AxisNames | None
    lora_rank: int | None
    lora_alpha: float | None
    dtype: DTypeLike | None
    param_dtype: DTypeLike
    kernel_init: Initializer
    bias_init: Initializer
    fp8: Fp8
    quantize: Quantization | None
    implementation: Implementation | None
    rngs: nnx.Rngs


class _FeedForward(Layer):
    up_proj: Linear
    _columns: ClassVar[tuple[str, ...]]

    def _build(self, hidden_size: int, intermediate_size: int, reduce_output: bool, options: _LinearOptions) -> None:
        self.hidden_size = arguments.positive("hidden_size", hidden_size)
        self.intermediate_size = arguments.positive("intermediate_size", intermediate_size)
        self.reduce_output, self.dtype, self.param_dtype = reduce_output, options.dtype, options.param_dtype
        self.fp8, self.implementation = options.fp8, options.implementation
        require_divisible("intermediate_size", intermediate_size, options.axis)
        require_divisible("hidden_size", hidden_size, options.fsdp_axis)
        linear: Callable[..., Linear] = functools.partial(Linear, **options._asdict())
        for name in self._columns:
            setattr(self, name, linear(hidden_size, intermediate_size, parallel="column"))
        self.down_proj = linear(intermediate_size, hidden_size, parallel="row", reduce_output=reduce_output)

    def _run(
        self,
        fn: Callable[..., jax.Array],
        x: ArrayLike,
        adapter_ids: ArrayLike | None,
        reduce_output: bool | None,
        source: NormInput | None = None,
        residual: jax.Array | None = None,
        **options: Any,
    ) -> jax.Array:
        x = arguments.activations(x, self.dtype, promotes_as(self.up_proj._params()["weight"], self.param_dtype))
        region = Region(self.up_proj._placement, x, self.up_proj.kernel[...])
        down = self.down_proj._weight(region, x.dtype, adapter_ids)
        columns = (getattr(self, name)._weight(region, x.dtype, adapter_ids) for name in self._columns)
        source = placed_source(region, source, self.hidden_size)
        # Partial sums must not each hold the residual.
        is_fused = residual is not None and axis_size(region.mesh, region.axis) == 1
        y = region.run_and_sum(
            fn,
            region.features(x, self.hidden_size),
            (*columns, replace(down, bias=None)),
            region.features(residual, self.hidden_size) if residual is not None and is_fused else None,
            source,
            bias=down.bias,
            reduce=self.reduce_output if reduce_output is None else reduce_output,
            **options,
        )
        return y if residual is None or is_fused else residual + y


class GatedMLP(_FeedForward):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`, as one fused op.

    Args:
      intermediate_size: By default two thirds of `hidden_ratio * hidden_size`, rounded up to a multiple of 256.
      activation: "silu" for SwiGLU; "gelu_tanh" or "gelu_exact" for GeGLU.
      tiled: Keep only the input for the backward pass, and work through the tokens in up to `num_shards` tiles.
      save_product: As in `pallas_kernels.gated_mlp`. None is its default.
      axis: The mesh axis that splits the intermediate features. Its devices form one tensor-parallel group.
      scatter_axis: For sequence parallelism, the array axis along which `axis` splits the input and the output.

    The other arguments are `Linear`'s.
    """

    gate_proj: Linear
    _columns = "gate_proj", "up_proj"

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int | None = None,
        *,
        hidden_ratio: float | None = 4,
        activation: GatedActivation = "silu",
        tiled: bool = False,
        num_shards: int | None = None,
        save_product: bool | None = None,
        use_bias: bool = False,
        axis: str | None = None,
        reduce_output: bool = True,
        scatter_axis: int | None = None,
        fsdp_axis: AxisNames | None = None,
        data_axis: AxisNames | None = None,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = DEFAULT_KERNEL_INIT,
        bias_init: Initializer = DEFAULT_BIAS_INIT,
        fp8: Fp8 = False,
        quantize: Quantization | None = None,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        require_activation(activation, GATED_ACTIVATIONS)
        if num_shards is not None and not tiled:
            raise ValueError(f"num_shards={num_shards} has no effect without tiling; pass tiled=True as well.")
        if save_product and tiled:
            raise ValueError("save_product=True has no effect with tiled=True, which saves only the input; drop one.")
        self.activation = activation
        self.tiled = tiled
        self.save_product = save_product
        self.num_shards = None if num_shards is None else arguments.positive("num_shards", num_shards)
        options = _LinearOptions(
            use_bias, axis, scatter_axis, fsdp_axis, data_axis, lora_rank, lora_alpha,
            dtype, param_dtype, kernel_init, bias_init, fp8, quantize, implementation, rngs,
        )  # fmt: skip
        width = _default_width(hidden_size, hidden_ratio) if intermediate_size is None else intermediate_size
        self._build(hidden_size, width, reduce_output, options)

    def __call__(
        self, x: ArrayLike, *, adapter_ids: ArrayLike | None = None, reduce_output: bool | None = None
    ) -> jax.Array:
        return self._in_block(x, adapter_ids, reduce_output=reduce_output)

    def _in_block(
        self,
        x: ArrayLike,
        adapter_ids: ArrayLike | None,
        *,
        source: NormInput | None = None,
        residual: jax.Array | None = None,
        reduce_output: bool | None = None,
    ) -> jax.Array:
        """The output plus `residual`. With `source`, of which `x` is the norm, the norm's kernel quantises for FP8."""
        matmuls = MatmulOptions(self.fp8, self.implementation, self.tiled, self.num_shards)
        op = MlpOptions(self.activation, self.implementation, save_product=self.save_product is not False)
        source = source if self.fp8 else None
        return self._run(_gated_mlp, x, adapter_ids, reduce_output, source, residual, op=op, matmuls=matmuls)


class MLP(_FeedForward):
    """`down_proj(activation(up_proj(x)))`.

    Args:
      activation: An elementwise function, or one of "relu", "relu2", "silu", "gelu_tanh" and "gelu_exact".

    The other arguments are `GatedMLP`'s.
    """

    _columns = ("up_proj",)

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: str | Callable[[jax.Array], jax.Array],
        use_bias: bool = True,
        axis: str | None = None,
        reduce_output: bool = True,
        scatter_axis: int | None = None,
        fsdp_axis: AxisNames | None = None,
        data_axis: AxisNames | None = None,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = DEFAULT_KERNEL_INIT,
        bias_init: Initializer = DEFAULT_BIAS_INIT,
        fp8: Fp8 = False,
        quantize: Quantization | None = None,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        if isinstance(activation, nnx.Module):
            raise TypeError(
                f"activation is a {type(activation).__name__} module, whose state would not be trained. "
                "Pass a plain function, or put the module between a column and a row Linear."
            )
        if not callable(activation):
            require_activation(activation, tuple(PLAIN_ACTIVATIONS))
        self.activation = activation
        options = _LinearOptions(
            use_bias, axis, scatter_axis, fsdp_axis, data_axis, lora_rank, lora_alpha,
            dtype, param_dtype, kernel_init, bias_init, fp8, quantize, implementation, rngs,
        )  # fmt: skip
        self._build(hidden_size, intermediate_size, reduce_output, options)

    def __call__(
        self, x: ArrayLike, *, adapter_ids: ArrayLike | None = None, reduce_output: bool | None = None
    ) -> jax.Array:
        activation = self.activation if callable(self.activation) else PLAIN_ACTIVATIONS[self.activation]
        matmuls = MatmulOptions(self.fp8, self.implementation)
        return self._run(_plain_mlp, x, adapter_ids, reduce_output, activation=activation, matmuls=matmuls)


def _default_width(hidden_size: int, hidden_ratio: float | None) -> int:
    ratio = 4 if hidden_ratio is None else hidden_ratio
    if not ratio > 0:
        raise ValueError(f"hidden_ratio={hidden_ratio!r} must be positive.")
    return round_up(max(1, int(2 * arguments.positive("hidden_size", hidden_size) * ratio / 3)), 256)


def _gated_mlp(
    x: jax.Array,
    weights: tuple[Weight, ...],
    residual: jax.Array | None,
    source: NormInput | None,
    *,
    op: MlpOptions,
    matmuls: MatmulOptions,
) -> jax.Array:
    if any(isinstance(weight.base, Nvfp4Kernel) for weight in weights):
        raise TypeError("GatedMLP takes no Nvfp4Linear, since it is one fused op; call its three layers yourself.")
    op = replace(op, fp8=fp8_option.applies(matmuls.fp8, x, weights[0].features_out))
    if matmuls.tiles(*weights):
        y = run_tiled_gated_mlp(x, MlpWeights(*weights), replace(op, save_product=False), matmuls.num_shards)
        return y if residual is None else residual + y
    return run_gated_mlp(x, MlpWeights(*weights), op, residual=residual, source=source)


def _plain_mlp(
    x: jax.Array, weights: tuple[Weight, ...], *_: None, activation: Callable[..., jax.Array], matmuls: MatmulOptions
) -> jax.Array:
    up, down = weights
    hidden = matmuls.project(x, up)
    if isinstance(down.base, Nvfp4Kernel):
        # XLA may skip this rounding inside a fusion, and the fused and unfused routes would then give other codes.
        hidden = jax.lax.optimization_barrier(hidden)
        adapted = up.lora is not None or down.lora is not None
        if activation is pallas_kernels.relu2 and down.base.can_fuse_relu2 and not adapted:
            return down.base.multiply_relu2(hidden)
    if activation is pallas_kernels.relu2:
        activation = functools.partial(pallas_kernels.relu2, implementation=matmuls.implementation)
    return matmuls.project(activation(hidden), down)
