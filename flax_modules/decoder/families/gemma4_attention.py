"""Gemma 4's attention: values have a norm too, and a layer may take its keys and values from an earlier one."""

import dataclasses
from collections.abc import Mapping

import jax

import pallas_kernels
from flax_modules.layers.mixers.attention import Attention, AttentionSpec
from flax_modules.layers.mixers.heads import norm_and_rotate, run_on_heads
from flax_modules.layers.mixers.mixer import Context, RopeTables
from flax_modules.layers.norm import RMSNorm
from flax_modules.layers.options import LayerOptions

type SharedKeys = Mapping[str | None, tuple[jax.Array, jax.Array]]
"""Keys and values, normed and rotated, by the name of their rotation: each kind of layer has its own."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma4AttentionSpec(AttentionSpec):
    """It needs a `head_norm`.

    Attributes:
      projections: Without `v_proj`, `k_proj` gives the values too. Without either, the shared ones are read.
      shares: Later layers read its keys and values.
    """

    projections: tuple[str, ...]
    shares: bool

    @property
    def widths(self) -> dict[str, int]:
        return {name: width for name, width in super().widths.items() if name in self.projections}

    def build(self, hidden_size: int, options: LayerOptions) -> Attention:
        return Gemma4Attention(hidden_size, self, options)


class Gemma4Attention(Attention):
    spec: Gemma4AttentionSpec

    def __init__(self, hidden_size: int, spec: Gemma4AttentionSpec, options: LayerOptions) -> None:
        super().__init__(hidden_size, spec, options)
        assert spec.head_norm
        self.v_norm = RMSNorm(spec.head_dim, **vars(spec.head_norm), use_scale=False, **options.for_any_layer)

    def mix(self, projected: tuple[jax.Array, ...], context: Context) -> jax.Array:
        return self.mix_and_share(projected, context, None)[0]

    def mix_and_share(
        self, projected: tuple[jax.Array, ...], context: Context, shared: SharedKeys | None
    ) -> tuple[jax.Array, SharedKeys | None]:
        """The output, and what is shared from here on."""
        self._require_whole_heads()
        spec, tables, (q, *own) = self.spec, self._tables(context), projected
        q = self._prepared(q, spec.num_heads, self.q_norm, tables)
        if own:
            k = self._prepared(own[0], spec.num_key_value_heads, self.k_norm, tables)
            v = self._prepared(own[-1], spec.num_key_value_heads, self.v_norm, None)
        else:
            assert shared
            k, v = shared[spec.rope]
        y = self.o_proj(self._attend(q, k, v, context.segment_ids), adapter_ids=context.adapter_ids)
        return y, {**(shared or {}), spec.rope: (k, v)} if spec.shares else shared

    def _prepared(self, x: jax.Array, heads: int, norm: RMSNorm, tables: RopeTables | None) -> jax.Array:
        return run_on_heads(
            _normed_and_rotated,
            x,
            (norm, "_"),
            (tables, "... _"),
            axis=self.axis,
            heads={"n": heads},
            implementation=self.implementation,
        )


def _normed_and_rotated(
    x: jax.Array,
    norm: RMSNorm,
    tables: RopeTables | None,
    *,
    implementation: pallas_kernels.Implementation | None,
    context_axes: tuple[str, ...],
) -> jax.Array:
    return norm_and_rotate(norm, x.reshape(*x.shape[:2], -1, norm.features), tables, implementation).reshape(x.shape)
