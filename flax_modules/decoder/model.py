"""The decoder and its blocks."""

import functools
import os
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from flax_modules.checkpoints import sources
from flax_modules.decoder import batches, checkpoint
from flax_modules.decoder.attention import Attention, Tables
from flax_modules.decoder.config import DecoderConfig
from flax_modules.decoder.inputs import Batch
from flax_modules.layers import arguments
from flax_modules.layers.mlp import GatedMLP
from flax_modules.layers.norm import RMSNorm
from flax_modules.layers.parameters import Layer, Weights
from flax_modules.layers.vocabulary import Embedding, LMHead
from flax_modules.lora import manage as lora
from flax_modules.parallel.placement import DEFAULT_AXIS
from pallas_kernels import Implementation

_DEFAULT_FSDP_AXIS = "fsdp"
# One initialiser for each deviation, so that equal models share their compilations.
_normal = functools.cache(nnx.initializers.normal)


class Block(Layer):
    """Attention, then an MLP."""

    def __init__(
        self, config: DecoderConfig, window: int | None, tiled: bool, linear: dict[str, Any], norm: dict[str, Any]
    ) -> None:
        hidden, wide = config.hidden_size, config.intermediate_size
        self.norms_outputs = config._family.norms_outputs
        self.input_layernorm = RMSNorm(hidden, **norm)
        self.self_attn = Attention(config, window, linear, norm)
        self.post_attention_layernorm = RMSNorm(hidden, **norm)
        mlp: dict[str, Any] = {"activation": config.activation, "use_bias": config.mlp_bias, **linear}
        self.mlp = GatedMLP(hidden, wide, tiled=tiled, **mlp)
        if self.norms_outputs:
            self.pre_feedforward_layernorm = RMSNorm(hidden, **norm)
            self.post_feedforward_layernorm = RMSNorm(hidden, **norm)

    def __call__(
        self, x: jax.Array, tables: Tables, segment_ids: jax.Array | None, adapter_ids: jax.Array | None
    ) -> jax.Array:
        (q, k, v), x = _queries_keys_values(self, x, adapter_ids)
        attended = self.self_attn(q, k, v, tables, segment_ids, adapter_ids)
        if self.norms_outputs:
            normed, x = self.pre_feedforward_layernorm.with_residual(self.post_attention_layernorm(attended), x)
            return x + self.post_feedforward_layernorm(self.mlp(normed, adapter_ids=adapter_ids))
        # The norms' backward kernels add up the gradients of x.
        normed, x = self.post_attention_layernorm.with_residual(_add(x, attended), None)
        return _add(x, self.mlp(normed, adapter_ids=adapter_ids))


def _add(x: jax.Array, product: jax.Array) -> jax.Array:
    """XLA makes this sum in the product's epilogue. Unless both are matrices, it copies `x` for that."""
    width = x.shape[-1]
    total = x.reshape(-1, width) + product.reshape(-1, width)
    return total.reshape(x.shape, out_sharding=jax.typeof(x).sharding)


# The backward pass runs the norm again instead of keeping its output. It needs none of the products again.
@jax.checkpoint
def _queries_keys_values(
    block: Block, x: jax.Array, adapter_ids: jax.Array | None
) -> tuple[tuple[jax.Array, jax.Array, jax.Array], jax.Array]:
    normed, x = block.input_layernorm.with_residual(x, None)
    return block.self_attn.project(normed, adapter_ids), x


# Equal blocks share one trace and one lowering.
_run_block = jax.jit(Block.__call__)


@jax.jit
def _run_block_again_backward(
    block: Block, x: jax.Array, tables: Tables, segment_ids: jax.Array | None, adapter_ids: jax.Array | None
) -> jax.Array:
    # Transposed, this finishes the weights' gradients before the next block starts. XLA may otherwise leave them to
    # the end of the step, and keep every block's recomputed activations until then.
    block, x = jax.lax.optimization_barrier((block, x))
    return jax.checkpoint(Block.__call__)(block, x, tables, segment_ids, adapter_ids)


class Decoder(Layer):
    """A causal language model of the Llama, Mistral, Qwen2, Qwen3 or Gemma 2 family.

    Build and call it under one `jax.set_mesh`, or under none. Every mesh axis but `axis` splits the batch.

    Args:
      remat: Keep only each block's input, and run the block again in the backward pass.
      tiled_mlp: Keep only each MLP's input, and work through its tokens in tiles.
      axis: The mesh axis that splits the heads, the MLPs and the vocabulary. The default may be absent from the mesh.
      fsdp_axis: The mesh axis that splits the matrices at rest. The default may be absent from the mesh.
      lora_rank: Gives every projection of attention and of the MLPs an adapter, as `add_lora` does.
      lora_alpha: By default, `lora_rank`.
      dtype: The dtype to compute in. By default, `param_dtype`.
    """

    def __init__(
        self,
        config: DecoderConfig,
        *,
        remat: bool = False,
        tiled_mlp: bool = False,
        axis: str | None = DEFAULT_AXIS,
        fsdp_axis: str | None = _DEFAULT_FSDP_AXIS,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        if not isinstance(config, DecoderConfig):
            raise TypeError(f"config is a {type(config).__name__}; pass a DecoderConfig, or call from_pretrained.")
        self.config, self.remat = config, remat
        self.axis = _unless_absent(axis, DEFAULT_AXIS)
        shared: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype, "implementation": implementation}
        shared["rngs"] = rngs
        split = {"axis": self.axis, "fsdp_axis": _unless_absent(fsdp_axis, _DEFAULT_FSDP_AXIS), **shared}
        init = _normal(config.initializer_range)
        linear = {"kernel_init": init, **split}
        norm = {"epsilon": config.rms_norm_eps, **config._family.norm_options, **shared}

        sizes = config.vocab_size, config.hidden_size
        self.embed_tokens = Embedding(*sizes, parallel="vocab", gather_output=True, embedding_init=init, **split)
        self.layers = nnx.List(Block(config, window, tiled_mlp, linear, norm) for window in config.windows)
        self.norm = RMSNorm(config.hidden_size, **norm)
        if not config.tie_word_embeddings:
            self.lm_head = LMHead(*sizes, parallel="vocab", gather_output=True, **linear)
        self._add_lora(lora_rank, lora_alpha, rngs)

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike,
        *,
        revision: str | None = None,
        subfolder: str | os.PathLike | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike | None = None,
        local_files_only: bool = False,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        rngs: nnx.Rngs | None = None,
        **options: Any,
    ) -> Self:
        """Loads a Hugging Face checkpoint onto the context mesh. `options` are the constructor's, such as `dtype`.

        Args:
          revision: A branch, tag or commit on the Hub. Every file comes from the one commit that it names.
          subfolder: Where the checkpoint lies inside the folder or repository.
          token: As in `huggingface_hub`, like `cache_dir` and `local_files_only`. A folder needs none of them.
          rngs: Draws the adapters, if `lora_rank` asks for any. By default its seed is 0.
        """
        hub = {"token": token, "cache_dir": cache_dir, "local_files_only": bool(local_files_only)}

        def build(config: DecoderConfig) -> Any:
            model = nnx.eval_shape(lambda: cls(config, rngs=nnx.Rngs(0), **options))
            model._add_lora(lora_rank, lora_alpha, nnx.Rngs(0) if rngs is None else rngs)
            return model

        return checkpoint.load(sources.opened(name_or_folder, subfolder, revision, **hub), build)

    def save_pretrained(self, folder: str | os.PathLike, *, files: Mapping[str, bytes] | None = None) -> None:
        """Writes a checkpoint that transformers loads, all of it or none. Every process must call it.

        Args:
          files: A tokenizer's files, chat templates or `generation_config.json`, by name. They join `config.files`.
        """
        if lora.adapter_count(self):
            raise ValueError("A checkpoint would lose the adapters; call save_lora, then merge_lora or remove_lora.")
        checkpoint.save(folder, self.config, self._weights(), files or {})

    def __call__(
        self,
        ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        adapter_ids: ArrayLike | None = None,
    ) -> jax.Array:
        """The logits, `[batch, sequence, vocab_size]`. Training should call `loss`, which never holds them."""
        packing = {"segment_ids": segment_ids, "position_ids": position_ids}
        x = self.hidden_states(ids, attention_mask, **packing, adapter_ids=adapter_ids)
        is_tied = self.config.tie_word_embeddings
        logits = self.embed_tokens.attend(x) if is_tied else self.lm_head(x, adapter_ids=adapter_ids)
        cap = self.config.final_logit_softcapping
        return logits if cap is None else (cap * jnp.tanh(logits.astype(jnp.float32) / cap)).astype(logits.dtype)

    def loss(
        self,
        ids: ArrayLike,
        labels: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        # Not keyword-only, since NNX's transforms refuse a function that has such an argument with a default.
        segment_ids: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        **options: Any,
    ) -> Any:
        """The cross-entropy of each position against the next label.

        Args:
          ids: `[batch, sequence]`.
          labels: Like `ids`, and not shifted; -100 leaves a token out. By default, `ids`.
          attention_mask: Like `ids`; zero marks padding, which is not attended to, predicted or predicted from.
          segment_ids: Like `ids`. Each run of one id is a document, which is computed as if alone. Negative is padding.
          position_ids: Like `ids`, or one row. Without `segment_ids`, a document starts wherever they stop counting up.
          **options: Those of `fused_linear_cross_entropy`, and `adapter_ids`. Per-token ones go by position, unshifted.
        """
        vocab_size, ignore_index = self.config.vocab_size, options.get("ignore_index", -100)
        batch = Batch.checked(ids, attention_mask, segment_ids, position_ids, vocab_size, self.axis)
        x = self._hidden_states(batch, options.get("adapter_ids"))
        targets = batch.next_labels(ids if labels is None else labels, vocab_size, ignore_index, self.axis)
        head = self.embed_tokens if self.config.tie_word_embeddings else self.lm_head
        options = {"softcap": self.config.final_logit_softcapping, **options}
        return head.loss(x, targets, **options)

    def hidden_states(
        self,
        ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        adapter_ids: ArrayLike | None = None,
    ) -> jax.Array:
        """The last norm's output, `[batch, sequence, hidden_size]`. It means nothing at padded positions.

        `adapter_ids`, `[batch]` or like `ids`, chooses from the adapters of `stack_lora`; -1 is none.
        """
        batch = Batch.checked(ids, attention_mask, segment_ids, position_ids, self.config.vocab_size, self.axis)
        return self._hidden_states(batch, adapter_ids)

    def _hidden_states(self, batch: Batch, adapter_ids: ArrayLike | None) -> jax.Array:
        chosen = None if adapter_ids is None else self._chosen_adapters(adapter_ids, batch.ids.shape)
        if batch.real is None:
            return self._transform(batch, jnp.arange(batch.ids.shape[1])[None], chosen)
        order = batches.padding_last(batch.real)
        batch = jax.tree.map(lambda array: batches.reorder(array, order), batch._replace(real=None))
        chosen = batches.reorder(chosen, order) if chosen is not None and chosen.ndim == 2 else chosen
        return batches.reorder(self._transform(batch, order, chosen), jnp.argsort(order, axis=1))

    def _transform(self, batch: Batch, places: jax.Array, adapter_ids: jax.Array | None) -> jax.Array:
        ids, (positions, segment_ids) = batch.ids, batch.locate(places)
        config, x = self.config, self.embed_tokens(ids)
        if config.pad_token_id is not None:
            x = jnp.where((ids == config.pad_token_id % config.vocab_size)[..., None], jax.lax.stop_gradient(x), x)
        if config._family.scales_embeddings:
            x *= jnp.asarray(config.hidden_size**0.5, x.dtype)
        tables = config.rope_tables(positions)
        run = _run_block_again_backward if self.remat else _run_block
        for block in self.layers:
            x = run(block, x, tables, segment_ids, adapter_ids)
        return self.norm(x)

    def _add_lora(self, rank: int | None, alpha: float | None, rngs: nnx.Rngs) -> None:
        if rank is not None:
            lora.add_lora(self, arguments.positive("lora_rank", rank), alpha=alpha, rngs=rngs)
        elif alpha is not None:
            raise ValueError(f"lora_alpha={alpha} has no effect without an adapter; pass lora_rank as well.")

    def _chosen_adapters(self, adapter_ids: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
        if not (count := lora.adapter_count(self)):
            raise ValueError("adapter_ids is given, but the model has no adapter; call stack_lora first.")
        chosen = arguments.adapter_ids(adapter_ids, count)
        if chosen.ndim and chosen.shape != shape[: chosen.ndim]:
            raise ValueError(f"adapter_ids has shape {chosen.shape}; it must be {shape[:1]} or {shape}.")
        return batches.spread(chosen, self.axis) if chosen.ndim else chosen

    def _weights(self) -> Weights:
        parts: dict[str, Layer] = {"model.embed_tokens": self.embed_tokens}
        parts |= {f"model.layers.{index}": block for index, block in enumerate(self.layers)}
        parts |= {"model.norm": self.norm} | ({} if self.config.tie_word_embeddings else {"lm_head": self.lm_head})
        return {f"{name}.{key}": weight for name, part in parts.items() for key, weight in part._weights().items()}


def _unless_absent(axis: str | None, default: str) -> str | None:
    return None if axis == default and axis not in jax.sharding.get_abstract_mesh().axis_names else axis
