"""Our ops called from PyTorch, by the wall clock. The floor is the same op called from JAX."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

import pallas_kernels
from benchmarks.case import LIGER_AT_ITS_BEST, OURS, Case, Jax, Torch, forward_backward, normal, torch_forward_backward

_LOSS_SHAPES = {
    "llama3": ("Llama 3 8B", (16384, 4096, 128256), None),
    "gemma2": ("Gemma 2 2B", (8192, 2304, 256000), 30.0),
    "qwen2.5": ("Qwen2.5 0.5B", (16384, 896, 151936), None),
    "gpt2": ("GPT-2", (16384, 768, 50257), None),
}


def cases(small: bool) -> list[Case]:
    hidden, intermediate = (64, 128) if small else (4096, 14336)
    tokens = 16 if small else 16384
    return [
        _norm("call", "The cost of a call: RMSNorm", 8, 128),
        _norm("rms", "RMSNorm", 2 * tokens, hidden),
        _swiglu(tokens, intermediate),
        _mlp(tokens, hidden, intermediate),
        *(
            _loss(name, title, (32, 64, 257) if small else sizes, softcap)
            for name, (title, sizes, softcap) in _LOSS_SHAPES.items()
        ),
    ]


def _case(
    op: str,
    wrt: Sequence[int],
    options: dict[str, Any],
    peers: dict[str, Callable[[], Callable[..., Any]]],
    *,
    cotangent: bool = True,
    **fields: Any,
) -> Case:
    def ours() -> Callable[..., Any]:
        import interop

        return functools.partial(getattr(interop, op), **options)

    def step(build: Callable[[], Callable[..., Any]]) -> Torch:
        return Torch(lambda: torch_forward_backward(build(), wrt, cotangent=cotangent), wall_clock=True)

    return Case(
        floor=Jax(
            forward_backward(functools.partial(getattr(pallas_kernels, op), **options), wrt, cotangent=cotangent)
        ),
        contenders={label: step(build) for label, build in {OURS: ours, **peers}.items()},
        reference="floor",
        **fields,
    )


def _eager(op: str, **options: Any) -> Callable[[], Callable[..., Any]]:
    def build() -> Callable[..., Any]:
        from interop.parity.table import transformers_peers

        return functools.partial(getattr(transformers_peers, op), **options)

    return build


def _liger(function: str, **options: Any) -> Callable[[], Callable[..., Any]]:
    def build() -> Callable[..., Any]:
        from liger_kernel.transformers import functional

        return functools.partial(getattr(functional, function), **options)

    return build


def _normals(*shapes: tuple[int, ...]) -> Callable[[jax.Array], tuple[jax.Array, ...]]:
    return lambda key: tuple(map(normal, jax.random.split(key, len(shapes)), shapes))


def _norm(name: str, title: str, tokens: int, hidden: int) -> Case:
    peers = {"transformers": _eager("rms_norm"), "Liger": _liger("liger_rms_norm", eps=1e-6)}
    inputs = _normals((tokens, hidden), (hidden,), (tokens, hidden))
    return _case("rms_norm", (0, 1), {}, peers, name=name, title=title, shape=f"{tokens} x {hidden}", inputs=inputs)


def _swiglu(tokens: int, width: int) -> Case:
    peers = {"transformers": _eager("swiglu"), "Liger": _liger("liger_swiglu")}
    inputs = _normals(*[(tokens, width)] * 3)
    return _case("swiglu", (0, 1), {}, peers, name="swiglu", title="SwiGLU", shape=f"{tokens} x {width}", inputs=inputs)


def _mlp(tokens: int, hidden: int, intermediate: int) -> Case:
    def inputs(key: jax.Array) -> tuple[jax.Array, ...]:
        wide, rows = (intermediate, hidden), (tokens, hidden)
        x, *weights, cotangent = _normals(rows, wide, wide, wide[::-1], rows)(key)
        return x, *(weight / weight.shape[1] ** 0.5 for weight in weights), cotangent

    def around(activation: Callable[[], Callable[..., Any]]) -> Callable[[], Callable[..., Any]]:
        def build() -> Callable[..., Any]:
            gated = activation()
            return lambda x, gate, up, down: gated(x @ gate.T, x @ up.T) @ down.T

        return build

    peers = {"transformers": around(_eager("swiglu")), "Liger": around(_liger("liger_swiglu"))}
    shape = f"{tokens} x {hidden} x {intermediate}"
    return _case(
        "gated_mlp",
        (0, 1, 2, 3),
        {"kernel_layout": "OI"},
        peers,
        name="mlp",
        title="Gated MLP",
        shape=shape,
        inputs=inputs,
    )


def _loss(name: str, title: str, sizes: tuple[int, int, int], softcap: float | None) -> Case:
    tokens, hidden, vocabulary = sizes

    def inputs(key: jax.Array) -> tuple[jax.Array, ...]:
        keys = jax.random.split(key, 3)
        x, weight = normal(keys[0], (tokens, hidden)), normal(keys[1], (vocabulary, hidden), scale=hidden**-0.5)
        return x, weight, jax.random.randint(keys[2], (tokens,), 0, vocabulary)

    liger = functools.partial(_liger, "liger_fused_linear_cross_entropy", softcap=softcap)
    return _case(
        "fused_linear_cross_entropy",
        (0, 1),
        {"softcap": softcap},
        {"Liger": liger(), LIGER_AT_ITS_BEST: liger(chunk_mem_const=8)},
        cotangent=False,
        name=f"loss-{name}",
        title=f"Fused loss, {title}",
        shape=f"{tokens} x {hidden} x {vocabulary}",
        inputs=inputs,
        target=1.03 if name == "llama3" else None,
    )
