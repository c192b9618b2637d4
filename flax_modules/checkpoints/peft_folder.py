"""Reads and writes PEFT's folder of LoRA adapters, without torch."""

import collections
import math
import os
import pathlib
import re
import statistics
import warnings
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from flax_modules.checkpoints import publish
from flax_modules.checkpoints.files import ADAPTER_CONFIG, json_bytes, read_json, read_tensors
from flax_modules.lora.adapter import LoraWeights

_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
# Each has a common value, and exceptions by pattern.
_SETTINGS = (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern"))
_FACTOR = re.compile(r"(?P<layer>.+)\.(?P<part>lora_A|lora_B)\.weight")
# VeLoRA's projection only shrinks what its training keeps for the backward pass.
_UNUSED = ".lora_velora_embed"
# Set, each makes the adapter more than `b @ a`.
_UNSUPPORTED = (
    "use_dora",
    "lora_bias",
    "trainable_token_indices",
    "target_parameters",
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
)
# Loading any other, such as PiSSA, PEFT subtracts the adapter's first value from the base weights.
_PLAIN_INITIALISERS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora", "lora_ga")
# These tell PEFT which weights of the base model are trained too.
_BASE_SETTINGS = ("bias", "modules_to_save", "ensure_weight_tying")


class Contents(NamedTuple):
    """What a folder holds.

    Attributes:
      adapters: By layer name.
      weights: Whole weights of the base model, by their names in its checkpoint.
      settings: The entries of the configuration that go with `weights`.
    """

    adapters: dict[str, LoraWeights]
    weights: dict[str, np.ndarray]
    settings: dict[str, Any]


def read(folder: str | os.PathLike) -> Contents:
    folder = pathlib.Path(folder).expanduser()
    path = folder / ADAPTER_CONFIG
    with publish.reading(path):
        for name in (ADAPTER_CONFIG, _WEIGHTS):
            if not (folder / name).is_file():
                raise FileNotFoundError(f"{folder} has no {name}; pass a folder that PEFT saved with safetensors.")
        config = read_json(path)
        _require_plain_lora(path, config)
        tensors = read_tensors(folder / _WEIGHTS)
    parts: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for key, tensor in sorted(tensors.items()):
        name = key.removeprefix(_PREFIX)
        if ".lora_embedding_" in name:
            raise ValueError(f"{folder} adapts an embedding ({name}), which is not supported; merge it with PEFT.")
        if factor := _FACTOR.fullmatch(name):
            parts[factor["part"]][factor["layer"]] = tensor
        elif _UNUSED not in name:
            parts["base"][name.replace(".base_layer.", ".")] = tensor
    if (lone := sorted(set(parts["lora_A"]) ^ set(parts["lora_B"]))) or not parts["lora_A"]:
        raise ValueError(f"{folder / _WEIGHTS} lacks lora_A or lora_B for {lone[0] if lone else 'every layer'}.")

    adapters = {}
    for layer, a in parts["lora_A"].items():
        rank, alpha = (_setting(path, config, layer, *keys) for keys in _SETTINGS)
        if a.shape[:1] != (rank,):
            raise ValueError(f"{folder}: lora_A of {layer} has shape {a.shape}, but {path.name} gives it rank {rank}.")
        alpha *= math.sqrt(rank) if config.get("use_rslora") else 1
        adapters[layer] = LoraWeights(a, parts["lora_B"][layer], alpha)
    return Contents(adapters, parts["base"], {key: config[key] for key in _BASE_SETTINGS if key in config})


def write(
    folder: pathlib.Path, contents: Contents, modules: Collection[str], base_model: str | os.PathLike | None
) -> None:
    """`modules` names all of the model's modules, adapted or not. Every process must call it."""
    adapters = contents.adapters
    for layer, adapter in adapters.items():
        if not layer or adapter.a.ndim != 2:
            raise ValueError(
                "PEFT's format needs a name for each single layer; put a bare layer in a module, and use export_lora "
                "for layers that nnx.vmap has stacked."
            )
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "base_model_name_or_path": None if base_model is None else os.fspath(base_model),
        "task_type": "CAUSAL_LM" if any(layer.startswith("model.layers.") for layer in adapters) else None,
        "target_modules": _target_modules(adapters, modules),
        **contents.settings,
    }
    ranks: dict[str, float] = {layer: len(adapter.a) for layer, adapter in adapters.items()}
    alphas = {layer: int(alpha) if alpha == int(alpha) else alpha for layer, (_, _, alpha) in adapters.items()}
    for (key, pattern_key), values in zip(_SETTINGS, (ranks, alphas), strict=True):
        config[key] = usual = statistics.mode(values.values())
        config[pattern_key] = {f"^{re.escape(layer)}": value for layer, value in values.items() if value != usual}
    tensors = [
        (f"{_PREFIX}{layer}.{part}.weight", matrix)
        for layer, adapter in adapters.items()
        for part, matrix in (("lora_A", adapter.a), ("lora_B", adapter.b))
    ]
    for name, weight in contents.weights.items():
        layer, _, kind = name.rpartition(".")
        tensors.append((f"{_PREFIX}{layer}.base_layer.{kind}" if layer in adapters else _PREFIX + name, weight))
    publish.save(folder, {ADAPTER_CONFIG: json_bytes(config), _WEIGHTS: tensors})


def _target_modules(adapted: Collection[str], modules: Collection[str]) -> list[str] | str:
    """A list if one can choose exactly `adapted`, since SGLang takes no pattern. PEFT matches it with names' ends."""
    last_parts = {name.rpartition(".")[2] for name in adapted}
    for targets in [last_parts] * all(map(str.isidentifier, last_parts)) + [set(adapted)]:
        ends = tuple(f".{target}" for target in targets)
        if {name for name in modules if f".{name}".endswith(ends)} == set(adapted):
            return sorted(targets)
    return "|".join(map(re.escape, sorted(adapted)))


def _require_plain_lora(path: pathlib.Path, config: dict[str, Any]) -> None:
    initialiser = str(config.get("init_lora_weights")).lower()
    faults = ["peft_type"] * (config.get("peft_type") != "LORA") + [key for key in _UNSUPPORTED if config.get(key)]
    faults += ["init_lora_weights"] * (initialiser not in _PLAIN_INITIALISERS)
    if faults:
        raise ValueError(
            f"{path} has {faults[0]}={config.get(faults[0])!r}, and only plain LoRA on an unchanged base model is "
            "read. Convert the adapter to that with PEFT, or merge it there."
        )
    if initialiser == "lora_ga":
        message = f"{path}: LoRA-GA trains on a changed base model. As in PEFT, loading does not repeat that change."
        warnings.warn(message, stacklevel=5)


def _setting(path: pathlib.Path, config: dict[str, Any], layer: str, key: str, pattern_key: str) -> float:
    """A layer's rank or alpha: that of the first pattern that matches the end of its name, or else the common one."""
    try:
        patterns = (config.get(pattern_key) or {}).items()
        matches = [value for pattern, value in patterns if re.fullmatch(rf"(.*\.)?({pattern})", layer)]
    except (AttributeError, re.error) as error:
        raise ValueError(f"{path}: {pattern_key} must map regular expressions to numbers ({error}).") from None
    value = matches[0] if matches else config.get(key)
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"{path} gives {layer} {key}={value!r}; it must be a finite number.")
    return value
