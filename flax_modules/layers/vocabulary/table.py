"""How a table of the vocabulary is stored and padded, and how it enters a call."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from flax_modules.layers import arguments
from flax_modules.layers.fp8 import Fp8
from flax_modules.layers.parameters import Layer, Storage, StoredParam, StoredParams
from flax_modules.layers.vocabulary import shards
from flax_modules.layers.vocabulary.shards import TableLayout
from flax_modules.parallel.placement import Placement, axis_size
from flax_modules.parallel.region import Region
from pallas_kernels import Implementation
from pallas_kernels.internal import Adapters, Placed, mesh_of, require_choice, round_up, varying_axes

type Parallel = Literal["vocab", "column", "row"] | None

FEATURE_MULTIPLE = 8


class VocabularyTable(Layer):
    fp8: Fp8 = False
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
        self.features_padded = round_up(self.features, math.lcm(FEATURE_MULTIPLE, axis_size(mesh, split[1])))
        shape = self.num_embeddings, self.features
        padding = self.vocab_size_padded - self.num_embeddings, self.features_padded - self.features
        order = 1 if layout == "VH" else -1
        self._storage = Storage(shape[::order], split[::order], padding[::order], transposed=layout == "HV")
        self._table = TableLayout(layout, self.num_embeddings, self.features, by_features)

    def _param(self) -> nnx.Param:
        raise NotImplementedError

    def _adapter_operands(self, region: Region, ids: ArrayLike | None) -> Adapters | None:
        return None

    def _params(self) -> StoredParams:
        return {"weight": StoredParam(self._param(), self._storage)}

    def _logits(self, x: ArrayLike, adapter_ids: ArrayLike | None = None) -> jax.Array:
        region, x, table = self._enter(self._placement, x)
        inputs = region.features(x, self.features_padded, split=self._table.by_features)
        operands = inputs, table, self._adapter_operands(region, adapter_ids)
        if self._table.by_features:
            return region.run_and_sum(shards.partial_logits, *operands, axis=region.axis, table=self._table)
        gather = self.gather_output or self.parallel is None
        results = "... _" if gather else "... t"
        return region.run(shards.logits, *operands, results=results, gather=gather, axis=region.axis, table=self._table)

    def _enter(
        self, placement: Placement, x: ArrayLike, *, whole_rows: bool = False
    ) -> tuple[Region, jax.Array, Placed]:
        weight = self._param()[...]
        x = arguments.activations(x, self.dtype, weight)
        region = Region(placement, x, weight, whole_rows=whole_rows)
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

    def _per_class(self, region: Region, name: str, values: ArrayLike) -> Placed:
        padded = _pad_last_axis(self._checked_per_class(name, values), self.vocab_size_padded)
        return region.weight(padded, (region.axis,), (self.vocab_size_padded,))

    def _checked_per_class(self, name: str, values: ArrayLike) -> jax.Array:
        values = jnp.asarray(values)
        if values.shape != (self.num_embeddings,):
            raise ValueError(f"{name} has shape {values.shape}; it must be ({self.num_embeddings},), one per class.")
        return values


def token_sharding(like: jax.Array, rank: int) -> NamedSharding | None:
    """The Explicit axes on the first `rank` dimensions of `like`, and no others."""
    mesh = mesh_of(like)
    return NamedSharding(mesh, jax.P(*jax.typeof(like).sharding.spec.partitions[:rank])) if mesh.explicit_axes else None


def _pad_last_axis(x: jax.Array, width: int) -> jax.Array:
    if x.shape[-1] == width:
        return x
    sharding = token_sharding(x, x.ndim - 1)
    return jnp.pad(jax.reshard(x, sharding) if sharding else x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])])
