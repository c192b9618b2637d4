"""Matches a decoder with a Hugging Face checkpoint, in both directions and without torch."""

import contextlib
import dataclasses
import functools
import math
import os
import pathlib
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from flax_modules.checkpoints import expert_tensors, model_folder, packed_tensors, processes
from flax_modules.checkpoints.files import ADAPTER_CONFIG, CONFIG, FLOATS, read_json
from flax_modules.checkpoints.model_folder import EMBEDDING, HEAD, Tensor
from flax_modules.checkpoints.sources import Folder
from flax_modules.decoder import config_json, multimodal
from flax_modules.decoder.config import DecoderConfig
from flax_modules.decoder.families import FAMILIES
from flax_modules.layers import parameters
from flax_modules.layers.parameters import Layer, Weights


def load[Model: Layer](
    opening: contextlib.AbstractContextManager[Folder], build: Callable[[DecoderConfig], Model]
) -> Model:
    """Fills the abstract model that `build` makes. Every name and shape is checked before any tensor is sent."""
    mesh = jax.sharding.get_mesh()
    is_shared = not mesh.empty and mesh.is_multi_process
    with contextlib.ExitStack() as stack:
        with processes.together(is_shared), opening as source:
            config, tensors = _read(source, stack)
        if is_shared and len(commits := set(processes.gathered(source.commit)) - {None}) > 1:
            raise ValueError(f"The processes found {source.label} at the commits {commits}; pass one as revision.")
        with processes.together(is_shared):
            model = build(config)
            with _blaming(source.label):
                slots, tensors = model._weights(), packed_tensors.unpacked(tensors, model._packing())
            _require_match(source, tensors, slots)
            for param, value in parameters.new_values(slots, slots, lambda name: tensors[name].read()):
                param.set_value(value)
    return model


def save(folder: str | os.PathLike, config: DecoderConfig, model: Layer, files: Mapping[str, bytes]) -> None:
    folder, slots = pathlib.Path(folder).expanduser(), model._weights()
    if config._family.multimodal_type:
        with processes.together():
            multimodal.require_no_vision_tower(folder, config._family)
    if packed := [name for name, (param, _) in slots.items() if param.dtype == np.uint8]:
        raise ValueError(f"{_some(packed)} is quantised, which {CONFIG} cannot say; use export_weights or Orbax.")
    sizes = {name: math.prod(storage.shape) * param.dtype.itemsize for name, (param, storage) in slots.items()}

    def fetch(name: str) -> np.ndarray:
        return parameters._whole_value(slots[name][0][...], slots[name][1])

    if experts := config._family.experts:
        stored = expert_tensors.as_in_a_checkpoint(sizes, fetch, experts.form, experts.router, config.num_experts or 0)
    else:
        stored = {name: (size, functools.partial(fetch, name)) for name, size in sizes.items()}
    stored = packed_tensors.packed(stored, model._packing())
    model_folder.write(
        folder,
        config_json.to_json(config, slots[EMBEDDING][0].dtype.name),
        config.files or {},
        files,
        {name: size for name, (size, _) in stored.items()},
        lambda name: stored[name][1](),
    )


def _read(source: Folder, stack: contextlib.ExitStack) -> tuple[DecoderConfig, dict[str, Tensor]]:
    path = source.require(CONFIG)
    entries = read_json(path)
    with _blaming(path):  # before any weight is downloaded
        if has_vision := multimodal.is_multimodal(entries):
            entries = multimodal.text_entries(entries)
        config_json.require_supported(entries)
    tensors, family = model_folder.open_tensors(source, entries, stack), FAMILIES[entries["model_type"]]
    if has_vision:
        tensors = multimodal.text_tensors(tensors)
        warnings.warn(f"{source.label} has a vision tower, which is neither loaded nor saved again.", stacklevel=4)
    if experts := family.experts:
        with _blaming(source.label):
            tensors = expert_tensors.as_in_the_layer(tensors, experts.form, experts.router)
    for name, tensor in tensors.items():
        if tensor.dtype not in FLOATS:
            raise ValueError(f"{source.label}: {name} has dtype {tensor.dtype}; use unquantised weights.")
    _require_sizes(source, tensors, entries)
    with _blaming(path):
        config = config_json.from_json(entries)
    if source.find(ADAPTER_CONFIG):
        warnings.warn(
            f"{source.label} also holds an adapter, which transformers would apply and from_pretrained does not. Call "
            "load_lora to apply it; if it is merged into these weights already, move it to a folder of its own.",
            stacklevel=4,
        )
    is_tied = config.tie_word_embeddings
    if is_tied and HEAD in tensors:
        # A tied table may be stored under either of its names, or both. Like transformers, untie two that differ.
        head = tensors[HEAD]
        table = tensors.setdefault(EMBEDDING, head)
        if is_tied := table is head or np.array_equal(head.read(), table.read()):
            del tensors[HEAD]
        else:
            message = f"{source.label} ties its head, but stores a different {HEAD}; the model is loaded untied."
            warnings.warn(message, stacklevel=4)
    return dataclasses.replace(config, tie_word_embeddings=is_tied, files=model_folder.read_companions(source)), tensors


def _require_sizes(source: Folder, tensors: Mapping[str, Tensor], entries: Mapping[str, Any]) -> None:
    """Describing a model takes time and memory in proportion to its depth and its heads' size, so those come first."""
    stored = {match[1] for name in tensors if (match := re.match(r"model\.layers\.(\d+)\.", name))}
    widest = max((size for tensor in tensors.values() if math.prod(tensor.shape) for size in tensor.shape), default=0)
    for name, most in ({"num_hidden_layers": len(stored)} | dict.fromkeys(config_json.WIDTHS, widest)).items():
        if (size := entries.get(name) or 0) > most:
            raise ValueError(f"{source.label}: {CONFIG} has {name}={size}, but the weights allow at most {most}.")


def _require_match(source: Folder, tensors: Mapping[str, Tensor], slots: Weights) -> None:
    faults = {
        "lacks": [name for name in slots if name not in tensors],
        "has no use for": sorted(name for name in tensors if name not in slots),
    }
    if told := [f"{fault} {_some(names)}" for fault, names in faults.items() if names]:
        raise ValueError(f"{source.label} does not match its {CONFIG}: the model {', and '.join(told)}.")
    for name, (_, storage) in slots.items():
        if (shape := tensors[name].shape) != storage.torch_shape:
            raise ValueError(f"{source.label}: {name} has shape {shape}, but {CONFIG} implies {storage.torch_shape}.")


@contextlib.contextmanager
def _blaming(path: object) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
