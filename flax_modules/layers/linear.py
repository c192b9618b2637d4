"""Linear layers: whole, or split by columns or by rows."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

import pallas_kernels
from flax_modules.layers import arguments, kernels
from flax_modules.layers import fp8 as fp8_option
from flax_modules.layers.adapter import Adaptable
from flax_modules.layers.fp8 import Fp8
from flax_modules.layers.parameters import Initializer, Storage, StoredParam, StoredParams
from flax_modules.parallel import collectives
from flax_modules.parallel.placement import DEFAULT_AXIS, AxisNames, axis_size, make_placement, require_divisible
from flax_modules.parallel.region import Region
from pallas_kernels import Implementation
from pallas_kernels.internal import (
    NormInput,
    Nvfp4Kernel,
    Placed,
    Quantization,
    Weight,
    linear,
    linears_in_fp8,
    mesh_of,
    require_choice,
    vary,
    varying_axes,
)

DEFAULT_KERNEL_INIT = nnx.initializers.lecun_normal()
DEFAULT_BIAS_INIT = nnx.initializers.zeros_init()


@dataclasses.dataclass(frozen=True)
class MatmulOptions:
    """How one device runs a layer's matmuls."""

    fp8: Fp8
    implementation: Implementation | None
    tiled: bool = False
    num_shards: int | None = None

    def project(self, x: jax.Array, weight: Weight) -> jax.Array:
        fp8 = fp8_option.applies(self.fp8, x, weight.features_out)
        return linear(x, weight, fp8=fp8, implementation=self.implementation)

    def tiles(self, *weights: Weight) -> bool:
        """A tile has no way to find its own tokens' adapter ids."""
        return self.tiled and all(weight.lora is None or weight.lora.ids is None for weight in weights)


class Linear(Adaptable):
    """`x @ kernel + bias`, with `kernel` of shape `[in_features, out_features]`.

    Args:
      parallel: "column" splits the output features over `axis`, and "row" the input features.
      gather_output: A column layer returns all features on every device.
      reduce_output: If False, a row layer returns the devices' partial sums, which hold the bias once. They are stacked
        along a new first axis; inside the caller's `shard_map`, each device gets its own.
      scatter_axis: For sequence parallelism, the array axis along which `axis` splits the activations between layers.
        A row layer reduce-scatters its output along it, and a column layer gathers its input.
      fsdp_axis: The mesh axes that split the kernel's other dimension at rest.
      data_axis: The Auto mesh axes that split the tokens. By default, all but `axis`.
      lora_rank: Adds a trainable adapter, `lora_alpha / lora_rank * (x @ lora_a) @ lora_b`, kept in float32.
      lora_alpha: By default, `lora_rank`.
      dtype: The dtype to compute in. By default, the promotion of the input's and the parameters'.
      fp8: Multiply in FP8 where the matmul is large enough to gain, or with "always", at any size.
      quantize: Freeze the kernel, and keep it in "fp8" or "nvfp4". Inputs and adapters still get their gradients.
      implementation: What quantises for FP8. Any other matmul is XLA's either way.
    """

    fp8: Fp8 = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        parallel: Literal["column", "row"] | None = None,
        axis: str | None = DEFAULT_AXIS,
        gather_output: bool = False,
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
        require_choice("parallel", parallel, ("column", "row", None))
        self.in_features = arguments.positive("in_features", in_features)
        self.out_features = arguments.positive("out_features", out_features)
        self.use_bias = use_bias
        self.parallel = parallel
        self.gather_output = gather_output
        self.reduce_output = self._check_reduce_output(reduce_output)
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.fp8 = fp8_option.checked(fp8)
        self.implementation = arguments.known_implementation(implementation)
        self._placement = make_placement(axis, fsdp_axis, data_axis, scatter_axis, parallel=parallel is not None)

        axis = self._placement.axis
        in_axis, out_axis = (axis, fsdp_axis) if parallel == "row" else (fsdp_axis, axis)
        require_divisible("in_features", in_features, in_axis)
        require_divisible("out_features", out_features, out_axis)
        plain = Storage((self.in_features, self.out_features), (in_axis, out_axis), transposed=True)
        self._kernel_storage = kernels.quantized(plain, quantize, axis)
        self._bias_storage = Storage((self.out_features,), (axis if parallel == "column" else None,))
        key = rngs.params()
        kernels.add_kernel(self, "kernel", self._kernel_storage, kernel_init, key, param_dtype)
        self._init_adapter(lora_rank, lora_alpha, key)
        self.bias: nnx.Param | None = (
            self._bias_storage.create(bias_init, rngs.params(), param_dtype) if use_bias else nnx.data(None)
        )

    def __call__(
        self, x: ArrayLike, *, adapter_ids: ArrayLike | None = None, reduce_output: bool | None = None
    ) -> jax.Array:
        """`adapter_ids` chooses from the adapters of `stack_lora`, for each token or sequence; -1 is none."""
        reduce = self.reduce_output if reduce_output is None else self._check_reduce_output(reduce_output)
        x = self._activations(x)
        region = Region(self._placement, x, self.kernel[...])
        inputs = region.features(x, self.in_features, split=self.parallel == "row")
        weight, matmuls = self._weight(region, x.dtype, adapter_ids), self._matmul_options()
        if self.parallel == "row" or not reduce:
            unbiased = dataclasses.replace(weight, bias=None)
            return region.run_and_sum(_linear, inputs, unbiased, bias=weight.bias, reduce=reduce, matmuls=matmuls)
        results, gather_axis = ("... _", region.axis) if self.gather_output else ("... t", None)
        return region.run(_linear, inputs, weight, results=results, gather_axis=gather_axis, matmuls=matmuls)

    def _weight(self, region: Region, dtype: DTypeLike, adapter_ids: ArrayLike | None) -> Weight:
        bias = None if self.bias is None else self._bias_storage.operand(region, self.bias, dtype)
        lora = self._adapter_operands(region, adapter_ids)
        return dataclasses.replace(self._kernel_operand(region, dtype), bias=bias, lora=lora)

    def _kernel_operand(self, region: Region, dtype: DTypeLike) -> Weight:
        return kernels.kernel_operand(self._params()["weight"], region, dtype)

    def _activations(self, x: ArrayLike) -> jax.Array:
        return arguments.activations(x, self.dtype, kernels.promotes_as(self._params()["weight"], self.param_dtype))

    def _matmul_options(self) -> MatmulOptions:
        return MatmulOptions(self.fp8, self.implementation)

    def _params(self) -> StoredParams:
        bias = {} if self.bias is None else {"bias": StoredParam(self.bias, self._bias_storage)}
        return {"weight": kernels.stored_kernel(self, "kernel", self._kernel_storage), **bias}

    def _check_reduce_output(self, reduce_output: bool) -> bool:
        if self.parallel == "column" and not reduce_output:
            raise ValueError("reduce_output=False needs parallel='row'; a column layer has no partial sums.")
        return reduce_output


class TiledLinear(Linear):
    """A `Linear` that works through each device's tokens in up to `num_shards` tiles. It takes `Linear`'s arguments.

    There is no intermediate to drop, so this saves no memory.
    """

    def __init__(self, in_features: int, out_features: int, *, num_shards: int | None = None, **options: Any) -> None:
        self.num_shards = None if num_shards is None else arguments.positive("num_shards", num_shards)
        super().__init__(in_features, out_features, **options)

    def _matmul_options(self) -> MatmulOptions:
        return MatmulOptions(self.fp8, self.implementation, True, self.num_shards)


def project_together(layers: Sequence[Linear], x: jax.Array, adapter_ids: jax.Array | None) -> tuple[jax.Array, ...]:
    """Each of some column layers of `x`. They share its gather and its rounding, and one sum of its gradients."""
    first, options = layers[0], tuple(layer._matmul_options() for layer in layers)
    is_plain = all(type(layer).__call__ is Linear.__call__ and not layer.gather_output for layer in layers)
    shares_fp8 = sum(bool(layer.fp8) for layer in layers) > 1
    if not is_plain or (axis_size(mesh_of(x), first._placement.axis) == 1 and not shares_fp8):
        return tuple(layer(each, adapter_ids=adapter_ids) for layer, each in zip(layers, _apart(x), strict=False))
    source, x = fp8_option.source_of(x) if shares_fp8 else None, first._activations(x)
    region = Region(first._placement, x, first.kernel[...])
    weights = [layer._weight(region, x.dtype, adapter_ids) for layer in layers]
    operands = region.features(x, first.in_features), weights, placed_source(region, source, first.in_features)
    return region.run(_linears, *operands, results="... t", axis=region.axis, options=options)


def placed_source(region: Region, source: NormInput | None, features: int) -> NormInput | None:
    if source is None:
        return None
    weight = None if source.weight is None else Placed(source.weight, "_")
    return dataclasses.replace(source, x=region.features(source.x, features), weight=weight)


def _apart(x: jax.Array) -> Iterator[jax.Array]:
    """XLA would merge matmuls that share an operand, at the price of copying their results and cotangents."""
    while True:
        yield x
        x = jax.lax.optimization_barrier(x)


def _linears(
    x: jax.Array,
    weights: list[Weight],
    source: NormInput | None,
    *,
    axis: str | None,
    options: tuple[MatmulOptions, ...],
) -> tuple:
    x = x if axis is None else vary(x, varying_axes(jax.lax.axis_index(axis)))
    shared = {}
    if sharing := _sharing_fp8(x, weights, options):
        # Unless the norm's 16-bit output has no reader left, its second kernel would save nothing.
        source = source if len(sharing) == len(weights) else None
        found = linears_in_fp8(x, list(sharing.values()), options[0].implementation, source)
        shared = dict(zip(sharing, found, strict=True))
    each = enumerate(zip(_apart(x), weights, options, strict=False))
    return tuple(shared[i] if i in shared else _linear(x, weight, matmuls=own) for i, (x, weight, own) in each)


def _sharing_fp8(x: jax.Array, weights: list[Weight], options: tuple[MatmulOptions, ...]) -> dict[int, Weight]:
    """By their places, the weights that run in FP8 as one. That pays sooner than it would for any of them alone."""
    untiled = MatmulOptions(options[0].fp8, options[0].implementation)
    sharing = {
        index: weight
        for index, (weight, own) in enumerate(zip(weights, options, strict=True))
        if own == untiled and not isinstance(weight.base, Nvfp4Kernel)
        if weight.features_out >= fp8_option.LEAST_SHARING_WIDTH
    }
    width = sum(weight.features_out for weight in sharing.values())
    return sharing if len(sharing) > 1 and fp8_option.applies(untiled.fp8, x, width) else {}


def _linear(x: jax.Array, weight: Weight, *, matmuls: MatmulOptions, gather_axis: str | None = None) -> jax.Array:
    if matmuls.tiles(weight):
        y = pallas_kernels.tiled(matmuls.project, x, weight, num_shards=matmuls.num_shards)
    else:
        y = matmuls.project(x, weight)
    return collectives.all_gather(y, gather_axis, -1, invariant=True)
