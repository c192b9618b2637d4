"""The two layers that hold a table of the vocabulary: `Embedding` and `LMHead`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from flax_modules.layers import arguments
from flax_modules.layers import fp8 as fp8_option
from flax_modules.layers.adapter import Adaptable, on_mesh_of
from flax_modules.layers.fp8 import Fp8
from flax_modules.layers.linear import DEFAULT_KERNEL_INIT
from flax_modules.layers.parameters import Initializer
from flax_modules.layers.vocabulary import shards
from flax_modules.layers.vocabulary.losses import VocabularyLosses
from flax_modules.layers.vocabulary.table import Parallel, token_sharding
from flax_modules.parallel.placement import DEFAULT_AXIS, AxisNames, axis_size, make_placement
from flax_modules.parallel.region import Region
from pallas_kernels import Implementation
from pallas_kernels.internal import as_axes

DEFAULT_EMBEDDING_INIT = nnx.initializers.variance_scaling(1.0, "fan_in", "normal", out_axis=0)


class Embedding(VocabularyLosses):
    """A table of token vectors. `attend` and the losses use it as the head too, so a tied table is one parameter.

    `embedding` has shape `[vocab_size_padded, features_padded]`. Its padding is zero and gets no gradient.

    Args:
      parallel: "vocab" (or "column") splits the vocabulary over `axis`, and "row" the features.
      gather_output: Every device gets all of a row layer's vectors, or of a vocabulary layer's logits, without padding.
        Otherwise they stay split and keep the padding: zeros in vectors, and minus infinity in logits.
      scatter_axis: For sequence parallelism, the array axis along which `axis` splits the vectors that a vocabulary
        layer returns, and those that `attend` and the losses take.
      pad_to_multiple: The stored vocabulary is a multiple of this, and of the number of devices that split it.
      fp8: As in `Linear`, for the matmuls of `loss`. The logits and the other losses are never rounded so.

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
        fsdp_axis: AxisNames | None = None,
        data_axis: AxisNames | None = None,
        pad_to_multiple: int = 512,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        embedding_init: Initializer = DEFAULT_EMBEDDING_INIT,
        fp8: Fp8 = False,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.gather_output, self.dtype, self.param_dtype = gather_output, dtype, param_dtype
        self.fp8, self.implementation = fp8_option.checked(fp8), arguments.known_implementation(implementation)
        self._placement = make_placement(axis, fsdp_axis, data_axis, scatter_axis, parallel=parallel is not None)
        self._lay_out(num_embeddings, features, "VH", parallel, pad_to_multiple)
        self.embedding = self._storage.create(embedding_init, rngs.params(), param_dtype)

    def __call__(self, ids: ArrayLike) -> jax.Array:
        """The vectors of `ids`. An id out of range raises if its value is known, and gives NaN under tracing."""
        ids = arguments.token_ids("ids", ids, self.num_embeddings)
        region = Region(self._placement, ids, self.embedding[...], lookup=True)
        dtype = jnp.dtype(self.dtype or self.embedding.dtype)
        operands = region.per_token("ids", ids), self._storage.operand(region, self.embedding, dtype)
        axis, table, gather = region.axis, self._table, self.gather_output
        if not table.by_features and (axes := self._axes_for_exchange(region, ids)):
            operands = operands[0], dataclasses.replace(operands[1], dims=operands[1].dims[:-1] + "f")
            options: dict[str, Any] = {"axis": axis, "table": table, "dtype": dtype, "fsdp_axes": axes}
            fixed = region.fixed_tokens | {"f": axes}
            return region.run_and_sum(shards.exchanged_vectors, *operands, fixed=fixed, **options)
        if not table.by_features:
            return region.run_and_sum(shards.owned_vectors, *operands, axis=axis, table=table, dtype=dtype)
        dims = "... _" if gather else "... t"
        return region.run(
            shards.sliced_vectors, *operands, results=dims, gather=gather, axis=axis, table=table, dtype=dtype
        )

    def attend(self, x: ArrayLike) -> jax.Array:
        """The logits `x @ embedding.T`, shaped like those of an `LMHead`."""
        return self._logits(x)

    def skip_forward(self, ids: ArrayLike) -> jax.Array:
        """Zeros of shape `[*ids.shape, features]`, with no work or communication, for a pipeline's other stages."""
        ids = jnp.asarray(ids)
        return _zeros(ids, ids.ndim, self.features, self.dtype or self.embedding.dtype)

    def _axes_for_exchange(self, region: Region, ids: jax.Array) -> tuple[str, ...]:
        """Those that split both the tokens and the table, if the tokens' vectors are fewer than the table's."""
        axes, (rows, _) = as_axes(self._placement.fsdp_axis), self.embedding.shape
        is_smaller = ids.size / axis_size(region.mesh, region.data_axes) < rows / axis_size(region.mesh, region.axis)
        return axes if is_smaller and not region.mesh.manual_axes and set(axes) <= set(region.data_axes) else ()

    def _param(self) -> nnx.Param:
        return self.embedding

    def _as_head(self) -> "LMHead":
        """A head with a copy of this table. Every process must call it."""
        with on_mesh_of(self.embedding[...]):
            head = nnx.eval_shape(
                lambda: LMHead(
                    self.num_embeddings,
                    self.features,
                    parallel=self.parallel,
                    axis=self._placement.axis,
                    gather_output=self.gather_output,
                    fsdp_axis=self._placement.fsdp_axis,
                    dtype=self.dtype,
                    param_dtype=self.param_dtype,
                    fp8=self.fp8,
                    implementation=self.implementation,
                    rngs=nnx.Rngs(0),
                )
            )
            head.load_weights(self.export_weights())
        return head


class LMHead(Adaptable, VocabularyLosses):
    """The output head: logits when called, and the fused loss from `loss`. It takes `Embedding`'s arguments.

    `kernel` has shape `[features_padded, vocab_size_padded]`. Its padding is zero and gets no gradient. `lora_rank`,
    `lora_alpha` and `adapter_ids` are as in `Linear`, and the losses include the adapter.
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
        fsdp_axis: AxisNames | None = None,
        data_axis: AxisNames | None = None,
        pad_to_multiple: int = 512,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = DEFAULT_KERNEL_INIT,
        fp8: Fp8 = False,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.gather_output, self.dtype, self.param_dtype = gather_output, dtype, param_dtype
        self.fp8, self.implementation = fp8_option.checked(fp8), arguments.known_implementation(implementation)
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


def _zeros(like: jax.Array, rank: int, width: int, dtype: DTypeLike) -> jax.Array:
    return jnp.zeros((*like.shape[:rank], width), dtype, out_sharding=token_sharding(like, rank))
