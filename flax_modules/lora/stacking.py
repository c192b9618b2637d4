"""Joins adapters along a leading axis: those of one layer's stack, and those of layers that a loop runs."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np
from flax import nnx

from flax_modules.layers.parameters import Layer, Slice, Weights
from flax_modules.lora.adapter import Adaptable, LoraWeights


def joined(adapters: Sequence[LoraWeights | None], scale: float = 1) -> LoraWeights:
    """Zeros stand for absent adapters and ranks. What each one's scale has beyond `scale` goes into its `b`."""
    present = {index: adapter for index, adapter in enumerate(adapters) if adapter is not None}
    widest = max(present.values(), key=lambda adapter: adapter.a.shape[-2])
    a, b = (np.zeros((*m.shape[:-2], len(adapters), *m.shape[-2:]), np.float32) for m in (widest.a, widest.b))
    for index, adapter in present.items():
        rank = adapter.a.shape[-2]
        a[..., index, :rank, :] = adapter.a
        b[..., index, :, :rank] = adapter.b.astype(np.float32) * (adapter.alpha / rank / scale)
    return LoraWeights(a, b, scale * a.shape[-2])


class Loops:
    """A module in a loop stands for many layers. Outside, they go by the names that they would have unrolled."""

    def __init__(self, model: nnx.Module, modules: Mapping[str, Adaptable]) -> None:
        by_kernel = collections.defaultdict(list)
        for key, (param, _) in (model._weights() if isinstance(model, Layer) else {}).items():
            if isinstance(param, Slice):
                by_kernel[id(param.stack)].append(key.rpartition(".")[0])
        found = {name: by_kernel.get(id(getattr(module, "kernel", None))) for name, module in modules.items()}
        self._members = {name: layers for name, layers in found.items() if layers}

    def by_layer[T](self, by_module: Mapping[str, T]) -> dict[str, T]:
        return {layer: value for name, value in by_module.items() for layer in self._members.get(name, [name])}

    def by_module[T](self, by_layer: Mapping[str, T]) -> dict[str, T]:
        found = dict(by_layer)
        for name, layers in self._members.items():
            if chosen := [layer for layer in layers if layer in found]:
                if left := [layer for layer in layers if layer not in found]:
                    raise ValueError(
                        f"targets chooses {chosen[0]} but not {left[0]}, which scan_layers=True runs in the same loop. "
                        "Choose both, or build the model unrolled."
                    )
                found[name], *_ = [found.pop(layer) for layer in layers]
        return found

    def kernels(self, modules: Mapping[str, Adaptable]) -> Weights:
        """Each layer's kernel, by the layer's name."""
        found = {name: module._weights()["weight"] for name, module in modules.items()}
        for name in found.keys() & self._members.keys():
            stack, storage = found.pop(name)
            found |= {layer: (Slice(stack, index), storage) for index, layer in enumerate(self._members[name])}
        return found

    def holds(self, layer: str) -> bool:
        return any(layer in layers for layers in self._members.values())

    def unstacked(self, adapters: Mapping[str, LoraWeights]) -> dict[str, LoraWeights]:
        found = dict(adapters)
        for name in (name for name in adapters if name in self._members):
            a, b, alpha = found.pop(name)
            found |= {layer: LoraWeights(a[index], b[index], alpha) for index, layer in enumerate(self._members[name])}
        return found

    def stacked(self, adapters: Mapping[str, LoraWeights]) -> dict[str, LoraWeights]:
        """Factors that are both zero get no gradient, so a layer without an adapter stays without."""
        found = dict(adapters)
        for name, layers in self._members.items():
            each = [found.pop(layer, None) for layer in layers]
            if first := next(filter(None, each), None):
                found[name] = joined(each, first.alpha / len(first.a) or 1)
        return found
