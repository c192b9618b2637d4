"""Gemma 4's block, and the stem that gives each block an embedding of its own."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_kernels
from flax_modules.decoder.blocks import BlockOutput, Carry, Sandwich, look_up, norm_and_project, times, token_table
from flax_modules.decoder.config import DecoderConfig
from flax_modules.decoder.families.gemma2 import GemmaStem, times_root_of_width
from flax_modules.decoder.families.gemma4_attention import Gemma4Attention
from flax_modules.decoder.families.gemma4_experts import Gemma4Experts
from flax_modules.decoder.spec import BlockSpec, ExpertsSpec
from flax_modules.layers.linear import Linear
from flax_modules.layers.mixers.mixer import Context, keeping_inputs
from flax_modules.layers.options import LayerOptions
from flax_modules.layers.parameters import StoredParams
from pallas_kernels.internal import vary_together

_GATED: dict[str, Callable[..., jax.Array]] = {
    "silu": pallas_kernels.swiglu,
    "gelu_tanh": pallas_kernels.geglu,
    "gelu_exact": functools.partial(pallas_kernels.geglu, approximate=False),
}


class Buffer(nnx.Variable):
    """Checkpoints hold it, but it is no `nnx.Param`, and is not trained."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma4BlockSpec(BlockSpec):
    """`experts` run beside the MLP. `layer_input_size` is the width of the block's own embedding, or 0."""

    experts: ExpertsSpec | None
    layer_input_size: int


class PerLayerEmbeddings(GemmaStem):
    """A layer's input is its part of a second table, mixed with its part of a projection of the token's vector."""

    def __init__(self, config: DecoderConfig, options: LayerOptions) -> None:
        settings, self.pad_token_id = config.family_settings, config.pad_token_id
        width = config.num_hidden_layers * settings.hidden_size_per_layer_input
        self.embed_tokens_per_layer = token_table(settings.vocab_size_per_layer_input, width, options)
        exact = dataclasses.replace(options, quantize=None).for_matrices  # like the tables
        self.per_layer_model_projection = Linear(config.hidden_size, width, use_bias=False, **exact)
        self.per_layer_projection_norm = config.spec.norm.build(settings.hidden_size_per_layer_input, options)

    def layer_inputs(self, x: jax.Array, ids: jax.Array, context: Context) -> Sequence[jax.Array]:
        norm = self.per_layer_projection_norm
        looked_up = look_up(self.embed_tokens_per_layer, ids, self.pad_token_id)
        projected = times(self.per_layer_model_projection(x, adapter_ids=context.adapter_ids), x.shape[-1] ** -0.5)
        looked_up, projected = (each.reshape(*ids.shape, -1, norm.features) for each in (looked_up, projected))
        return jnp.unstack(times(norm(projected) + times_root_of_width(looked_up), 2**-0.5), axis=2)


class Gemma4Block(Sandwich):
    """Gemma's block, with any experts beside its MLP, then its own embedding, and last a factor on the whole."""

    spec: Gemma4BlockSpec
    self_attn: Gemma4Attention
    layer_scalar: Buffer

    def __init__(self, hidden_size: int, spec: Gemma4BlockSpec, options: LayerOptions) -> None:
        super().__init__(hidden_size, spec, options)
        norm = functools.partial(spec.norm.build, hidden_size, options)
        self.add_param("layer_scalar", (1,), nnx.initializers.ones, options.param_dtype, options.rngs, Buffer)
        if spec.experts:
            self.moe = Gemma4Experts(hidden_size, spec.experts, spec.norm, options)
            self.post_feedforward_layernorm_1 = norm()
            self.pre_feedforward_layernorm_2, self.post_feedforward_layernorm_2 = norm(), norm()
        if width := spec.layer_input_size:
            # These are too narrow to pay for a gather, so each device runs them on its own tokens. At rest both are
            # split along the hidden size, which is what the default `fsdp_axis` divides.
            self.per_layer_input_gate = Linear(hidden_size, width, use_bias=False, **options.for_matrices)
            unsplit = dataclasses.replace(options, axis=None).for_matrices
            self.per_layer_projection = Linear(width, hidden_size, use_bias=False, parallel="row", **unsplit)
            self.post_per_layer_input_norm = norm()

    def __call__(self, carry: Carry, context: Context) -> BlockOutput:
        projected, x = norm_and_project(self.input_layernorm, self.self_attn, carry.x, context)
        mixed, shared = self.self_attn.mix_and_share(projected, context, carry.shared)
        mixed = self.post_attention_layernorm(mixed)
        y, x, statistics = self.run_mlp(x, context, self.pre_feedforward_layernorm, mixed)
        if self.spec.experts:
            routed, statistics = self.moe(self.pre_feedforward_layernorm_2(x), x, context)
            y = self.post_feedforward_layernorm_1(y) + self.post_feedforward_layernorm_2(routed)
        x = x + self.post_feedforward_layernorm(y)
        if self.spec.layer_input_size:
            x = x + self._from_own_embedding(x, context)
        return Carry(self._scaled(x), shared), statistics

    def _scaled(self, x: jax.Array) -> jax.Array:
        factor = jax.lax.stop_gradient(self.layer_scalar[...])
        if jax.typeof(factor).sharding.spec.reduced:  # as weights are while their gradients accumulate
            factor = jax.reshard(factor, jax.P())
        x, factor = vary_together((x, factor))
        return (x * factor[0].astype(jnp.float32)).astype(x.dtype)

    @keeping_inputs  # its matmuls are narrow, and its results are not
    def _from_own_embedding(self, x: jax.Array, context: Context) -> jax.Array:
        gate = self.per_layer_input_gate(x, adapter_ids=context.adapter_ids)
        gated = _GATED[self.spec.mlp.activation](
            gate, context.layer_input, implementation=self.self_attn.implementation
        )
        return self.post_per_layer_input_norm(self.per_layer_projection(gated, adapter_ids=context.adapter_ids))

    def _params(self) -> StoredParams:
        return {name.removeprefix("moe."): stored for name, stored in super()._params().items()}
