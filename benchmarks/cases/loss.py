"""The fused linear cross-entropy, forward plus backward, against three cuBLAS matmuls of the same shapes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import pallas_kernels as pk
from benchmarks.case import LIGER_AT_ITS_BEST, Case, Jax, Torch, forward_backward, normal, torch_forward_backward
from reference.loss import naive_linear_cross_entropy

_EVERY_OPTION = {"lse_square_scale": 1e-4, "label_smoothing": 0.1, "softcap": 30.0, "use_token_scaling": True}
_XLA_PATH = "ours, XLA path"
# As in any float16 run, whose gradients would otherwise underflow.
_LOSS_SCALE = 1024


def cases(small: bool) -> list[Case]:
    def case(name: str, title: str, sizes: tuple[int, int, int], *targets: Any, **settings: Any) -> Case:
        return linear_case(name, title, (64, 64, 200) if small else sizes, *targets, **settings)

    llama, qwen, gpt2 = (16384, 4096, 128256), (16384, 896, 151936), (16384, 768, 50257)
    return [
        case("llama3", "Llama 3 8B", llama, 1.04, 2400, headline=True),
        case("gemma2", "Gemma 2 2B, softcap", (8192, 2304, 256000), 1.10, 2400, headline=True, softcap=30.0),
        case("qwen2.5", "Qwen2.5 0.5B", qwen, 1.10, 1800, headline=True),
        case("gpt2", "GPT-2", gpt2, 1.20, 700, headline=True),
        case("llama3-options", "Llama 3 8B, every option", llama, 1.15, 2600, per_class=True, **_EVERY_OPTION),
        case("llama3-ignored", "Llama 3 8B, 60% ignored", llama, 0.55, 2600, ignored=0.6),
        case("llama3-low-memory", "Llama 3 8B, `low_memory=True`", llama, 1.45, 600, low_memory=True),
        case("llama3-flax", "Llama 3 8B, float32 `[hidden, vocabulary]` weight", llama, flax_weight=True),
        case("llama3-float16", "Llama 3 8B, float16", llama, 1.20, 2600, dtype=jnp.float16),
        case("qwen2.5-float16", "Qwen2.5 0.5B, float16", qwen, 1.40, 1800, dtype=jnp.float16),
        case("gpt2-tenfold", "GPT-2, ten times the tokens", (10 * gpt2[0], *gpt2[1:]), repeats=10),
    ]


def linear_case(
    name: str,
    title: str,
    sizes: tuple[int, int, int],
    target: float | None = None,
    target_scratch_mib: float | None = None,
    *,
    headline: bool = False,
    per_class: bool = False,
    ignored: float = 0.0,
    low_memory: bool = False,
    flax_weight: bool = False,
    repeats: int = 1,
    dtype: Any = jnp.bfloat16,
    **options: Any,
) -> Case:
    tokens, hidden, vocabulary = sizes

    def inputs(key: jax.Array) -> tuple[jax.Array, ...]:
        keys = jax.random.split(key, 6)
        weight = normal(keys[1], (vocabulary, hidden), dtype, scale=hidden**-0.5)
        labels = jax.random.randint(keys[2], (tokens,), 0, vocabulary)
        labels = jnp.where(jax.random.uniform(keys[3], (tokens,)) < ignored, -100, labels)
        extras = normal(keys[4], (vocabulary,), scale=0.1), jax.random.uniform(keys[5], (vocabulary,), minval=0.5)
        weight = weight.T.astype(jnp.float32) if flax_weight else weight
        return normal(keys[0], (tokens, hidden), dtype), weight, labels, *(extras if per_class else ())

    def floor_inputs(x: jax.Array, weight: jax.Array, *_: jax.Array) -> tuple[jax.Array, ...]:
        weight = weight.T.astype(x.dtype) if flax_weight else weight
        return x[: tokens // repeats], jnp.pad(weight, ((0, -vocabulary % 128), (0, 0)))

    wrt = (0, 1, 3) if per_class else (0, 1)

    def in_jax(loss: Callable[..., Any], **extra: Any) -> Jax:
        def call(x: jax.Array, weight: jax.Array, labels: jax.Array, bias: Any = None, ce_weight: Any = None) -> Any:
            layout = "HV" if flax_weight else "VH"
            value = loss(x, weight, labels, bias=bias, ce_weight=ce_weight, weight_layout=layout, **options, **extra)
            return value * _LOSS_SCALE if dtype == jnp.float16 else value

        return Jax(forward_backward(call, wrt, cotangent=False))

    contenders: dict[str, Jax | Torch] = {
        "ours": in_jax(pk.fused_linear_cross_entropy, low_memory=low_memory),
        _XLA_PATH: in_jax(pk.fused_linear_cross_entropy, low_memory=low_memory, implementation="xla"),
    }
    if headline:
        contenders["plain XLA"] = in_jax(_plain_loss)
        contenders["torch.compile"] = Torch(functools.partial(_compiled_torch, **options))
    if headline or per_class or ignored:
        contenders["Liger"] = Torch(functools.partial(_liger, wrt, options))
        contenders[LIGER_AT_ITS_BEST] = Torch(functools.partial(_liger, wrt, options | {"chunk_mem_const": 8}))
    return Case(
        name=name,
        title=title,
        shape=f"{tokens} tokens, hidden {hidden}, vocabulary {vocabulary}",
        inputs=inputs,
        floor=Jax(three_matmuls, arrange=floor_inputs, scale=repeats),
        contenders=contenders,
        reference="plain XLA" if headline else _XLA_PATH,
        target=target,
        target_scratch_mib=target_scratch_mib,
        headline=headline,
    )


def three_matmuls(x: jax.Array, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    logits = lax.optimization_barrier(x @ weight.T)
    return logits @ weight, logits.T @ x


def _plain_loss(*args: Any, **options: Any) -> jax.Array:
    return naive_linear_cross_entropy(*args, **options)["loss"]


def _compiled_torch(softcap: float | None = None) -> Callable[..., Any]:
    import torch

    def loss(x: Any, weight: Any, labels: Any) -> Any:
        logits = (x @ weight.T).float()
        return torch.nn.functional.cross_entropy(softcap * (logits / softcap).tanh() if softcap else logits, labels)

    return torch_forward_backward(torch.compile(loss, dynamic=False), (0, 1), cotangent=False)


def _liger(wrt: tuple[int, ...], options: dict[str, Any]) -> Callable[..., Any]:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return torch_forward_backward(functools.partial(liger_fused_linear_cross_entropy, **options), wrt, cotangent=False)
