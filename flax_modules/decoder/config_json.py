"""Translates between `DecoderConfig` and transformers' `config.json`, in its older and newer spellings."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from flax_modules.decoder.config import FAMILIES_WITH, FULL, MODEL_TYPES, SLIDING, DecoderConfig, require_full_rotation
from flax_modules.layers import arguments

_ARCHITECTURES = {name: f"{name.capitalize()}ForCausalLM" for name in MODEL_TYPES}
_ACTIVATIONS = {
    "silu": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu_exact",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
}
# What transformers assumes for an entry that the file leaves out, where `DecoderConfig` would assume otherwise.
_QWEN = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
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
    },
}
# Each changes what the model computes, or which weights it loads, if it is set.
_UNSUPPORTED = (
    "attention_dropout",
    "quantization_config",
    "rope_interleaved",
    "use_bidirectional_attention",
    "per_layer_config",
    "transformers_weights",
)
_FIELDS = {
    field.name: field for field in dataclasses.fields(DecoderConfig) if field.name not in ("activation", "extras")
}
# Entries that `to_json` writes afresh, or that would be stale.
_TRANSLATED = (
    "architectures",
    "hidden_act",
    "hidden_activation",
    "rope_parameters",
    "original_max_position_embeddings",
    "use_sliding_window",
    "max_window_layers",
    "dtype",
    "torch_dtype",
    "transformers_version",
    "_name_or_path",
)


def from_json(given: Mapping[str, Any]) -> DecoderConfig:
    family = given.get("model_type")
    if family not in MODEL_TYPES:
        raise ValueError(f"model_type={family!r} is not supported; the decoder reads {', '.join(MODEL_TYPES)}.")
    entries = _DEFAULTS[family] | dict(given)
    _refuse_unsupported(entries, family)
    # Like transformers, ignore a setting that this family does not have.
    settings = {
        name: entries[name] for name in _FIELDS if name in entries and family in FAMILIES_WITH.get(name, [family])
    }
    settings |= _rope(entries)
    if family.startswith("qwen"):
        arguments.require_choice("use_sliding_window", entries.get("use_sliding_window"), (False, True, None))
        if not entries.get("use_sliding_window"):
            settings["sliding_window"] = None
    activation = _activation_entry(family)
    name = entries.get(activation) or ("gelu_pytorch_tanh" if family == "gemma2" else "silu")
    arguments.require_choice(activation, name, _ACTIVATIONS)
    settings["activation"] = _ACTIVATIONS[name]
    if missing := [
        name for name, field in _FIELDS.items() if field.default is dataclasses.MISSING and name not in given
    ]:
        raise ValueError(f"{', '.join(missing)} must be given.")
    config = DecoderConfig(**settings, extras=_extras(given))
    if config.layer_types is not None or config.sliding_window is None or family == "mistral":
        return config
    if family != "gemma2" and not isinstance(entries["max_window_layers"], int):
        raise ValueError(f"max_window_layers={entries['max_window_layers']!r} must be an integer.")
    layers = range(config.num_hidden_layers)
    slides = [index % 2 == 0 if family == "gemma2" else index >= entries["max_window_layers"] for index in layers]
    return dataclasses.replace(config, layer_types=tuple(SLIDING if slide else FULL for slide in slides))


def to_json(config: DecoderConfig, dtype: str) -> dict[str, Any]:
    """Uses the older spellings, which every version of transformers reads."""
    family = config.model_type
    entries = {name: getattr(config, name) for name in _FIELDS if family in FAMILIES_WITH.get(name, [family])}
    entries |= {
        "architectures": [_ARCHITECTURES[family]],
        "num_key_value_heads": config.key_heads,
        "head_dim": config.head_size,
        "rope_scaling": None if config.rope_scaling is None else dict(config.rope_scaling),
        _activation_entry(family): next(name for name, ours in _ACTIVATIONS.items() if ours == config.activation),
        "torch_dtype": dtype,
    }
    if "layer_types" in entries:
        entries["layer_types"] = [FULL if window is None else SLIDING for window in config.windows]
    if family.startswith("qwen"):
        entries["use_sliding_window"] = config.sliding_window is not None
    if family == "gemma2":
        scalar = config.query_pre_attn_scalar or config.head_size
        entries["query_pre_attn_scalar"] = int(scalar) if scalar == int(scalar) else scalar
        # Its Gemma 2 builds a sliding mask even if no layer uses one.
        entries["sliding_window"] = config.sliding_window or _DEFAULTS[family]["sliding_window"]
    _warn_of_what_transformers_refuses(config)
    return _extras(config.extras) | entries


def _extras(entries: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that `DecoderConfig` does not model. A second spelling of one that it does would win over it."""
    return {name: value for name, value in entries.items() if name not in (*_FIELDS, *_TRANSLATED)}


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


def _refuse_unsupported(entries: Mapping[str, Any], family: Any) -> None:
    architectures = entries.get("architectures") or [_ARCHITECTURES[family]]
    if _ARCHITECTURES[family].lower() not in [str(name).lower() for name in architectures]:
        raise ValueError(
            f"architectures={architectures!r} is not supported; the decoder is a {_ARCHITECTURES[family]}."
        )
    for name in _UNSUPPORTED:
        if entries.get(name):
            raise ValueError(f"{name}={entries[name]!r} is not supported; use a checkpoint without it.")
    if not entries.get("is_causal", True):
        raise ValueError(f"is_causal={entries['is_causal']!r} is not supported; no token attends to a later one.")
    if family == "mistral" and FULL in (entries.get("layer_types") or ()) and entries["sliding_window"]:
        raise ValueError("layer_types is not supported for model_type='mistral', whose layers all have one window.")


def _rope(entries: Mapping[str, Any]) -> dict[str, Any]:
    given = entries.get("rope_scaling") or entries.get("rope_parameters") or {}
    if not isinstance(given, Mapping):
        raise ValueError(f"The RoPE settings {given!r} must be an object such as {{'rope_type': 'linear', ...}}.")
    scaling = dict(given)
    theta = scaling.pop("rope_theta", entries.get("rope_theta", DecoderConfig.rope_theta))
    require_full_rotation(scaling.pop("partial_rotary_factor", entries.get("partial_rotary_factor")))
    scheme = scaling.pop("rope_type", scaling.pop("type", "default"))
    if scheme == "default" and not scaling:
        return {"rope_theta": theta, "rope_scaling": None}
    if scheme in ("llama3", "yarn"):
        context = "original_max_position_embeddings"
        scaling[context] = entries.get(context) or scaling.get(context) or entries.get("max_position_embeddings")
    return {"rope_theta": theta, "rope_scaling": {"rope_type": scheme, **scaling}}
