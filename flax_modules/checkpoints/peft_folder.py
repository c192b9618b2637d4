"""Reads and writes PEFT's folder of LoRA adapters, without torch."""

import collections
import math
import os
import pathlib
import re
import shutil
import statistics
import tempfile
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from flax_modules.checkpoints.files import optional_import, read_json, write_json
from flax_modules.lora.adapter import LoraWeights

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
# Each has a common value, and exceptions by pattern.
_SETTINGS = (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern"))
_TENSOR = re.compile(re.escape(_PREFIX) + r"(?P<layer>.+)\.(?P<part>lora_A|lora_B|base_layer)\.weight")
# Set, each makes the adapter more than `b @ a` on the unchanged base model.
_UNSUPPORTED = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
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
# The others, such as PiSSA, subtract the adapter's first value from the base weights.
_PLAIN_INITIALISERS = (True, False, "gaussian", "eva", "orthogonal")


def read(folder: str | os.PathLike) -> tuple[dict[str, LoraWeights], dict[str, np.ndarray]]:
    """By layer name: the adapters, and the base weights that PEFT stores beside that of a head."""
    folder = pathlib.Path(folder).expanduser()
    for name in (_CONFIG, _WEIGHTS):
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder} has no {name}; pass a folder that PEFT saved with safetensors.")
    config = read_json(folder / _CONFIG)
    _require_plain_lora(folder / _CONFIG, config)
    safetensors = optional_import("safetensors")
    parts: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    try:
        with safetensors.safe_open(folder / _WEIGHTS, framework="numpy") as file:
            for key in file.offset_keys():
                if not (match := _TENSOR.fullmatch(key)):
                    raise ValueError(f"{folder / _WEIGHTS} holds {key}; only adapters of linear layers are read.")
                parts[match["part"]][match["layer"]] = file.get_tensor(key)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{folder / _WEIGHTS} is truncated or damaged ({error}); fetch it again.") from None
    if (lone := sorted(set(parts["lora_A"]) ^ set(parts["lora_B"]))) or not parts["lora_A"]:
        raise ValueError(f"{folder / _WEIGHTS} lacks lora_A or lora_B for {lone[0] if lone else 'every layer'}.")

    adapters = {}
    for layer, a in parts["lora_A"].items():
        rank, alpha = (_setting(folder / _CONFIG, config, layer, *keys) for keys in _SETTINGS)
        if a.shape[:1] != (rank,):
            raise ValueError(f"{folder}: lora_A of {layer} has shape {a.shape}, but {_CONFIG} gives it rank {rank}.")
        alpha *= math.sqrt(rank) if config.get("use_rslora") else 1
        adapters[layer] = LoraWeights(a, parts["lora_B"][layer], alpha)
    return adapters, parts["base_layer"]


def write(folder: str | os.PathLike, adapters: Mapping[str, LoraWeights], base_model: str | os.PathLike | None) -> None:
    """The files appear only once both are written, so a failure leaves an earlier adapter as it was."""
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
        # A list would match the ends of names, and so also layers that have no adapter.
        "target_modules": "|".join(map(re.escape, sorted(adapters))),
    }
    ranks: dict[str, float] = {layer: len(adapter.a) for layer, adapter in adapters.items()}
    alphas = {layer: int(alpha) if alpha == int(alpha) else alpha for layer, (_, _, alpha) in adapters.items()}
    for (key, pattern_key), values in zip(_SETTINGS, (ranks, alphas), strict=True):
        config[key] = usual = statistics.mode(values.values())
        config[pattern_key] = {f"^{re.escape(layer)}": value for layer, value in values.items() if value != usual}
    tensors = {
        f"{_PREFIX}{layer}.{part}.weight": matrix
        for layer, adapter in adapters.items()
        for part, matrix in (("lora_A", adapter.a), ("lora_B", adapter.b))
    }
    writer, folder = optional_import("safetensors.numpy"), pathlib.Path(folder).expanduser()
    if jax.process_index() == 0:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as draft:
            write_json(pathlib.Path(draft, _CONFIG), config)
            writer.save_file(tensors, pathlib.Path(draft, _WEIGHTS), metadata={"format": "pt"})
            # safetensors makes a file that only its owner can read.
            shutil.copymode(pathlib.Path(draft, _CONFIG), pathlib.Path(draft, _WEIGHTS))
            for name in (_WEIGHTS, _CONFIG):
                pathlib.Path(draft, name).replace(folder / name)
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("save_lora")


def _require_plain_lora(path: pathlib.Path, config: dict[str, Any]) -> None:
    faults = [key for key in _UNSUPPORTED if config.get(key)]
    faults += ["peft_type"] * (config.get("peft_type") != "LORA") + ["bias"] * (config.get("bias", "none") != "none")
    faults += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _PLAIN_INITIALISERS)
    if faults:
        raise ValueError(
            f"{path} has {faults[0]}={config.get(faults[0])!r}, and only plain LoRA on an unchanged base model is "
            "read. Convert the adapter to that with PEFT, or merge it there."
        )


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
