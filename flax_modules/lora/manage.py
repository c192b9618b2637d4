"""Adds, merges, loads and stacks the LoRA adapters of a whole model. A call that raises has changed nothing."""

import collections
import json
import os
import pathlib
from collections.abc import Iterable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from flax_modules.checkpoints import peft_folder, processes
from flax_modules.checkpoints.packed_tensors import PackedProjections
from flax_modules.checkpoints.peft_folder import BASE_NAME, Contents
from flax_modules.checkpoints.tensors import LoraWeights, joined
from flax_modules.layers.adapter import Adaptable, AdapterForm, AdapterParams, checked_form
from flax_modules.layers.experts.projection import ExpertsProjection
from flax_modules.layers.parameters import Layer
from flax_modules.lora import base_weights, carried_layers, tables
from flax_modules.lora.hosts import Host, adaptables, by_name, choices, dotted, hosts_of, targeted
from flax_modules.lora.record import AdapterRecord, record_of, remember
from flax_modules.lora.stock import StockLinear

type Source = str | os.PathLike | Mapping[str, LoraWeights]
"""A folder in PEFT's format, or what `export_lora` returns."""

_ROUTERS = ".mlp.gate", ".mlp.router", ".block_sparse_moe.gate"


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
      alpha: What an adapter adds is scaled by `alpha / rank`. By default, `rank`.
      targets: The last parts of the layers' dotted names, such as "q_proj" or "0.mlp.up_proj". By default every
        `Linear`, those of the MLPs included, but no `LMHead`. Flax's own `nnx.Linear`s are chosen where a target, or
        the default, finds no layer of `flax_modules`. Routed experts are chosen only by a target that names them:
        "experts", or one projection, as in "experts.down_proj".
    """
    form, chosen = checked_form("", rank, alpha), targeted(hosts_of(model), targets, _packing(model))
    for host in chosen:
        if host.module._lora is not None:
            raise ValueError(f"{host.label} has an adapter already; call merge_lora or remove_lora first.")
    hosts = sorted(chosen, key=lambda host: host.is_looped)  # the order of their random draws
    _set_adapters(hosts, [host.module._new_adapter(form, rngs.params(), param_dtype) for host in hosts])
    return list(by_name(chosen))


def remove_lora(model: nnx.Module) -> None:
    """Drops every adapter and stack of `model`."""
    base_weights.require_own(model)
    for host in hosts_of(model):
        host.module._set_adapter(None)
    tables.tie_again(model)
    remember(model, AdapterRecord())


def merge_lora(model: nnx.Module) -> None:
    """Adds every adapter into its kernel, in float32 with one rounding, and drops the adapters."""
    hosts = _adapted(model)
    users = collections.Counter(id(value) for _, module in nnx.iter_modules(model) for value in vars(module).values())
    for host in hosts:
        host.module._require_mergeable()
        if users[id(host.module.kernel)] > 1:
            raise ValueError(
                f"{host.label} shares its kernel with another layer, which merging would change; untie them."
            )
    carried_layers.merge(model)
    # One at a time, since a second set of kernels may not fit.
    for layer, *_ in hosts:
        layer.kernel.set_value(layer._merged_kernel())
        layer._set_adapter(None)
    remember(model, AdapterRecord())


def export_lora(model: nnx.Module) -> dict[str, LoraWeights]:
    """The adapters by layer name, as whole NumPy arrays. Every process must call it."""
    return _exported(model) | carried_layers.adapters_of(model)


def save_lora(model: nnx.Module, folder: str | os.PathLike, *, base_model: str | os.PathLike | None = None) -> None:
    """Writes the adapters as a folder that PEFT loads. Every process must call it.

    Args:
      base_model: The base's name, for the folder to record. By default that of the folder which `load_lora` read.
    """
    folder, packing, record = pathlib.Path(folder).expanduser(), _packing(model), record_of(model)
    adapters = packing.write_adapters(_exported(model))
    contents = Contents(adapters, {name: base_weights.value(model, name) for name in record.stored}, record.settings)
    kernels = {name: kernel for host in _adapted(model) for name, kernel in host.kernels().items()}
    base_weights.require_base_of(kernels, packing, folder)
    others = [dotted(path) for path, module in nnx.iter_modules(model) if not isinstance(module, Adaptable)]
    modules = [*by_name(hosts_of(model)), *packing.layers, *others, *base_weights.module_names(model)]
    peft_folder.write(folder, *carried_layers.as_in_peft(model, contents, modules), base_model)


def load_lora(model: nnx.Module, source: Source, *, param_dtype: DTypeLike = jnp.float32) -> None:
    """Replaces the adapters of `model` with the trainable ones of `source`, at their own ranks and alphas.

    Weights that PEFT trained beside them, such as biases or `modules_to_save`, replace the model's. A tied head is
    untied if the adapter changes it and the embedding differently.
    """
    load_contents(model, _read(model, [source])[0], param_dtype)


def load_contents(model: nnx.Module, contents: Contents, param_dtype: DTypeLike = jnp.float32) -> None:
    contents, record = _for_the_model(model, contents)
    with tables.untied_for(model, [contents]) as untied:
        hosts, given = hosts_of(model), _checked(model, contents.adapters)
        adapters = [_lone_adapter(host, host.own(given), param_dtype) for host in hosts]
        base_weights.replace(model, changed := base_weights.changed(model, contents.weights), contents.weights)
    _set_adapters(hosts, adapters)
    every, stored = tuple(sorted({*changed, *record_of(model).changed})), tuple(sorted(contents.weights))
    settings = json.dumps(contents.settings, sort_keys=True)
    remember(model, record._replace(settings_json=settings, stored=stored, changed=every, untied=untied))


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
    base_weights.require_own(model)
    contents = [_for_the_model(model, each)[0] for each in _read(model, sources)]
    for index, each in enumerate(contents):
        if changed := base_weights.changed(model, each.weights):
            raise ValueError(f"sources[{index}] replaces {changed[0]}, but a stack shares one base; call load_lora.")
    with tables.untied_for(model, contents) as untied:
        hosts, given = hosts_of(model), [_checked(model, each.adapters) for each in contents]
        adapters = [_stack(host, [host.own(each) for each in given], param_dtype) for host in hosts]
    _set_adapters(hosts, adapters)
    remember(model, AdapterRecord(untied=untied))


def adapter_count(model: nnx.Module) -> int:
    """How many adapters `adapter_ids` can choose from."""
    forms = (layer._lora for _, layer in adaptables(model))
    return max((form.count or 1 for form in forms if form is not None), default=0)


def has_adapter(model: nnx.Module) -> bool:
    """It may be for layers that `model` only carries."""
    return bool(adapter_count(model) or record_of(model).carried_adapters)


def _lone_adapter(host: Host, given: LoraWeights | None, dtype: DTypeLike) -> AdapterParams | None:
    if given is None:
        return None
    return host.module._loaded_adapter(host.label, AdapterForm(given.a.shape[-2], given.alpha), *given[:2], dtype)


def _stack(host: Host, given: list[LoraWeights | None], param_dtype: DTypeLike | None) -> AdapterParams | None:
    if not any(given):
        return None
    if isinstance(layer := host.module, StockLinear):
        raise ValueError(
            f"{host.label} is an nnx.Linear, whose call takes no adapter_ids to choose from a stack; call load_lora, "
            "or use flax_modules.Linear."
        )
    if isinstance(layer, ExpertsProjection):
        raise ValueError(f"{host.label} belongs to routed experts, which take no stack of adapters; call load_lora.")
    (a, b, rank), computed = joined(given), layer.dtype or layer.param_dtype
    dtype = param_dtype or computed
    narrowest = min(dtype, computed, key=lambda each: float(jnp.finfo(each).max))
    with np.errstate(over="ignore"):
        if not (np.isfinite(a.astype(narrowest)).all() and np.isfinite(b.astype(narrowest)).all()):
            raise ValueError(
                f"An adapter of {host.label} is not finite in {jnp.dtype(narrowest)}, which would spoil the other "
                "adapters' requests too; leave it out."
            )
    return layer._loaded_adapter(host.label, AdapterForm(a.shape[-2], rank, len(given)), a, b, dtype)


def _adapted(model: nnx.Module) -> list[Host]:
    """Those that have a lone adapter."""
    hosts = [host for host in hosts_of(model) if host.module._lora is not None]
    if not (hosts or has_adapter(model) or record_of(model).changed):
        raise ValueError("model has no adapter; call add_lora or load_lora first.")
    for host in hosts:
        if host.module._lora and host.module._lora.count is not None:
            raise ValueError(f"{host.label} holds a stack of adapters; call load_lora with the one that you mean.")
    return hosts


def _exported(model: nnx.Module) -> dict[str, LoraWeights]:
    return {name: adapter for host in _adapted(model) for name, adapter in host.exported().items()}


def _read(model: nnx.Module, sources: Sequence[Source]) -> list[Contents]:
    is_local = all(getattr(host.module._base_weight(), "is_fully_addressable", True) for host in hosts_of(model))
    with processes.together(not is_local):
        return [_given(model, each) if isinstance(each, Mapping) else peft_folder.read_folder(each) for each in sources]


def _given(model: nnx.Module, source: Mapping[str, LoraWeights]) -> Contents:
    for name, weights in source.items():
        if not (isinstance(weights, tuple) and len(weights) == 3):
            raise TypeError(f"The adapter of {_shown(name)} is a {type(weights).__name__}; pass LoraWeights.")
    adapters = {name: LoraWeights(np.asarray(a), np.asarray(b), alpha) for name, (a, b, alpha) in source.items()}
    # Other factors leave the base what it was.
    base = {key: value for key, value in record_of(model).settings.items() if key in (BASE_NAME, "revision")}
    return Contents(adapters, {}, base)


def _for_the_model(model: nnx.Module, contents: Contents) -> tuple[Contents, AdapterRecord]:
    """The adapters and whole weights that `model` runs, and a record of the others. Every process must call it."""
    contents, record = carried_layers.split(model, contents)
    base_weights.require_comparable(model, contents.weights)
    return tables.as_whole_weights(model, contents), record


def _checked(model: nnx.Module, adapters: dict[str, LoraWeights]) -> dict[str, LoraWeights]:
    """`adapters` by the names of the model's layers."""
    layers, checked = by_name(hosts_of(model)), {}
    for name, (a, b, alpha) in _packing(model).read_adapters(adapters).items():
        if name not in layers and name.endswith(_ROUTERS):
            raise ValueError(
                f"The adapter is for the router {name!r}, which takes none; PEFT's 'all-linear' includes routers. "
                "Merge the adapter in PEFT and load that model, or train with the layers named in target_modules."
            )
        if name not in layers:
            raise ValueError(f"The adapter is for {name!r}, which is no layer of model. {choices(layers)}")
        layer, _, is_looped = layers[name]
        *experts, features_in, features_out = layer._kernel_storage.shape
        leading = *(() if is_looped else layer._stacked_shape), *experts
        rank = a.shape[-2] if a.ndim > 1 else 1
        expected = (*leading, rank, features_in), (*leading, features_out, rank)
        if (a.shape, b.shape) != expected:
            raise ValueError(
                f"The adapter of {_shown(name)} has shapes {a.shape} and {b.shape}; at rank {rank} the layer needs "
                f"{expected[0]} and {expected[1]}. Was it trained on another model?"
            )
        if not (jnp.issubdtype(a.dtype, jnp.floating) and jnp.issubdtype(b.dtype, jnp.floating)):
            raise TypeError(f"The adapter of {_shown(name)} is {a.dtype} and {b.dtype}; pass floating-point values.")
        checked[name] = LoraWeights(a, b, checked_form("", rank, alpha).alpha)
    return checked


def _packing(model: nnx.Module) -> PackedProjections:
    return model._packing() if isinstance(model, Layer) else PackedProjections({})


def _set_adapters(hosts: Sequence[Host], adapters: Sequence[AdapterParams | None]) -> None:
    for host, adapter in zip(hosts, adapters, strict=True):
        host.module._set_adapter(adapter)


def _shown(name: str) -> str:
    return name or "the layer"
