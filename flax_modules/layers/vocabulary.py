"""The two layers that hold a table of the vocabulary: `Embedding` and `LMHead`."""

import dataclasses
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from flax_modules.layers import arguments, vocabulary_shards
from flax_modules.layers.linear import DEFAULT_KERNEL_INIT
from flax_modules.layers.parameters import Initializer, Layer, Storage, Weights
from flax_modules.layers.vocabulary_shards import Table
from flax_modules.lora.adapter import Adaptable, Lora
from flax_modules.parallel.placement import DEFAULT_AXIS, AxisNames, Placement, axis_size, make_placement
from flax_modules.parallel.region import Region
from pallas_kernels import Implementation
from pallas_kernels.internal import Placed, as_axes, mesh_of, require_choice, round_up, varying_axes

type Parallel = Literal["vocab", "column", "row"] | None

DEFAULT_EMBEDDING_INIT = nnx.initializers.variance_scaling(1.0, "fan_in", "normal", out_axis=0)
_FEATURE_MULTIPLE = 8


class _VocabularyLayer(Layer):
    gather_output: bool
    dtype: DTypeLike | None
    implementation: Implementation | None
    _placement: Placement

    def _lay_out(
        self, num_embeddings: int, features: int, layout: Literal["VH", "HV"], parallel: Parallel, pad_to_multiple: int
    ) -> None:
        require_choice("parallel", parallel, ("vocab", "column", "row", None))
        by_features, scatter_axis = parallel == "row", self._placement.scatter_axis
        if by_features and scatter_axis is not None:
            raise ValueError(f"scatter_axis={scatter_axis} needs parallel='vocab'; a row layer splits the features.")
        self.num_embeddings = arguments.positive("num_embeddings", num_embeddings)
        self.features = arguments.positive("features", features)
        self.parallel = parallel

        mesh, axis, fsdp_axis = jax.sharding.get_abstract_mesh(), self._placement.axis, self._placement.fsdp_axis
        split = (axis, fsdp_axis) if parallel in ("vocab", "column") else (fsdp_axis, axis)
        # A row layer's loss splits the vocabulary over `axis` too.
        vocab_multiple = math.lcm(
            arguments.positive("pad_to_multiple", pad_to_multiple), axis_size(mesh, split[0]), axis_size(mesh, axis)
        )
        self.vocab_size_padded = round_up(self.num_embeddings, vocab_multiple)
        self.features_padded = round_up(self.features, math.lcm(_FEATURE_MULTIPLE, axis_size(mesh, split[1])))
        shape = self.num_embeddings, self.features
        padding = self.vocab_size_padded - self.num_embeddings, self.features_padded - self.features
        order = 1 if layout == "VH" else -1
        self._storage = Storage(shape[::order], split[::order], padding[::order], transposed=layout == "HV")
        self._table = Table(layout, self.num_embeddings, self.features, by_features)

    def loss(self, x: ArrayLike, labels: ArrayLike, *, adapter_ids: ArrayLike | None = None, **options: Any) -> Any:
        """`pallas_kernels.fused_linear_cross_entropy` of this table, which never holds the logits.

        It takes that function's options, less the ones that describe the weight. `bias` and `ce_weight` are whole and
        unpadded. "mean" and "sum" cover all tokens; inside the caller's `shard_map`, those along `data_axis`.
        """
        for name in ("weight_layout", "vocab_size", "vocab_axis", "lora_a", "lora_b"):
            if name in options:
                raise TypeError(f"{name} describes the layer's own weight, so the layer sets it; leave it out.")
        placement = self._placement
        if (data_axis := options.pop("data_axis", None)) is not None:
            placement = dataclasses.replace(placement, data_axes=as_axes(data_axis))
        labels = arguments.token_ids("labels", labels, self.num_embeddings, options.get("ignore_index", -100))
        region, x, table = self._enter(placement, x)
        arrays = {name: self._per_class(region, name, options.pop(name, None)) for name in ("bias", "ce_weight")}
        if (token_weights := options.pop("token_weights", None)) is not None:
            arrays["token_weights"] = region.per_token("token_weights", jnp.asarray(token_weights))
        manual_data_axes = tuple(name for name in placement.data_axes or () if name in region.mesh.manual_axes)
        totals, per_token = region.run(
            vocabulary_shards.loss,
            region.features(x, self.features_padded),
            table,
            self._adapter_operands(region, adapter_ids),
            region.per_token("labels", labels),
            arrays,
            results=", ...",
            axis=region.axis,
            table=self._table,
            data_axis=manual_data_axes + region.data_axes or None,
            **{"implementation": self.implementation, **_static(options)},
        )
        return jax.tree.map(lambda a, b: b if a is None else a, totals, per_token, is_leaf=lambda leaf: leaf is None)

    def _param(self) -> nnx.Param:
        raise NotImplementedError

    def _adapter_operands(self, region: Region, ids: ArrayLike | None) -> Lora | None:
        return None

    def _weights(self) -> Weights:
        return {"weight": (self._param(), self._storage)}

    def _logits(self, x: ArrayLike, adapter_ids: ArrayLike | None = None) -> jax.Array:
        region, x, table = self._enter(self._placement, x)
        inputs = region.features(x, self.features_padded, split=self._table.by_features)
        operands = inputs, table, self._adapter_operands(region, adapter_ids)
        shard: dict[str, Any] = {"axis": region.axis, "table": self._table}
        if self._table.by_features:
            return region.run_and_sum(vocabulary_shards.partial_logits, *operands, **shard)
        gather = self.gather_output or self.parallel is None
        results = "... _" if gather else "... t"
        return region.run(vocabulary_shards.logits, *operands, results=results, gather=gather, **shard)

    def _enter(self, placement: Placement, x: ArrayLike) -> tuple[Region, jax.Array, Placed]:
        weight = self._param()[...]
        x = arguments.activations(x, self.dtype, weight)
        region = Region(placement, x, weight)
        return region, self._padded(region, x), self._storage.operand(region, self._param(), x.dtype)

    def _padded(self, region: Region, x: jax.Array) -> jax.Array:
        """`x` with the stored number of features, or one device's share of them in the caller's `shard_map`."""
        width = x.shape[-1]
        if region.manual_axis and width * axis_size(region.mesh, region.axis) == self.features_padded:
            if width != self.features or region.axis in varying_axes(x):
                return x
        elif width != self.features and not (self._table.by_features and width == self.features_padded):
            raise ValueError(f"x has shape {x.shape}; its last axis must have the layer's {self.features} features.")
        return _pad_last_axis(x, self.features_padded)

    def _per_class(self, region: Region, name: str, values: ArrayLike | None) -> Placed | None:
        if values is None:
            return None
        values = jnp.asarray(values)
        if values.shape != (self.num_embeddings,):
            raise ValueError(f"{name} has shape {values.shape}; it must be ({self.num_embeddings},), one per class.")
        return region.weight(_pad_last_axis(values, self.vocab_size_padded), (region.axis,), (self.vocab_size_padded,))


class Embedding(_VocabularyLayer):
    """A table of token vectors. `attend` and `loss` use it as the output head too, so a tied table is one parameter.

    `embedding` has shape `[vocab_size_padded, features_padded]`. Its padding is zero and gets no gradient.

    Args:
      parallel: "vocab" (or "column") splits the vocabulary over `axis`, and "row" the features.
      gather_output: Every device gets all of a row layer's vectors, or of a vocabulary layer's logits, without padding.
        Otherwise they stay split and keep the padding: zeros in vectors, and minus infinity in logits.
      scatter_axis: For sequence parallelism, the array axis along which `axis` splits the vectors that a vocabulary
        layer returns, and those that `attend` and `loss` take.
      pad_to_multiple: The stored vocabulary is a multiple of this, and of the number of devices that split it.

    The other arguments are `Linear`'s.
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        parallel: Parallel = None,
        axis: str | None = DEFAULT_AXIS,
        gather_output: bool = False,
        scatter_axis: int | None = None,
        fsdp_axis: str | None = None,
        data_axis: AxisNames | None = None,
        pad_to_multiple: int = 512,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        embedding_init: Initializer = DEFAULT_EMBEDDING_INIT,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.gather_output, self.dtype, self.param_dtype = gather_output, dtype, param_dtype
        self.implementation = arguments.known_implementation(implementation)
        self._placement = make_placement(axis, fsdp_axis, data_axis, scatter_axis, parallel=parallel is not None)
        self._lay_out(num_embeddings, features, "VH", parallel, pad_to_multiple)
        self.embedding = self._storage.create(embedding_init, rngs.params(), param_dtype)

    def __call__(self, ids: ArrayLike) -> jax.Array:
        """The vectors of `ids`. An id out of range raises if its value is known, and gives NaN under tracing."""
        ids = arguments.token_ids("ids", ids, self.num_embeddings)
        region = Region(self._placement, ids, self.embedding[...], lookup=True)
        dtype = jnp.dtype(self.dtype or self.embedding.dtype)
        operands = region.per_token("ids", ids), self._storage.operand(region, self.embedding, dtype)
        shard: dict[str, Any] = {"axis": region.axis, "table": self._table, "dtype": dtype}
        if not self._table.by_features:
            return region.run_and_sum(vocabulary_shards.owned_vectors, *operands, **shard)
        results = "... _" if self.gather_output else "... t"
        return region.run(
            vocabulary_shards.sliced_vectors, *operands, results=results, gather=self.gather_output, **shard
        )

    def attend(self, x: ArrayLike) -> jax.Array:
        """The logits `x @ embedding.T`, shaped like those of an `LMHead`."""
        return self._logits(x)

    def skip_forward(self, ids: ArrayLike) -> jax.Array:
        """Zeros of shape `[*ids.shape, features]`, with no work or communication, for a pipeline's other stages."""
        ids = jnp.asarray(ids)
        return _zeros(ids, ids.ndim, self.features, self.dtype or self.embedding.dtype)

    def _param(self) -> nnx.Param:
        return self.embedding


class LMHead(Adaptable, _VocabularyLayer):
    """The output head: logits when called, and the fused loss from `loss`. It takes `Embedding`'s arguments.

    `kernel` has shape `[features_padded, vocab_size_padded]`. Its padding is zero and gets no gradient. `lora_rank`,
    `lora_alpha` and `adapter_ids` are as in `Linear`, and `loss` includes the adapter.
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        parallel: Parallel = None,
        axis: str | None = DEFAULT_AXIS,
        gather_output: bool = False,
        scatter_axis: int | None = None,
        fsdp_axis: str | None = None,
        data_axis: AxisNames | None = None,
        pad_to_multiple: int = 512,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = DEFAULT_KERNEL_INIT,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.gather_output, self.dtype, self.param_dtype = gather_output, dtype, param_dtype
        self.implementation = arguments.known_implementation(implementation)
        self._placement = make_placement(axis, fsdp_axis, data_axis, scatter_axis, parallel=parallel is not None)
        self._lay_out(num_embeddings, features, "HV", parallel, pad_to_multiple)
        key, self._kernel_storage = rngs.params(), self._storage
        self.kernel = self._storage.create(kernel_init, key, param_dtype)
        self._init_adapter(lora_rank, lora_alpha, key)

    def __call__(self, x: ArrayLike, *, adapter_ids: ArrayLike | None = None) -> jax.Array:
        """Logits: `num_embeddings` columns, or `vocab_size_padded` if the vocabulary is split and not gathered."""
        return self._logits(x, adapter_ids)

    def skip_forward(self, x: ArrayLike) -> jax.Array:
        """Zeros of shape `[..., num_embeddings]`, with no work or communication, for a pipeline's other stages."""
        x = jnp.asarray(x)
        return _zeros(x, x.ndim - 1, self.num_embeddings, x.dtype)

    def _param(self) -> nnx.Param:
        return self.kernel


def _token_sharding(like: jax.Array, rank: int) -> NamedSharding | None:
    """The Explicit axes on the first `rank` dimensions of `like`, and no others."""
    mesh = mesh_of(like)
    return NamedSharding(mesh, jax.P(*jax.typeof(like).sharding.spec.partitions[:rank])) if mesh.explicit_axes else None


def _zeros(like: jax.Array, rank: int, width: int, dtype: DTypeLike) -> jax.Array:
    return jnp.zeros((*like.shape[:rank], width), dtype, out_sharding=_token_sharding(like, rank))


def _pad_last_axis(x: jax.Array, width: int) -> jax.Array:
    if x.shape[-1] == width:
        return x
    sharding = _token_sharding(x, x.ndim - 1)
    return jnp.pad(jax.reshard(x, sharding) if sharding else x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])])


def _static(options: dict[str, Any]) -> dict[str, Any]:
    for name, value in options.items():
        if isinstance(value, jax.Array):
            raise TypeError(f"{name} is an array; pass a Python value, and make it a static argument under jit.")
    return options
