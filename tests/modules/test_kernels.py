"""The layers on the Mosaic GPU kernels: interpreted on several CPU devices, and compiled on one GPU."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flax_modules as fm
from benchmarks.cases import modules as benchmark
from tests.modules.catalogue import gated, linear, mean_loss, norm, plain, random, random_weights
from tests.modules.meshes import MESHES, on_mesh, put
from tests.support.accuracy import FLOORS, in_float64, relative_error
from tests.support.kernels import kernel_count, on_gpu, running_kernels

HIDDEN, WIDE, VOCAB = 64, 192, 150
X, DY = (random(seed, 8, 3, HIDDEN).astype(jnp.bfloat16) for seed in (0, 1))
IDS = np.random.default_rng(0).integers(0, VOCAB, (8, 3), dtype=np.int32)
LABELS = np.where(np.arange(3) < np.arange(8)[:, None], IDS[::-1], -100).astype(np.int32)


def tied_formula(w, x):
    logits = linear(w, x + w["weight"][IDS])
    return mean_loss(logits.astype(jnp.promote_types(logits.dtype, jnp.float32)), LABELS)


LAYERS = {
    "norm": (functools.partial(fm.RMSNorm, HIDDEN), norm),
    "swiglu": (functools.partial(fm.GatedMLP, HIDDEN, WIDE, axis="model"), gated),
    "relu2": (
        functools.partial(fm.MLP, HIDDEN, WIDE, activation="relu2", use_bias=False, axis="model"),
        functools.partial(plain, activation=lambda a: jnp.maximum(a, 0) ** 2),
    ),
    "tied": (functools.partial(fm.Embedding, VOCAB, HIDDEN, parallel="vocab", pad_to_multiple=192), tied_formula),
}


def with_gradients(fn):
    def objective(parameters, x):
        y = fn(parameters, x)
        return jnp.sum(y * DY) if y.ndim else y, y

    return jax.grad(objective, (0, 1), has_aux=True)


def call(layer, x):
    return layer.loss(x + layer(IDS), LABELS) if isinstance(layer, fm.Embedding) else layer(x)


@functools.cache
def reference(name):
    """Weights, the exact gradients and output, and the error that the accuracy rule allows each."""
    build, formula = LAYERS[name]
    weights = {key: value.astype(jnp.bfloat16) for key, value in random_weights(build, scale=0.15).items()}
    step = with_gradients(formula)
    exact, naive = in_float64(step, weights, X), jax.jit(step)(weights, X)
    return weights, exact, jax.tree.map(lambda a, e: max(FLOORS["bfloat16"], 2 * relative_error(a, e)), naive, exact)


# Interpreting is slow, so the cheapest kernel runs on every mesh and the others on a few.
INTERPRETED = [
    *(("relu2", *mesh) for mesh in MESHES),
    ("norm", (2, 4), "explicit"),
    ("swiglu", (2, 3), "auto"),
    ("tied", (2, 4), "explicit"),
]


@pytest.mark.parametrize(
    ("name", "shape", "kind"),
    [
        *(pytest.param(name, (1, 1), kind, marks=pytest.mark.gpu) for name in LAYERS for kind in ("explicit", "auto")),
        pytest.param(*INTERPRETED[2], marks=pytest.mark.cpu),
        *(
            pytest.param(*case, marks=[pytest.mark.cpu, pytest.mark.exhaustive])
            for case in INTERPRETED[:2] + INTERPRETED[3:]
        ),
    ],
    ids=lambda value: "x".join(map(str, value)) if isinstance(value, tuple) else value,
)
def test_gradients_through_the_kernels(name, shape, kind):
    weights, exact, limits = reference(name)
    options = {"fsdp_axis": "data", "param_dtype": jnp.bfloat16, "implementation": "mosaic"}
    with running_kernels(), on_mesh(shape, kind):
        layer = nnx.eval_shape(lambda: LAYERS[name][0](rngs=nnx.Rngs(0), **options))
        layer.load_weights(weights)
        lowered = jax.jit(with_gradients(call)).lower(layer, put(X, "data"))
        assert kernel_count(lowered.as_text()) if on_gpu() else "callback" in lowered.as_text()
        (dlayer, dx), y = lowered.compile()(layer, put(X, "data"))
    actual = (dlayer.export_weights(), dx), y
    shares = jax.tree.map(lambda a, e, limit: relative_error(a, e) / limit, actual, exact, limits)
    assert all(share <= 1 for share in jax.tree.leaves(shares)), shares


def large_results(compiled):
    """The dtype and size of every large array that a kernel, library call or copy of the program writes."""
    found = re.findall(r"= (.+?) (?:fusion|custom-call|copy)\(", compiled.as_text())
    arrays = [array for types in found for array in re.findall(r"\b(bf16|f32)\[([\d,]+)\]", types)]
    sizes = [(dtype, math.prod(map(int, dims.split(",")))) for dtype, dims in arrays]
    return sorted((dtype, size) for dtype, size in sizes if size > 2**20)


@pytest.mark.gpu
@pytest.mark.parametrize("case", benchmark.cases(small=False), ids=lambda case: case.name)
def test_a_layer_on_one_device_does_the_bare_ops_work(case):
    """Tests share the GPU, so this compares the compiled programs. The benchmark times the same pairs."""
    shapes = jax.eval_shape(case.inputs, jax.random.key(0))
    layer, bare = (jax.jit(contender.fn).lower(*shapes) for contender in (case.contenders["ours"], case.floor))
    assert kernel_count(layer.as_text()) == kernel_count(bare.as_text())
    assert kernel_count(layer.as_text()) > 0 or case.name == "linear"
    # Autotuning would allocate the operands, and could choose differently for the two.
    layer, bare = (lowered.compile({"xla_gpu_autotune_level": 0}) for lowered in (layer, bare))
    assert large_results(layer) == large_results(bare) != []
    assert layer.memory_analysis().temp_size_in_bytes <= 1.02 * bare.memory_analysis().temp_size_in_bytes
