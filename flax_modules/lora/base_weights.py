"""The base model's own weights, where an adapter's folder holds some: trained biases, embeddings and heads."""

import contextlib
import json
import pathlib
from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from flax_modules.checkpoints import model_folder, packed_tensors, processes, publish
from flax_modules.checkpoints.files import CONFIG, FLOATS, read_json
from flax_modules.checkpoints.model_folder import EMBEDDING, HEAD, Tensor
from flax_modules.checkpoints.peft_folder import Contents
from flax_modules.checkpoints.sources import Folder
from flax_modules.layers import parameters
from flax_modules.layers.parameters import Layer, Weights
from flax_modules.lora.adapter import LoraWeights

# Only a model whose weights an adapter has replaced has this attribute.
_RECORD = "_weights_from_adapter"


class _Record(NamedTuple):
    stored: tuple[str, ...]
    changed: tuple[str, ...]
    settings_json: str


def has_tied_head(model: nnx.Module) -> bool:
    names = _slots(model)
    return EMBEDDING in names and HEAD not in names


def require_comparable(model: nnx.Module, weights: Mapping[str, np.ndarray]) -> None:
    slots = _stored_slots(model) if weights else {}
    values = (parameters.variable_of(slots[name][0]).get_value() for name in weights if name in slots)
    if not all(isinstance(value, jax.Array | np.ndarray) for value in values):
        raise ValueError("The folder holds weights of the base model to compare with; call load_weights first.")
    for name, weight in weights.items():
        if name not in slots:
            raise ValueError(f"The folder holds {name}, which is neither a LoRA factor nor a weight of model.")
        param, storage = slots[name]
        if weight.shape != storage.torch_shape:
            raise ValueError(
                f"The folder's {name} has shape {weight.shape}, and the model's {storage.torch_shape}. If the "
                "vocabulary was resized, load a base model that was saved at that size."
            )
        if not jnp.issubdtype(weight.dtype, jnp.floating) or param.dtype == np.uint8:
            raise TypeError(
                f"The folder's {name} is {weight.dtype}, and the model's {param.dtype}; both must be floats."
            )


def changed(model: nnx.Module, weights: Mapping[str, np.ndarray]) -> list[str]:
    """The names of those `weights` that are not the model's. Every process must call it."""
    slots = _stored_slots(model) if weights else {}
    names = [name for name, weight in weights.items() if not _same_values(_whole(slots, name), weight)]
    is_untied = not (HEAD in weights and EMBEDDING in weights and _same_values(weights[HEAD], weights[EMBEDDING]))
    if {HEAD, EMBEDDING} & set(names) and is_untied and has_tied_head(model):
        raise ValueError(
            f"The folder's {HEAD} and {EMBEDDING} were trained apart, but this model ties them. Untie the head and "
            "merge the adapter with PEFT."
        )
    return names


def require_own(model: nnx.Module, but: Collection[str] = ()) -> None:
    """The weights that an adapter has replaced are gone, so the adapter cannot be taken off again."""
    if (record := getattr(model, _RECORD, None)) and (left := [name for name in record.changed if name not in but]):
        raise ValueError(
            f"The model's adapter replaced {left[0]}, which this call cannot undo; call merge_lora to keep it, or load "
            "the base model again."
        )


def replace(model: nnx.Module, names: Collection[str], contents: Contents) -> None:
    earlier = getattr(model, _RECORD, None)
    if not names and earlier is None:
        return
    for param, value in list(parameters.new_values(_stored_slots(model), names, contents.weights.__getitem__)):
        param.set_value(value)
    every = sorted({*names, *(earlier.changed if earlier else ())})
    setattr(model, _RECORD, _Record(tuple(contents.weights), tuple(every), json.dumps(contents.settings)))


def forget(model: nnx.Module) -> None:
    if hasattr(model, _RECORD):
        delattr(model, _RECORD)


def with_replaced(model: nnx.Module, adapters: dict[str, LoraWeights]) -> Contents:
    """`adapters`, and the present values of the weights that came with them. Every process must call it."""
    if (record := getattr(model, _RECORD, None)) is None:
        return Contents(adapters, {}, {})
    slots = _stored_slots(model)
    return Contents(adapters, {name: _whole(slots, name) for name in record.stored}, json.loads(record.settings_json))


def require_base_of(kernels: Weights, packing: packed_tensors.Packing, folder: pathlib.Path) -> None:
    """transformers applies an adapter to the model beside it, so that must be its base. Every process must call it."""
    tensors: dict[str, Tensor] = {}
    with contextlib.ExitStack() as stack:
        with processes.together():
            if processes.is_writer() and (folder / CONFIG).is_file():
                # A config.json without safetensors may be another program's.
                with publish.reading(folder / CONFIG), contextlib.suppress(FileNotFoundError):
                    tensors = model_folder.open_tensors(Folder(folder), read_json(folder / CONFIG), stack)
                tensors = packed_tensors.unpacked(tensors, packing)
        for name in kernels if processes.gathered(bool(tensors))[0] else ():
            own, stored = _whole(kernels, name), tensors.get(f"{name}.weight")
            with processes.together():
                if stored and stored.dtype in FLOATS and own.dtype != np.uint8 and not _same_values(own, stored.read()):
                    raise ValueError(
                        f"{folder} holds a model whose {name} is not this adapter's base. transformers would apply the "
                        "adapter to it: a second time, if it is merged. Save the adapter to a folder of its own."
                    )


def _slots(model: nnx.Module) -> Weights:
    return model._weights() if isinstance(model, Layer) else parameters._weights_of_children(model)


def _stored_slots(model: nnx.Module) -> Weights:
    """PEFT stores a tied table under both of its names."""
    slots = _slots(model)
    return {HEAD: slots[EMBEDDING]} | slots if EMBEDDING in slots else slots


def _whole(slots: Weights, name: str) -> np.ndarray:
    param, storage = slots[name]
    return parameters._whole_value(param[...], storage)


def _same_values(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether one is the other, or its rounding."""
    return np.array_equal(first, second.astype(first.dtype)) or np.array_equal(first.astype(second.dtype), second)
