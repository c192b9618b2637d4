"""Tiny random transformers models, and the comparison with them."""

import copy
import json

import jax
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
import torch
import transformers

from tests.support.accuracy import relative_error

VOCAB, LENGTH = 67, 12
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
_ROUTING = {"num_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
_TOKENS = {"pad_token_id": 3, "bos_token_id": 1, "eos_token_id": 2}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_HYBRID |= {"linear_key_head_dim": 6, "linear_value_head_dim": 4}
_SHARED_EXPERT = {"moe_intermediate_size": 12, "shared_expert_intermediate_size": 8, **_ROUTING}
_MROPE = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.75}
_MROPE |= {"mrope_section": [1, 1, 1], "mrope_interleaved": True}
_SIGMOID = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 8, "rms_norm_eps": 1e-2}
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 12, "qk_nope_head_dim": 6, "qk_rope_head_dim": 8, **_SIGMOID}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 40.0, "original_max_position_embeddings": 4}


def _by_kind(full):
    local = {"rope_type": "default", "rope_theta": 20.0}
    return {"full_attention": {"rope_theta": 300.0, **full}, "sliding_attention": local}


_GEMMA4 = {"sliding_window": 5, "final_logit_softcapping": 2.0, "global_head_dim": 12, "attention_k_eq_v": True}
_GEMMA4 |= {"rope_parameters": _by_kind({"rope_type": "proportional", "partial_rotary_factor": 0.5})}

SETTINGS = {
    "llama": {
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **_LLAMA3},
        "attention_bias": True,
        "mlp_bias": True,
        "pad_token_id": 3,
    },
    "mistral": {"sliding_window": 5, "hidden_act": "gelu"},
    "ministral": {"sliding_window": 5, "layer_types": ["full_attention", "sliding_attention"]},
    "qwen2": {"tie_word_embeddings": True, **_WINDOW},
    "qwen3": {
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0},
        "max_position_embeddings": 64,
        "rms_norm_eps": 1e-2,
    },
    "gemma2": {
        "sliding_window": 5,
        "query_pre_attn_scalar": 5,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 2.0,
    },
    "gemma3_text": {
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": _by_kind({"rope_type": "linear", "factor": 3.0}),
        "query_pre_attn_scalar": 5,
        "final_logit_softcapping": 2.0,
    },
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "vocab_size_per_layer_input": VOCAB,
        "hidden_size_per_layer_input": 6,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 12,
        **_GEMMA4,
    },
    "gemma4_unified_text": {"num_global_key_value_heads": 1, "attention_bias": True, **_GEMMA4},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5, **_TOKENS},
    "phi3": {
        "hidden_size": 32,
        "sliding_window": 5,
        "rope_parameters": {"rope_type": "longrope", "short_factor": [1, 2, 3], "long_factor": [2, 4, 7]},
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 8,
        "max_position_embeddings": 64,
        **_TOKENS,
    },
    "olmo2": {"attention_bias": True, **_TOKENS},
    "olmo3": {
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": _by_kind({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}),
        "max_position_embeddings": 64,
        **_TOKENS,
    },
    "granite": {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.22,
        "logits_scaling": 0.6,
        "tie_word_embeddings": True,
    },
    "qwen3_moe": {"moe_intermediate_size": 12, "use_sliding_window": True, "sliding_window": 5, **_ROUTING},
    "gpt_oss": {"sliding_window": 5, **_ROUTING},
    "mixtral": {"sliding_window": 5, **_ROUTING},
    "qwen3_5_text": {"rope_parameters": _MROPE, "tie_word_embeddings": True, **_HYBRID},
    "qwen3_5_moe_text": {"rope_parameters": _MROPE, "linear_conv_kernel_dim": 3, **_HYBRID, **_SHARED_EXPERT},
    "qwen3_next": {
        "attention_bias": True,
        "norm_topk_prob": False,
        "mlp_only_layers": [1],
        **_HYBRID,
        **_SHARED_EXPERT,
    },
    "deepseek_v3": {
        "rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
        "max_position_embeddings": 160,
        "q_lora_rank": 8,
        "v_head_dim": 4,
        "attention_bias": True,
        "first_k_dense_replace": 1,
        "n_group": 4,
        "topk_group": 2,
        **_LATENT,
    },
    "glm4_moe_lite": {
        "q_lora_rank": None,
        "v_head_dim": 16,
        "rope_interleave": False,
        "mlp_layer_types": ["sparse", "dense"],
        "n_shared_experts": 2,
        "norm_topk_prob": False,
        **_LATENT,
    },
    "glm4_moe": {"attention_bias": True, "use_qk_norm": True, "n_group": 2, "routed_scaling_factor": 1.5, **_SIGMOID},
    "ministral3": {
        "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4},
        "max_position_embeddings": 160,
        "sliding_window": 5,
    },
}


def random_model(family, scale=0.35, **changes):
    """By default, scores and logits have a deviation of about 2, so that they saturate Gemma's caps."""
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(_SIZES | SETTINGS[family] | changes))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            adds_one = family.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next")) and "linear_attn" not in name
            # A slow decay, so that a state which leaks is seen.
            centre = -2.0 if name.endswith("A_log") else float("norm" in name and not adds_one)
            parameter.copy_(centre + scale * torch.randn(parameter.shape, generator=generator))
        for buffer in stored_buffers(model).values():
            buffer += scale * torch.randn(buffer.shape, generator=generator)
    return model


def steady_model(family, scale, sizes, **changes):
    """With those of `sizes` that the family has, no auxiliary loss, and scores that magnify no rounding."""
    known = {name for name, value in (_SIZES | SETTINGS[family]).items() if value}
    sizes = {name: value for name, value in (sizes | {"output_router_logits": False}).items() if name in known}
    model = random_model(family, scale, **sizes | changes)
    return with_soft_scores(model) if family.startswith("gemma4") else model


def with_soft_scores(gemma4):
    """Nothing else scales its scores, and sharp ones magnify every rounding."""
    for layer in gemma4.model.layers:
        layer.self_attn.q_norm.weight.data *= layer.self_attn.head_dim**-0.5
    return gemma4


def every_expert(family):
    """Settings under which no rounding sends a token to another expert, which would swamp all other errors."""
    choices = {"n_routed_experts": 4, "num_experts_per_tok": 4, "top_k_experts": 4, "n_group": 1, "topk_group": 1}
    return {name: value for name, value in choices.items() if name in SETTINGS[family]}


def stored_buffers(model):
    stored = model.state_dict()
    return {name: buffer for name, buffer in model.named_buffers() if name in stored}


def load_in_transformers(name_or_folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        name_or_folder, dtype=torch.float32, attn_implementation="eager"
    )


def slow(*values):
    """A case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes):
    path = folder / "model.safetensors"
    tensors = safetensors.numpy.load_file(path) | changes
    safetensors.numpy.save_file({name: value for name, value in tensors.items() if value is not None}, path)


def tokenizer_files(word):
    """A tokenizer and a chat template that know only `word`."""
    return {
        "tokenizer.json": tokenizers.Tokenizer(tokenizers.models.WordLevel({word: 0}, word)).to_str().encode(),
        "tokenizer_config.json": b'{"tokenizer_class": "PreTrainedTokenizerFast"}',
        "chat_template.jinja": word.encode(),
    }


def logits(reference):
    return reference(input_ids=torch.tensor(batch()[0])).logits.detach().numpy()


def batch(rows=4, length=LENGTH):
    """Ids, among them both families' padding ids, and other labels, some ignored."""
    random = np.random.default_rng(0)
    ids, labels = random.integers(VOCAB, size=(2, rows, length))
    ids[0, 1:3] = 0, 3
    labels[0, 4:7] = -100
    return ids, labels


def expected(model, ids, labels, **arrays):
    tensors = {name: torch.tensor(array) for name, array in {"input_ids": ids, "labels": labels, **arrays}.items()}
    output = model(**tensors, use_cache=False)
    return output.loss.item(), gradients_of(model, output.loss), output.logits.detach().float().numpy()


def gradients_of(model, loss):
    model.zero_grad()
    loss.backward()
    gradients = {name: parameter.grad.float().numpy() for name, parameter in model.named_parameters()}
    gradients |= {name: np.zeros(buffer.shape) for name, buffer in stored_buffers(model).items()}
    return with_our_names(gradients, model.config)


def with_our_names(arrays, config):
    """transformers' parameters as `export_weights` has them, which differs for experts and packed projections."""
    ours = {}
    for name, array in arrays.items():
        name = name.replace("e_score_correction_bias", "selection_bias").replace(".shared_experts.", ".shared_expert.")
        prefix, _, last = name.replace(".mlp.gate.", ".mlp.router.").rpartition(".")
        if hasattr(config, "linear_num_key_heads") and (pieces := _hybrid_parts(prefix, array, config)):
            ours |= {f"{prefix.rpartition('.')[0]}.{part}.{last}": piece for part, piece in pieces.items()}
            continue
        if prefix.endswith(("qkv_proj", "gate_up_proj")):
            parts = ["q", "k", "v"] if "qkv" in prefix else ["gate", "up"]
            queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
            pieces = zip(parts, np.split(array, [queries, queries + keys] if "qkv" in prefix else 2), strict=True)
            ours |= {f"{prefix.rpartition('.')[0]}.{part}_proj.weight": piece for part, piece in pieces}
            continue
        if not prefix.endswith(".experts"):
            ours[f"{prefix}.{last}"] = array
            continue
        kind, parts = "bias" if last.endswith("bias") else "weight", last.partition("_proj")[0].split("_")
        if config.model_type == "gpt_oss":
            pieces = [np.moveaxis(array[..., index :: len(parts)], -1, 1) for index in range(len(parts))]
        else:
            pieces = np.split(array, len(parts), axis=1)
        ours |= {f"{prefix}.{part}_proj.{kind}": piece for part, piece in zip(parts, pieces, strict=True)}
    return ours


def _hybrid_parts(layer, array, config):
    """Splits a projection's rows as transformers splits its outputs."""
    if layer.endswith("q_proj"):
        by_head = array.reshape(config.num_attention_heads, 2, config.head_dim, *array.shape[1:])
        return {"q_proj": np.concatenate(by_head[:, 0]), "output_gate": np.concatenate(by_head[:, 1])}
    if not (letters := layer.partition(".in_proj_")[2]):
        return None
    keys, heads = config.linear_num_key_heads * config.linear_key_head_dim, config.linear_num_value_heads
    widths = dict(zip("qkvzba", np.repeat([keys, heads * config.linear_value_head_dim, heads], 2), strict=True))
    groups = config.linear_num_key_heads if config.model_type == "qwen3_next" else 1
    edges = np.cumsum([widths[letter] // groups for letter in letters])[:-1]
    pieces = np.split(array.reshape(groups, -1, array.shape[1]), edges, axis=1)
    return {f"in_proj_{letter}": np.concatenate(piece) for letter, piece in zip(letters, pieces, strict=True)}


@jax.jit
def loss_and_gradients(model, ids, labels, attention_mask=None):
    return jax.value_and_grad(lambda model: model.loss(ids, labels, attention_mask=attention_mask))(model)


def assert_agrees(ours, theirs, tolerance=1e-4):
    (loss, gradients), (their_loss, their_gradients, _) = ours, theirs
    assert abs(float(loss) - their_loss) < 1e-4
    gradients = gradients.export_weights()
    assert gradients.keys() == their_gradients.keys()
    errors = {name: relative_error(gradients[name], their_gradients[name]) for name in gradients}
    assert {name: error for name, error in errors.items() if not error < tolerance} == {}
    return abs(float(loss) - their_loss), max(errors.values())
