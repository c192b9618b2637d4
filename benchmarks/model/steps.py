"""Each contender's training step: `(weights, ids) -> (loss, gradients)`, both under transformers' names."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks import documents
from benchmarks.case import normal
from benchmarks.model import plain
from flax_modules import Decoder, DecoderConfig
from flax_modules.decoder import config_json

type Weights = dict[str, jax.Array]
type Step = Callable[..., tuple[Any, dict[str, Any]]]

EMBEDDING = "model.embed_tokens.weight"
# As examples/train.py compiles its step.
CUBLAS_ONLY: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False}
LLAMA_1B = DecoderConfig(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    rms_norm_eps=1e-5,
    rope_theta=500000.0,
    tie_word_embeddings=True,
)
GEMMA2_2B = DecoderConfig(
    model_type="gemma2",
    vocab_size=256000,
    hidden_size=2304,
    intermediate_size=9216,
    num_hidden_layers=26,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=256,
    activation="gelu_tanh",
    tie_word_embeddings=True,
    sliding_window=4096,
    layer_types=("sliding_attention", "full_attention") * 13,
    query_pre_attn_scalar=256,
    attn_logit_softcapping=50.0,
    final_logit_softcapping=30.0,
)


def shrunk(config: DecoderConfig) -> DecoderConfig:
    """One small layer of the same kind."""
    sizes: dict[str, Any] = {"vocab_size": 500, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    heads: dict[str, Any] = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": None}
    return dataclasses.replace(config, **sizes, **heads, layer_types=config.layer_types and config.layer_types[:1])


TINY = shrunk(LLAMA_1B)


def inputs(config: DecoderConfig, batch: int, length: int, key: jax.Array) -> tuple[Weights, jax.Array, jax.Array]:
    """Random weights with `[in, out]` kernels, the embedding padded as ours stores it, and ids."""
    shapes = _by_name(_abstract(config))
    *keys, ids_key = jax.random.split(key, len(shapes) + 1)
    # Gemma's norms add the 1 themselves.
    one = config.model_type != "gemma2"
    weights = {
        name: normal(key, shape.shape, scale=config.initializer_range) + (one and shape.ndim == 1)
        for key, (name, shape) in zip(keys, shapes.items(), strict=True)
    }
    table = weights[EMBEDDING][: config.vocab_size]
    padded = jnp.pad(table, ((0, len(weights[EMBEDDING]) - len(table)), (0, 0)))
    return weights | {EMBEDDING: table}, padded, jax.random.randint(ids_key, (batch, length), 0, config.vocab_size)


def ours(config: DecoderConfig, *, packed: bool = False, **options: Any) -> Step:
    def loss(weights: Weights, ids: jax.Array) -> jax.Array:
        abstract = _abstract(config, **options)
        leaves = [weights[name] for name in _by_name(abstract)]
        return jax.tree.unflatten(jax.tree.structure(abstract), leaves).loss(ids, **_packing(ids) if packed else {})

    return lambda weights, padded, ids: jax.value_and_grad(loss)(weights | {EMBEDDING: padded}, ids)


def as_one_loop(config: DecoderConfig, weights: Weights, padded: jax.Array, ids: jax.Array) -> tuple[Any, jax.Array]:
    """The arguments of `Decoder.loss` with `scan_layers=True`, for a model whose layers are all alike."""

    def leaf(name: str) -> jax.Array:
        if ".layers.0." not in name:
            return padded if name == EMBEDDING else weights[name]
        return jnp.stack([weights[name.replace(".0.", f".{index}.")] for index in range(config.num_hidden_layers)])

    abstract = _abstract(config, scan_layers=True)
    return jax.tree.unflatten(jax.tree.structure(abstract), map(leaf, _by_name(abstract))), ids


def plain_jax(config: DecoderConfig, *, remat: bool = False) -> Step:
    loss = functools.partial(plain.loss, config, remat=remat)
    return lambda weights, padded, ids: jax.value_and_grad(loss)(weights, ids)


def in_torch_order(weights: Weights, padded: jax.Array, ids: jax.Array) -> tuple[Weights, jax.Array]:
    return {name: weight.T if "_proj" in name else weight for name, weight in weights.items()}, ids


def transformers_with_liger(config: DecoderConfig, *, packed: bool = False) -> Step:
    from liger_kernel import transformers as liger

    family = config.model_type
    modeling = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    stock_layers = {name: layer for name, layer in vars(modeling).items() if name.endswith(("RMSNorm", "MLP"))}
    getattr(liger, f"apply_liger_kernel_to_{family}")()
    # SDPA has no softcap, and would pack through a dense mask.
    model = empty_transformers_model(config, "flex_attention" if packed or config.attn_logit_softcapping else "sdpa")
    # Liger replaces them for the whole process, in which other cases time the stock ones.
    vars(modeling).update(stock_layers)
    return _transformers_step(model, packed)


def transformers_with_ours(config: DecoderConfig, **options: Any) -> Step:
    """`options` are those of `patch_model`."""
    import interop

    interop.patch_model(model := empty_transformers_model(config), **options)
    return _transformers_step(model, packed=False)


def _transformers_step(model: Any, packed: bool) -> Step:
    import torch

    @functools.cache
    def positions_like(shape: tuple[int, int], device: Any) -> Any:
        return torch.from_numpy(documents.position_ids(shape[1])).long().repeat(shape[0], 1).to(device)

    def step(weights: dict[str, Any], ids: Any) -> tuple[Any, dict[str, Any]]:
        if model.get_parameter(EMBEDDING).data_ptr() != weights[EMBEDDING].data_ptr():
            assign_weights(model, weights)
        positions = positions_like(ids.shape, ids.device) if packed else None
        labels = ids if positions is None else ids.masked_fill(positions == 0, -100)
        loss = model(input_ids=ids, position_ids=positions, labels=labels, use_cache=False).loss
        gradients = zip(weights, torch.autograd.grad(loss, [*map(model.get_parameter, weights)]), strict=True)
        return loss, {name: gradient.T if "_proj" in name else gradient for name, gradient in gradients}

    return step


def empty_transformers_model(config: DecoderConfig, attention: str = "sdpa") -> Any:
    import torch
    import transformers

    settings = transformers.AutoConfig.for_model(**config_json.to_json(config, "float32"))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(settings, attn_implementation=attention)
    if hasattr(model.model.embed_tokens, "embed_scale"):
        model.model.embed_tokens.embed_scale = torch.tensor(config.hidden_size**0.5)
    model.model.rotary_emb = type(model.model.rotary_emb)(settings)
    return model.train()


def assign_weights(model: Any, weights: dict[str, Any]) -> None:
    """Makes the tensors of `weights` the parameters of a transformers model with a tied head."""
    model.load_state_dict(weights | {"lm_head.weight": weights[EMBEDDING]}, assign=True)
    model.lm_head.weight = model.model.embed_tokens.weight
    model.to(weights[EMBEDDING].device)


def _packing(ids: jax.Array) -> dict[str, jax.Array]:
    """Behind a barrier, so that XLA works out nothing from them beforehand."""
    return {"position_ids": jax.lax.optimization_barrier(jnp.tile(documents.position_ids(ids.shape[1]), (len(ids), 1)))}


def _abstract(config: DecoderConfig, **options: Any) -> Decoder:
    return nnx.eval_shape(lambda: Decoder(config, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0), **options))


def _by_name(model: Decoder) -> dict[str, Any]:
    """The model's leaves, in order."""
    return {
        f"model.{jax.tree_util.keystr(path[:-2], simple=True, separator='.')}.weight": leaf
        for path, leaf in jax.tree.leaves_with_path(model)
    }
