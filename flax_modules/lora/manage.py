"""Adds, merges, loads and stacks the LoRA adapters of a whole model. A call that raises has changed nothing."""

import collections
import os
import pathlib
from collections.abc import Iterable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from flax_modules.checkpoints import packed_tensors, peft_folder, processes
from flax_modules.layers.linear import Linear
from flax_modules.layers.parameters import Layer
from flax_modules.lora import base_weights
from flax_modules.lora.adapter import Adaptable, Adapter, Form, LoraWeights, checked_form
from flax_modules.lora.stacking import Loops, joined
from flax_modules.lora.stock import StockLinear, takes_adapter

type Source = str | os.PathLike | Mapping[str, LoraWeights]
"""A folder in PEFT's format, or what `export_lora` returns."""


def add_lora(
    model: nnx.Module,
    rank: int,
    *,
    alpha: float | None = None,
    targets: str | Iterable[str] | None = None,
    param_dtype: DTypeLike = jnp.float32,
    rngs: nnx.Rngs,
) -> list[str]:
    """Gives layers of `model` trainable adapters, which add nothing until trained. Returns those layers' names.

    Args:
      alpha: An adapter's product is scaled by `alpha / rank`. By default, `rank`.
      targets: The last parts of the layers' dotted names, such as "q_proj" or "0.mlp.up_proj". By default every
        `Linear`, those of the MLPs included, but no `LMHead`. Flax's own `nnx.Linear`s are chosen where a target, or
        the default, finds no layer of `flax_modules`.
    """
    form, loops = checked_form("", rank, alpha), Loops(model, layers := _layers(model))
    layers = loops.by_module(chosen := _targeted(loops.by_layer(layers), targets))
    for name, layer in layers.items():
        if layer._lora is not None:
            raise ValueError(f"{_shown(name)} has an adapter already; call merge_lora or remove_lora first.")
    adapters = {name: layer._new_adapter(form, rngs.params(), param_dtype) for name, layer in layers.items()}
    _replace_adapters(layers, adapters)
    return list(chosen)


def remove_lora(model: nnx.Module) -> None:
    """Drops every adapter and stack of `model`."""
    base_weights.require_own(model)
    _replace_adapters(_layers(model), {})


def merge_lora(model: nnx.Module) -> None:
    """Adds every adapter into its kernel, in float32 with one rounding, and drops the adapters."""
    layers = _adapted(model)
    users = collections.Counter(id(value) for _, module in nnx.iter_modules(model) for value in vars(module).values())
    for name, layer in layers.items():
        layer._require_mergeable()
        if users[id(layer.kernel)] > 1:
            raise ValueError(f"{name} shares its kernel with another layer, which merging would change; untie them.")
    # One at a time, since a second set of kernels may not fit.
    for layer in layers.values():
        layer.kernel.set_value(layer._merged_kernel())
        layer._set_adapter(None)
    base_weights.forget(model)


def export_lora(model: nnx.Module) -> dict[str, LoraWeights]:
    """The adapters by layer name, as whole NumPy arrays. Every process must call it."""
    layers = _adapted(model)
    return Loops(model, layers).unstacked({name: layer._exported_adapter() for name, layer in layers.items()})


def save_lora(model: nnx.Module, folder: str | os.PathLike, *, base_model: str | os.PathLike | None = None) -> None:
    """Writes the adapters as a folder that PEFT loads. `base_model` is recorded in it. Every process must call it."""
    folder, packing, layers = pathlib.Path(folder).expanduser(), _packing(model), _layers(model)
    loops = Loops(model, layers)
    contents = base_weights.with_replaced(model, packed_tensors.packed_adapters(export_lora(model), packing))
    base_weights.require_base_of(loops.kernels(_adapted(model)), packing, folder)
    others = [_dotted(path) for path, module in nnx.iter_modules(model) if not isinstance(module, Adaptable)]
    peft_folder.write(folder, contents, [*loops.by_layer(layers), *packing, *others], base_model)


def load_lora(model: nnx.Module, source: Source, *, param_dtype: DTypeLike = jnp.float32) -> None:
    """Replaces the adapters of `model` with the trainable ones of `source`, at their own ranks and alphas.

    Weights that PEFT trained beside them, such as biases or `modules_to_save`, replace the model's.
    """
    layers, adapters = _layers(model), {}
    with processes.together(_spans_processes(layers)):
        contents = _read(model, layers, source)
    changed = base_weights.changed(model, contents.weights)
    base_weights.require_own(model, but=contents.weights)
    for name, (a, b, alpha) in contents.adapters.items():
        adapters[name] = layers[name]._loaded_adapter(name, Form(a.shape[-2], alpha), a, b, param_dtype)
    base_weights.replace(model, changed, contents)
    _replace_adapters(layers, adapters)


def stack_lora(model: nnx.Module, sources: Sequence[Source], *, param_dtype: DTypeLike | None = None) -> None:
    """Replaces the adapters of `model` with a stack, in which `adapter_ids` `i` chooses `sources[i]`.

    The sources may differ in rank, alpha and the layers that they adapt.

    Args:
      param_dtype: By default the dtype that each layer computes in, so that no call has to cast the stack.
    """
    if isinstance(sources, str) or not isinstance(sources, Sequence):
        raise TypeError(f"sources is a {type(sources).__name__}; pass a list of folders or exported adapters.")
    if not sources:
        raise ValueError("sources is empty; pass at least one adapter, or call remove_lora.")
    layers, adapters = _layers(model), {}
    base_weights.require_own(model)
    with processes.together(_spans_processes(layers)):
        contents = [_read(model, layers, source) for source in sources]
    for index, each in enumerate(contents):
        if changed := base_weights.changed(model, each.weights):
            raise ValueError(f"sources[{index}] replaces {changed[0]}, but a stack shares one base; call load_lora.")
    loaded = [each.adapters for each in contents]
    for name, layer in layers.items():
        if any(name in weights for weights in loaded):
            if isinstance(layer, StockLinear):
                raise ValueError(
                    f"{_shown(name)} is an nnx.Linear, whose call takes no adapter_ids to choose from a stack; call "
                    "load_lora, or use flax_modules.Linear."
                )
            a, b, _ = joined([weights.get(name) for weights in loaded])
            computed = layer.dtype or layer.param_dtype
            dtype = param_dtype or computed
            narrowest = min(dtype, computed, key=lambda each: float(jnp.finfo(each).max))
            with np.errstate(over="ignore"):
                if not (np.isfinite(a.astype(narrowest)).all() and np.isfinite(b.astype(narrowest)).all()):
                    raise ValueError(
                        f"An adapter of {_shown(name)} is not finite in {jnp.dtype(narrowest)}, which would spoil the "
                        "other adapters' requests too; leave it out."
                    )
            adapters[name] = layer._loaded_adapter(name, Form(a.shape[-2], a.shape[-2], len(loaded)), a, b, dtype)
    _replace_adapters(layers, adapters)


def adapter_count(model: nnx.Module) -> int:
    """How many adapters `adapter_ids` can choose from."""
    forms = (layer._lora for _, layer in nnx.iter_modules(model) if isinstance(layer, Adaptable))
    return max((form.count or 1 for form in forms if form is not None), default=0)


def _layers(model: nnx.Module) -> dict[str, Adaptable]:
    """By the name of their weights in a checkpoint, where `model` has such names, or else by attribute path."""
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass an nnx.Module.")
    weights = model._weights() if isinstance(model, Layer) else {}
    stored = {id(param): key.rpartition(".")[0] for key, (param, _) in weights.items()}
    layers: dict[str, Adaptable] = {}
    for path, layer in nnx.iter_modules(model):
        if isinstance(layer, Adaptable):
            name = stored.get(id(getattr(layer, "kernel", None)))
            # Layers that share a kernel would share this name too.
            layers[name if name and name.endswith(_dotted(path)) else _dotted(path)] = layer
        elif takes_adapter(layer):
            layers[_dotted(path)] = StockLinear(layer)
    return layers


def _targeted(layers: dict[str, Adaptable], targets: str | Iterable[str] | None) -> dict[str, Adaptable]:
    if not layers:
        raise ValueError(
            "model holds no Linear, MLP, GatedMLP or LMHead of flax_modules, and no plain nnx.Linear; only those take "
            "adapters."
        )
    if targets is None:
        layers = _ours_if_any(layers)
        return {name: layer for name, layer in layers.items() if isinstance(layer, Linear)} or layers
    chosen: dict[str, Adaptable] = {}
    for target in [targets] if isinstance(targets, str) else targets:
        if not (found := {name: layer for name, layer in layers.items() if f".{name}".endswith(f".{target}")}):
            raise ValueError(f"targets holds {target!r}, which ends no layer's name. {_choices(layers)}")
        chosen |= _ours_if_any(found)
    if not chosen:
        raise ValueError("targets is empty; name a layer, or pass None for every Linear.")
    return {name: layer for name, layer in layers.items() if name in chosen}


def _ours_if_any(layers: dict[str, Adaptable]) -> dict[str, Adaptable]:
    """In a model that mixes the two, programs and their checkpoints rely on Flax's layers being passed over."""
    return {name: layer for name, layer in layers.items() if not isinstance(layer, StockLinear)} or layers


def _adapted(model: nnx.Module) -> dict[str, Adaptable]:
    """The layers that have a lone adapter."""
    layers = {name: layer for name, layer in _layers(model).items() if layer._lora is not None}
    if not layers:
        raise ValueError("model has no adapter; call add_lora or load_lora first.")
    for name, layer in layers.items():
        if layer._lora is not None and layer._lora.count is not None:
            raise ValueError(f"{_shown(name)} holds a stack of adapters; call load_lora with the one that you mean.")
    return layers


def _spans_processes(layers: dict[str, Adaptable]) -> bool:
    return not all(getattr(layer._base_weight(), "is_fully_addressable", True) for layer in layers.values())


def _read(model: nnx.Module, layers: dict[str, Adaptable], source: Source) -> peft_folder.Contents:
    """What `source` holds, its adapters checked against `layers`."""
    contents = peft_folder.Contents(dict(source), {}, {}) if isinstance(source, Mapping) else peft_folder.read(source)
    base_weights.require_comparable(model, contents.weights)
    loops = Loops(model, layers)
    layers, checked = loops.by_layer(layers), {}
    for name, weights in contents.adapters.items():
        if not (isinstance(weights, tuple) and len(weights) == 3):
            raise TypeError(f"The adapter of {_shown(name)} is a {type(weights).__name__}; pass LoraWeights.")
    for name, weights in packed_tensors.unpacked_adapters(contents.adapters, _packing(model)).items():
        if name == "lm_head" and base_weights.has_tied_head(model):
            raise ValueError(
                "The adapter is for lm_head, but this model's head is tied to its embedding, and a tied head takes no "
                "adapter. Untie the head and merge the adapter with PEFT."
            )
        if name not in layers:
            raise ValueError(f"The adapter is for {name!r}, which is no layer of model. {_choices(layers)}")
        a, b, layer = np.asarray(weights[0]), np.asarray(weights[1]), layers[name]
        leading = () if loops.holds(name) else layer._base_weight().shape[:-2]
        features_in, features_out = layer._kernel_storage.shape
        rank = a.shape[-2] if a.ndim > 1 else 1
        expected = (*leading, rank, features_in), (*leading, features_out, rank)
        if (a.shape, b.shape) != expected:
            raise ValueError(
                f"The adapter of {_shown(name)} has shapes {a.shape} and {b.shape}; at rank {rank} the layer needs "
                f"{expected[0]} and {expected[1]}. Was it trained on another model?"
            )
        if not (jnp.issubdtype(a.dtype, jnp.floating) and jnp.issubdtype(b.dtype, jnp.floating)):
            raise TypeError(f"The adapter of {_shown(name)} is {a.dtype} and {b.dtype}; pass floating-point values.")
        checked[name] = LoraWeights(a, b, checked_form("", rank, weights[2]).alpha)
    return contents._replace(adapters=loops.stacked(checked))


def _packing(model: nnx.Module) -> packed_tensors.Packing:
    return model._packing() if isinstance(model, Layer) else {}


def _replace_adapters(layers: dict[str, Adaptable], adapters: dict[str, Adapter]) -> None:
    for name, layer in layers.items():
        layer._set_adapter(adapters.get(name))


def _choices(layers: dict[str, Adaptable]) -> str:
    examples = {name.rpartition(".")[2]: name for name in reversed(layers)}
    return f"Its layers have names such as {sorted(examples.values())}; an Embedding or a tied head takes no adapter."


def _dotted(path: Iterable[object]) -> str:
    return ".".join(map(str, path))


def _shown(name: str) -> str:
    return name or "the layer"
