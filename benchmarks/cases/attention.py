"""Causal attention, forward plus backward. Packed documents' ids are an argument, so nothing is compiled for them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from benchmarks import documents
from benchmarks.case import OURS, Case, Jax, Torch, forward_backward, normal, torch_forward_backward
from benchmarks.model import gemma4

_KERNEL, _XLA_PATH, _CUDNN = "ours, `deterministic=True`", "ours, XLA path", "cuDNN"
_QKV = (0, 1, 2)


@dataclasses.dataclass(frozen=True)
class _Layer:
    batch: int
    length: int
    heads: int
    key_heads: int
    head_size: int
    window: int | None = None
    softcap: float | None = None
    packed: bool = False
    value_size: int | None = None

    @property
    def masks(self) -> dict[str, Any]:
        return {"is_causal": True, "local_window_size": None if self.window is None else (self.window - 1, 0)}


def cases(small: bool, implementation: Any = None) -> list[Case]:
    def case(name: str, title: str, layer: _Layer, **goals: Any) -> Case:
        shrunk = dataclasses.replace(layer, length=32, head_size=8, value_size=layer.value_size and 4)
        return _case(name, title, shrunk if small else layer, implementation, **goals)

    llama, gemma = _Layer(2, 8192, 32, 8, 128), _Layer(2, 8192, 8, 4, 256)
    packed, capped = dataclasses.replace(llama, packed=True), dataclasses.replace(gemma, window=4096, softcap=50.0)
    wide, latent = _Layer(1, 8192, 16, 2, 512), _Layer(2, 8192, 16, 16, 192, value_size=128)
    return [
        case("llama-1b", "Llama 3.2 1B", _Layer(4, 4096, 32, 8, 64), target=1.02, target_scratch_mib=300),
        case("llama-8b", "Llama 3 8B", llama, target=1.02, target_scratch_mib=600),
        case("gemma3", "Gemma 3 4B", dataclasses.replace(gemma, window=1024), target=1.02, target_scratch_mib=300),
        case("gemma2", "Gemma 2 2B", capped, target_ms=5.5, target_scratch_mib=300),
        case("packed", "Llama 3 8B, packed", packed, target_ms=2.0, target_scratch_mib=600),
        case("packed-tenfold", "The same, ten times as long", dataclasses.replace(packed, length=81920)),
        case("gemma4", "Gemma 4 26B, a full layer", wide, target_ms=12, target_scratch_mib=600),
        case("latent", "DeepSeek V3", latent, target_ms=5.4, target_scratch_mib=300),
        case(
            "latent-packed",
            "DeepSeek V3, packed",
            dataclasses.replace(latent, packed=True),
            target_ms=2.0,
            target_scratch_mib=300,
        ),
    ]


def _case(name: str, title: str, layer: _Layer, implementation: Any, **goals: Any) -> Case:
    def inputs(key: jax.Array) -> tuple[jax.Array, ...]:
        heads = layer.heads, layer.key_heads, layer.key_heads, layer.heads
        sizes = [layer.head_size] * 2 + [layer.value_size or layer.head_size] * 2
        *arrays, cotangent = (
            normal(key, (layer.batch, layer.length, count, size))
            for key, count, size in zip(jax.random.split(key, 4), heads, sizes, strict=True)
        )
        return *arrays, jnp.tile(documents.segment_ids(layer.length), (layer.batch, 1)), cotangent

    def ours(**options: Any) -> Jax:
        def attend(q: jax.Array, k: jax.Array, v: jax.Array, ids: Any) -> jax.Array:
            ids, settings = ids if layer.packed else None, layer.masks | options
            return pk.dot_product_attention(q, k, v, segment_ids=ids, softcap=layer.softcap, **settings)

        return Jax(forward_backward(attend, _QKV))

    contenders: dict[str, Jax | Torch] = {
        OURS: ours(implementation=implementation),
        _KERNEL: ours(deterministic=True),
        _XLA_PATH: ours(implementation="xla"),
    }
    # jax.nn offers cuDNN no packing and no softcap, and one head size of up to 256.
    if not layer.packed and (layer.value_size or layer.head_size > 256):
        contenders["PyTorch's SDPA"] = Torch(_sdpa)
    elif not layer.packed and not layer.softcap and jax.default_backend() == "gpu":
        contenders[_CUDNN] = Jax(forward_backward(functools.partial(_cudnn, layer), _QKV))
    if layer.head_size > 256:
        contenders["compiled matmuls"] = Torch(_in_blocks)
    if goals and (layer.packed or layer.window):
        contenders["`flex_attention`"] = Torch(functools.partial(_flex_attention, layer))
    words = [f"{layer.batch} x {layer.length}", f"{layer.heads}+{layer.key_heads} heads of {layer.head_size}"]
    words += [f"values of {layer.value_size}"] * bool(layer.value_size)
    words += [f"window {layer.window}"] * bool(layer.window) + ["softcap"] * bool(layer.softcap)
    return Case(
        name=name,
        title=title,
        shape=", ".join(words),
        inputs=inputs,
        floor=_CUDNN if "target" in goals else None,
        contenders=contenders,
        reference=_XLA_PATH,
        rivals=(_KERNEL, _CUDNN),
        **goals,
    )


def _cudnn(layer: _Layer, q: jax.Array, k: jax.Array, v: jax.Array, _: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(q, k, v, **layer.masks, implementation="cudnn")


def _sdpa() -> Callable[..., Any]:
    """The fastest back end that serves the call. That for wide heads takes no shared key heads."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    order = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

    def attend(q: Any, k: Any, v: Any, _: Any) -> Any:
        sharing = q.shape[2] // k.shape[2]
        k, v = (tensor.repeat_interleave(sharing, 2) if sharing > 1 else tensor for tensor in (k, v))
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        with sdpa_kernel(order, set_priority=True):
            output = scaled_dot_product_attention(q, k, v, is_causal=True)
        return output.transpose(1, 2)

    return torch_forward_backward(attend, _QKV)


def _in_blocks() -> Callable[..., Any]:
    import torch

    def attend(q: Any, k: Any, v: Any, _: Any) -> Any:
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        return gemma4.causal_in_blocks(None, q, k, v, mask=None, scaling=q.shape[-1] ** -0.5)[0]

    return torch_forward_backward(torch.compile(attend, dynamic=False), _QKV)


def _flex_attention(layer: _Layer) -> Callable[..., Any]:
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    ids = torch.from_numpy(documents.segment_ids(layer.length)).cuda()
    window, softcap = layer.window, layer.softcap

    def visible(batch: Any, head: Any, query: Any, key: Any) -> Any:
        return (key <= query) & (ids[query] == ids[key] if window is None else query - key < window)

    def capped(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
        return softcap * (score / softcap).tanh()

    # Made once, as a model does for all its layers.
    blocks = create_block_mask(visible, None, None, layer.length, layer.length, device="cuda")
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    score_mod = capped if softcap else None

    def attend(q: Any, k: Any, v: Any, _: Any) -> Any:
        heads_first = (tensor.transpose(1, 2) for tensor in (q, k, v))
        return compiled(*heads_first, score_mod=score_mod, block_mask=blocks, enable_gqa=True).transpose(1, 2)

    return torch_forward_backward(attend, _QKV)
