"""Translates between `DecoderConfig` and transformers' `config.json`, in its older and newer spellings."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from flax_modules.decoder import rope_json
from flax_modules.decoder.config import FAMILIES_WITH, FULL, MODEL_TYPES, SLIDING, DecoderConfig
from flax_modules.layers import arguments

WIDTHS = ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
_ARCHITECTURES = {name: f"{name.capitalize()}ForCausalLM" for name in MODEL_TYPES}
_ACTIVATIONS = {
    "silu": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu_exact",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_python": "gelu_exact",
}
# What transformers assumes for an entry that the file leaves out, where `DecoderConfig` would assume otherwise.
_QWEN = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28, "max_position_embeddings": 32768}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131072},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "gemma2": {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
        "pad_token_id": 0,
        "query_pre_attn_scalar": 256,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "max_position_embeddings": 8192,
    },
}
# Each changes what the model computes, if it is set.
_UNSUPPORTED = ("quantization_config", "use_bidirectional_attention", "per_layer_config")
_FIELDS = {
    field.name: field for field in dataclasses.fields(DecoderConfig) if field.name not in ("activation", "extras")
}
# Entries that `to_json` writes afresh, or that would be stale.
_TRANSLATED = (
    "architectures",
    "rope_parameters",
    "dtype",
    "torch_dtype",
    "transformers_version",
    "transformers_weights",
    "_name_or_path",
)


def require_supported(given: Mapping[str, Any]) -> None:
    """The checks whose cost does not grow with the sizes that `given` claims."""
    family = given.get("model_type")
    if family not in MODEL_TYPES:
        raise ValueError(f"model_type={family!r} is not supported; the decoder reads {', '.join(MODEL_TYPES)}.")
    known = _ARCHITECTURES[family], _ARCHITECTURES[family].replace("ForCausalLM", "Model")
    architectures = given.get("architectures") or known
    if not {name.lower() for name in known} & {str(name).lower() for name in architectures}:
        raise ValueError(f"architectures={architectures!r} is not supported; the decoder is a {known[0]}.")
    for name in _UNSUPPORTED:
        if given.get(name):
            raise ValueError(f"{name}={given[name]!r} is not supported; use a checkpoint without it.")
    if not given.get("is_causal", True):
        raise ValueError(f"is_causal={given['is_causal']!r} is not supported; no token attends to a later one.")
    required = [name for name, field in _FIELDS.items() if field.default is dataclasses.MISSING]
    if missing := [name for name in required if name not in given]:
        raise ValueError(f"{', '.join(missing)} must be given.")
    for name in (*required, *(name for name in WIDTHS if given.get(name) is not None)):
        arguments.positive(name, given[name])
    _activation(given, family)
    rope_json.read(_DEFAULTS[family] | dict(given))


def from_json(given: Mapping[str, Any]) -> DecoderConfig:
    """`given` has passed `require_supported`."""
    family = given["model_type"]
    entries = _DEFAULTS[family] | dict(given)
    # Like transformers, ignore a setting that this family does not have.
    settings = {name: entries[name] for name in _fields_of(family) if name in entries}
    settings["rope_theta"], settings["rope_scaling"], unused = rope_json.read(entries)
    settings["activation"] = _activation(given, family)
    extras = _extras(given, family) | ({"rope_scaling": unused} if unused else {})
    _warn_of_what_is_ignored(given, unused)
    if family.startswith("qwen"):
        arguments.require_choice("use_sliding_window", entries.get("use_sliding_window"), (False, True, None))
        if not entries.get("use_sliding_window"):
            settings["sliding_window"] = None
    if family == "gemma2" and extras.get("hidden_act") == _activation_name(settings["activation"]):
        del extras["hidden_act"]
    config = DecoderConfig(**settings, extras=extras)
    if config.layer_types is not None or config.sliding_window is None or family == "mistral":
        return config
    if family != "gemma2" and not isinstance(entries["max_window_layers"], int):
        raise ValueError(f"max_window_layers={entries['max_window_layers']!r} must be an integer.")
    layers = range(config.num_hidden_layers)
    slides = [index % 2 == 0 if family == "gemma2" else index >= entries["max_window_layers"] for index in layers]
    return dataclasses.replace(config, layer_types=tuple(SLIDING if slide else FULL for slide in slides))


def to_json(config: DecoderConfig, dtype: str) -> dict[str, Any]:
    """Uses the older spellings, which every version of transformers reads."""
    family, activation = config.model_type, _activation_name(config.activation)
    entries = _extras(config.extras, family) | {name: getattr(config, name) for name in _fields_of(family)}
    entries |= {
        "architectures": [_ARCHITECTURES[family]],
        "num_key_value_heads": config.key_heads,
        "head_dim": config.head_size,
        _activation_entry(family): activation,
        "torch_dtype": dtype,
        **rope_json.written(config.rope_scaling, config.extras),
    }
    kinds = [FULL if window is None else SLIDING for window in config.windows]
    if family == "mistral" and config.layer_types is None:
        del entries["layer_types"]  # with this entry, transformers builds its Ministral
    elif family in FAMILIES_WITH["layer_types"]:
        entries["layer_types"] = kinds
    if family.startswith("qwen"):
        entries["use_sliding_window"] = config.sliding_window is not None
        if config.sliding_window is not None:  # for readers that do not know layer_types
            entries["max_window_layers"] = [*kinds, SLIDING].index(SLIDING)
    if family == "gemma2":
        entries.setdefault("hidden_act", activation)  # vLLM and SGLang read both names
        scalar = config.query_pre_attn_scalar or config.head_size
        entries["query_pre_attn_scalar"] = int(scalar) if scalar == int(scalar) else scalar
        # Its Gemma 2 builds a sliding mask even if no layer uses one.
        entries["sliding_window"] = config.sliding_window or _DEFAULTS[family]["sliding_window"]
    _warn_of_what_transformers_refuses(config)
    return entries


def _fields_of(family: str) -> list[str]:
    return [name for name in _FIELDS if family in FAMILIES_WITH.get(name, [family])]


def _extras(entries: Mapping[str, Any], family: str) -> dict[str, Any]:
    """The entries that `DecoderConfig` does not model. A second spelling of one that it does would win over it."""
    modelled = (*_fields_of(family), *_TRANSLATED, _activation_entry(family))
    modelled += ("use_sliding_window",) * family.startswith("qwen")
    return {name: value for name, value in entries.items() if name not in modelled}


def _warn_of_what_is_ignored(given: Mapping[str, Any], unused_by_rope: Mapping[str, Any]) -> None:
    if given.get("attention_dropout"):
        warnings.warn(f"attention_dropout={given['attention_dropout']} is ignored: there is no dropout.", stacklevel=6)
    ignored = {name: given[name] for name in ("rope_interleaved",) if given.get(name)} | dict(unused_by_rope)
    if ignored := {name: value for name, value in ignored.items() if name != "rope_type"}:
        warnings.warn(f"RoPE ignores {ignored}, as in transformers. Other programs may not.", stacklevel=6)


def _warn_of_what_transformers_refuses(config: DecoderConfig) -> None:
    """Only a warning, since trained weights are worth keeping and `from_pretrained` reads them."""
    rules = {
        "a multiple of num_attention_heads as hidden_size": (
            config.model_type in ("llama", "gemma2") and config.hidden_size % config.num_attention_heads
        ),
        "a whole number as query_pre_attn_scalar": (config.query_pre_attn_scalar or 0) % 1,
        "at most 1 as initializer_range": config.model_type == "llama" and config.initializer_range > 1,
    }
    if broken := [rule for rule, is_broken in rules.items() if is_broken]:
        warnings.warn(f"transformers will not load this model: it needs {', and '.join(broken)}.", stacklevel=5)


def _activation_entry(family: str) -> str:
    return "hidden_activation" if family == "gemma2" else "hidden_act"


def _activation(given: Mapping[str, Any], family: str) -> str:
    entry = _activation_entry(family)
    name = given.get(entry) or ("gelu_pytorch_tanh" if family == "gemma2" else "silu")
    arguments.require_choice(entry, name, _ACTIVATIONS)
    return _ACTIVATIONS[name]


def _activation_name(activation: str) -> str:
    return next(name for name, ours in _ACTIVATIONS.items() if ours == activation)
