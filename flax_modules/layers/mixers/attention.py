"""Causal grouped-query attention. Projections, norms and rotation lead up to `dot_product_attention`."""

import dataclasses
import functools
import math
from typing import ClassVar

import jax
import jax.numpy as jnp

import pallas_kernels
from flax_modules.layers.linear import Linear, project_together
from flax_modules.layers.mixers.heads import arrives_split, norm_and_rotate, run_on_heads
from flax_modules.layers.mixers.mixer import Context, Mixer, RopeTables
from flax_modules.layers.norm import NormSpec, RMSNorm
from flax_modules.layers.options import LayerOptions
from flax_modules.parallel import collectives
from flax_modules.parallel.placement import axis_size
from pallas_kernels.internal import causal_attention_path, resized


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """What an `Attention` computes.

    Attributes:
      rope: The name of its tables in `Context.rope`, or None for no rotation. They may be narrower than a head.
      window: How many tokens a query sees, itself included.
      scale: Multiplies the scores. None means `head_dim ** -0.5`.
      softcap: As in `dot_product_attention`.
      head_norm: Applied to each query and key head before the rotation.
      use_sinks: Adds `sinks`, a learned logit for each query head.
    """

    num_heads: int
    num_key_value_heads: int
    head_dim: int
    _: dataclasses.KW_ONLY
    rope: str | None = "global"
    window: int | None = None
    scale: float | None = None
    softcap: float | None = None
    head_norm: NormSpec | None = None
    use_qkv_bias: bool = False
    use_output_bias: bool = False
    use_sinks: bool = False
    attribute: ClassVar[str] = "self_attn"

    @property
    def widths(self) -> dict[str, int]:
        """Of the projections that read the layer's input, by name."""
        keys = self.num_key_value_heads * self.head_dim
        return {"q_proj": self.num_heads * self.head_dim, "k_proj": keys, "v_proj": keys}

    def build(self, hidden_size: int, options: LayerOptions) -> "Attention":
        return Attention(hidden_size, self, options)


class Attention(Mixer):
    """Causal attention, with `q_proj`, `k_proj`, `v_proj` and `o_proj`. `options.axis` splits the heads.

    Where that axis does not divide the key heads, its devices share them. Query heads are padded to a multiple of it.
    """

    q_proj: Linear
    k_proj: Linear
    v_proj: Linear
    sinks: jax.Array

    def __init__(self, hidden_size: int, spec: AttentionSpec, options: LayerOptions) -> None:
        self.spec, self.axis, self.implementation = spec, options.axis, options.implementation
        linear = functools.partial(Linear, fp8=options.fp8, **options.for_matrices)
        for name, width in spec.widths.items():
            setattr(self, name, linear(hidden_size, width, parallel="column", use_bias=spec.use_qkv_bias))
        self.o_proj = linear(spec.widths["q_proj"], hidden_size, parallel="row", use_bias=spec.use_output_bias)
        if spec.head_norm:
            self.q_norm = spec.head_norm.build(spec.head_dim, options)
        if spec.head_norm and "k_proj" in spec.widths:
            self.k_norm = spec.head_norm.build(spec.head_dim, options)
        if spec.use_sinks:
            self.add_param("sinks", (spec.num_heads,), options.kernel_init, options.param_dtype, options.rngs)

    def project(self, x: jax.Array, context: Context) -> tuple[jax.Array, ...]:
        return project_together([getattr(self, name) for name in self.spec.widths], x, context.adapter_ids)

    def mix(self, projected: tuple[jax.Array, ...], context: Context) -> jax.Array:
        q, k, v = projected
        return self.o_proj(self.attend(q, k, v, context), adapter_ids=context.adapter_ids)

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, context: Context) -> jax.Array:
        """All between the projections. Arrays are `[batch, sequence, heads * head_dim]`."""
        norms = (self.q_norm, self.k_norm) if self.spec.head_norm else ()
        return self._attend(q, k, v, context.segment_ids, self._tables(context), norms)

    def _tables(self, context: Context) -> RopeTables | None:
        if (name := self.spec.rope) is not None and name not in context.rope:
            raise ValueError(f"context.rope has no {name!r}; pass its rope_tables, or a spec with rope=None.")
        return None if name is None else context.rope[name]

    def _require_whole_heads(self) -> None:
        if self._sharing_axis() and arrives_split(self.axis):
            raise ValueError(
                f"Inside shard_map, mesh axis {self.axis!r} must divide num_key_value_heads="
                f"{self.spec.num_key_value_heads}. Use a smaller axis, or call the model outside shard_map."
            )

    def _sharing_axis(self) -> str | None:
        devices = axis_size(jax.sharding.get_abstract_mesh(), self.axis)
        return self.axis if self.spec.num_key_value_heads % devices else None

    def _attend(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        segment_ids: jax.Array | None,
        tables: RopeTables | None = None,
        norms: tuple[RMSNorm, ...] = (),
    ) -> jax.Array:
        self._require_whole_heads()
        spec = self.spec
        sinks = jnp.asarray(self.sinks[...]) if spec.use_sinks else None
        return run_on_heads(
            _attend,
            q,
            ((k, v), "... m"),
            (tables, "... _"),
            (segment_ids, "..."),
            (norms, "_"),
            (sinks, "n"),
            axis=self.axis,
            heads={"n": spec.num_heads, "m": spec.num_key_value_heads},
            sharing=self._sharing_axis(),
            spec=spec,
            implementation=self.implementation,
        )


def _attend(
    q: jax.Array,
    keys_and_values: tuple[jax.Array, jax.Array],
    tables: RopeTables | None,
    segment_ids: jax.Array | None,
    norms: tuple[RMSNorm, ...],
    sinks: jax.Array | None,
    *,
    spec: AttentionSpec,
    implementation: pallas_kernels.Implementation | None,
    context_axes: tuple[str, ...],
    sharing: str | None,
) -> jax.Array:
    """`sharing` is a mesh axis that does not divide the key heads, so that its devices each pick theirs from all."""
    shape, heads, key_heads = q.shape, spec.num_heads, spec.num_key_value_heads
    q, k, v = (array.reshape(*shape[:2], -1, spec.head_dim) for array in (q, *keys_and_values))
    spare = -heads % jax.lax.axis_size(sharing) if sharing else 0
    if sharing:
        # Query heads that it does not divide either are padded, and then each has a key head to itself.
        count = heads if spare else math.lcm(key_heads, jax.lax.axis_size(sharing))
        k, v = (_own_heads(jnp.repeat(array, count // key_heads, 2), sharing, 2, spare) for array in (k, v))
        if spare:
            q, sinks = _own_heads(q, sharing, 2, spare), None if sinks is None else _own_heads(sinks, sharing, 0, spare)
    if norms:
        q, k = (norm_and_rotate(*each, tables, implementation) for each in zip(norms, (q, k), strict=True))
    elif tables:
        q, k = pallas_kernels.apply_rotary_pos_emb(
            q, k, *tables, unsqueeze_dim=2, rotary_dim=tables[0].shape[-1], implementation=implementation
        )
    attended = pallas_kernels.dot_product_attention(
        q,
        k,
        v,
        scale=spec.scale,
        is_causal=True,
        local_window_size=None if spec.window is None else (spec.window - 1, 0),
        segment_ids=segment_ids,
        softcap=spec.softcap,
        sinks=sinks,
        context_axis=context_axes,
        implementation=causal_attention_path(implementation, q, segment_ids, spec.softcap, sinks),
    )
    if spare:
        attended = collectives.all_gather(attended, sharing, 2, invariant=True)[:, :, :heads]
    return attended.reshape(shape)


def _own_heads(array: jax.Array, axis: str, dim: int, spare: int) -> jax.Array:
    return collectives.own_slice(resized(array, array.shape[dim] + spare, dim), axis, dim)
