"""The models, and each one's step in JAX: `(weights, ids) -> (loss, gradients)`, both under transformers' names."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks import documents
from benchmarks.case import normal
from benchmarks.model import plain
from flax_modules import Decoder, DecoderConfig, add_lora
from flax_modules.decoder.families.gemma4 import Gemma4Settings
from flax_modules.decoder.families.qwen3_5 import Qwen35Settings

type Weights = dict[str, jax.Array]
type Step = Callable[..., tuple[Any, dict[str, Any]]]

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_BUFFERS = ".layer_scalar", ".selection_bias"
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
LLAMA_8B_EIGHT_LAYERS = dataclasses.replace(
    LLAMA_1B, hidden_size=4096, intermediate_size=14336, num_hidden_layers=8, tie_word_embeddings=False
)
LLAMA_8B = dataclasses.replace(LLAMA_8B_EIGHT_LAYERS, num_hidden_layers=32)
LLAMA_70B = dataclasses.replace(
    LLAMA_8B, hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64
)
SMOLLM2_135M = DecoderConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    rms_norm_eps=1e-5,
    rope_theta=1e5,
    tie_word_embeddings=True,
)
QWEN3_06B = DecoderConfig(
    model_type="qwen3",
    vocab_size=151936,
    hidden_size=1024,
    intermediate_size=3072,
    num_hidden_layers=28,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
    rope_theta=1e6,
    tie_word_embeddings=True,
)
QWEN3_30B_EIGHT_LAYERS = DecoderConfig(
    model_type="qwen3_moe",
    vocab_size=151936,
    hidden_size=2048,
    intermediate_size=6144,
    num_hidden_layers=8,
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=128,
    rope_theta=1e6,
    num_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=768,
    norm_topk_prob=True,
)
QWEN35_08B = DecoderConfig(
    model_type="qwen3_5_text",
    vocab_size=248320,
    hidden_size=1024,
    intermediate_size=3584,
    num_hidden_layers=24,
    num_attention_heads=8,
    num_key_value_heads=2,
    head_dim=256,
    layer_types=(*["linear_attention"] * 3, "full_attention") * 6,
    rope_theta=1e7,
    partial_rotary_factor=0.25,
    tie_word_embeddings=True,
    family_settings=Qwen35Settings(linear_num_value_heads=16),
)
GEMMA4_E2B = DecoderConfig(
    model_type="gemma4_text",
    vocab_size=262144,
    hidden_size=1536,
    intermediate_size=6144,
    num_hidden_layers=35,
    num_attention_heads=8,
    num_key_value_heads=1,
    head_dim=256,
    activation="gelu_tanh",
    tie_word_embeddings=True,
    sliding_window=512,
    layer_types=(*["sliding_attention"] * 4, "full_attention") * 7,
    rope_theta=1e6,
    rope_scaling={"rope_type": "proportional", "partial_rotary_factor": 0.25},
    rope_local_base_freq=1e4,
    final_logit_softcapping=30.0,
    pad_token_id=0,
    family_settings=Gemma4Settings(num_kv_shared_layers=20, use_double_wide_mlp=True),
)
GLM_FLASH_SIX_LAYERS = DecoderConfig(
    model_type="glm4_moe_lite",
    vocab_size=154880,
    hidden_size=2048,
    intermediate_size=10240,
    num_hidden_layers=6,
    num_attention_heads=20,
    head_dim=64,
    rms_norm_eps=1e-5,
    rope_theta=1e6,
    num_experts=64,
    num_experts_per_tok=4,
    moe_intermediate_size=1536,
    norm_topk_prob=True,
    mlp_only_layers=(0,),
)
_SMALL_SETTINGS = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
_SMALL_SETTINGS |= {"global_head_dim": 32, "hidden_size_per_layer_input": 8}
_SMALL_SETTINGS |= {"q_lora_rank": 24, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "v_head_dim": 24}


def shrunk(config: DecoderConfig) -> DecoderConfig:
    """One small layer of each kind."""
    sizes: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 500}
    sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16} if config.num_experts else {}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": config.num_key_value_heads and 1, "head_dim": None}
    return _replaced(shallow(config), **sizes, **_SMALL_SETTINGS)


def shallow(config: DecoderConfig, at_least: int = 1) -> DecoderConfig:
    """One layer of each kind, and a small vocabulary."""
    kinds = config.layer_types and tuple(dict.fromkeys(config.layer_types))
    changes = {"vocab_size": 512, "vocab_size_per_layer_input": 512}
    if kinds and getattr(config.family_settings, "num_kv_shared_layers", 0):
        # A layer keeps its keys and values to itself, shares them, or reads shared ones.
        changes["num_kv_shared_layers"], kinds = len(kinds), kinds * 3
    layers = len(kinds) if kinds else max(at_least, len(set(config.expert_layers)))
    return _replaced(config, num_hidden_layers=layers, layer_types=kinds, **changes)


def _replaced(config: DecoderConfig, **changes: Any) -> DecoderConfig:
    """Each change goes to `config` or to its family's settings, if either has that field."""

    def known_to(record: Any) -> dict[str, Any]:
        return {name: value for name, value in changes.items() if name in vars(record)}

    settings = config.family_settings
    settings = settings and dataclasses.replace(settings, **known_to(settings))
    return dataclasses.replace(config, family_settings=settings, **known_to(config))


TINY = shrunk(LLAMA_1B)


def inputs(
    config: DecoderConfig, batch: int, length: int, key: jax.Array, lora_rank: int | None = None
) -> tuple[Weights, jax.Array, jax.Array]:
    """Random weights with `[in, out]` kernels, the embedding padded as ours stores it, and ids."""
    shapes = _shapes(config, lora_rank)
    *keys, ids_key = jax.random.split(key, len(shapes) + 1)
    # Gemma's norms add the 1 themselves, as do Qwen3.5's but the gated one.
    ones = "linear_attn.norm.weight" if config.spec.norm.offset else ""
    weights = {
        name: _weight(key, like.shape, like.dtype, config.initializer_range, name.endswith(ones) and like.ndim == 1)
        for key, (name, like) in zip(keys, shapes.items(), strict=True)
    }
    if config.model_type == GEMMA4_E2B.model_type:
        # It leaves the scores' scale to these. Without one, the softmax is so sharp that rounding decides the result.
        weights |= {name: each * len(each) ** -0.5 for name, each in weights.items() if name.endswith("k_norm.weight")}
    table = weights[EMBEDDING][: config.vocab_size]
    padded = jnp.pad(table, ((0, len(weights[EMBEDDING]) - len(table)), (0, 0)))
    return weights | {EMBEDDING: table}, padded, jax.random.randint(ids_key, (batch, length), 0, config.vocab_size)


def ours(config: DecoderConfig, *, packed: bool = False, lora_rank: int | None = None, **options: Any) -> Step:
    """With `lora_rank`, only the adapters have gradients."""

    def is_trained(name: str) -> bool:
        return ".lora_" in name if lora_rank else not name.endswith(_BUFFERS)

    def loss(trained: Weights, frozen: Weights, ids: jax.Array) -> jax.Array:
        return decoder(config, trained | frozen, lora_rank, **options).loss(ids, **_packing(ids) if packed else {})

    def step(weights: Weights, padded: jax.Array, ids: jax.Array) -> tuple[jax.Array, Weights]:
        weights = weights | {EMBEDDING: padded}
        frozen = {name: weight for name, weight in weights.items() if not is_trained(name)}
        return jax.value_and_grad(loss)({name: weights[name] for name in weights.keys() - frozen}, frozen, ids)

    return step


def decoder(config: DecoderConfig, weights: Weights, lora_rank: int | None = None, **options: Any) -> Decoder:
    empty = abstract(config, **options)
    model = jax.tree.unflatten(jax.tree.structure(empty), [weights[name] for name in _by_name(empty)])
    for name, factor in _add_adapters(model, lora_rank).items() if lora_rank else ():
        factor.set_value(weights[name])
    return model


def abstract(config: DecoderConfig, param_dtype: Any = jnp.bfloat16, **options: Any) -> Decoder:
    return nnx.eval_shape(lambda: Decoder(config, param_dtype=param_dtype, rngs=nnx.Rngs(0), **options))


def as_one_loop(config: DecoderConfig, weights: Weights, padded: jax.Array, ids: jax.Array) -> tuple[Any, jax.Array]:
    """The arguments of `Decoder.loss` with `scan_layers=True`, for a model whose layers are all alike."""

    def leaf(name: str) -> jax.Array:
        if ".layers.0." not in name:
            return padded if name == EMBEDDING else weights[name]
        return jnp.stack([weights[name.replace(".0.", f".{index}.")] for index in range(config.num_hidden_layers)])

    empty = abstract(config, scan_layers=True)
    return jax.tree.unflatten(jax.tree.structure(empty), map(leaf, _by_name(empty))), ids


def plain_jax(config: DecoderConfig, *, remat: bool = False) -> Step:
    loss = functools.partial(plain.loss, config, remat=remat)
    return lambda weights, padded, ids: jax.value_and_grad(loss)(weights, ids)


@jax.jit(static_argnums=(1, 2, 3, 4))
def _weight(key: jax.Array, shape: tuple[int, ...], dtype: Any, scale: float, around_one: bool) -> jax.Array:
    return normal(key, shape, dtype, scale) + around_one


@functools.cache
def _shapes(config: DecoderConfig, lora_rank: int | None) -> dict[str, jax.ShapeDtypeStruct]:
    def factors(model: Decoder) -> Weights:
        adapters = _add_adapters(nnx.clone(model), lora_rank) if lora_rank else {}
        return {name: factor[...] for name, factor in adapters.items()}

    model = abstract(config)
    return _by_name(model) | jax.eval_shape(factors, model)


def _packing(ids: jax.Array) -> dict[str, jax.Array]:
    """Behind a barrier, so that XLA works out nothing from them beforehand."""
    return {"position_ids": jax.lax.optimization_barrier(jnp.tile(documents.position_ids(ids.shape[1]), (len(ids), 1)))}


def _add_adapters(model: Decoder, rank: int) -> dict[str, nnx.LoRAParam]:
    """Adapts every projection, and gives the factors by PEFT's names."""
    add_lora(model, rank, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    return {
        f"model.{'.'.join(map(str, path[:-1]))}.lora_{str(path[-1])[-1].upper()}.default.weight": node
        for path, node in nnx.iter_graph(model)
        if isinstance(node, nnx.LoRAParam)
    }


def _by_name(model: Decoder) -> dict[str, Any]:
    """The model's leaves, in order. A stack of layers goes by its first one."""
    leaves, structure = jax.tree.flatten(model)
    names: dict[int, str] = {}
    for name, stored in jax.tree.unflatten(structure, range(len(leaves)))._params().items():
        for suffix, part in stored.parts.items():
            names.setdefault(part.param.get_value(), name + suffix)
    return {names[place]: leaf for place, leaf in enumerate(leaves)}
