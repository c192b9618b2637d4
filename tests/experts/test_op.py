import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from reference import experts as reference
from tests.support.accuracy import assert_accurate, normal, with_gradients
from tests.support.kernels import on_gpu
from tests.support.sweeps import slow, sweep

BIASES = "gate_bias", "up_bias", "down_bias"
# Interpreting seven kernels takes a minute.
KERNELS = "mosaic", "portable"
KERNELS_ON_A_GPU = pytest.mark.parametrize(
    "implementation", ["xla", *(pytest.param(path, marks=pytest.mark.gpu) for path in KERNELS)]
)


def operands(ids, experts, hidden=64, wide=128, dtype=jnp.bfloat16, layout="IO", biases=False, kernel_dtype=None):
    sizes = (hidden, wide), (hidden, wide), (wide, hidden)
    kernels = [normal(i, (experts, *size), kernel_dtype or dtype, size[0] ** -0.5) for i, size in enumerate(sizes)]
    return (
        normal(3, (*ids.shape[:-1], hidden), dtype),
        *(kernel if layout == "IO" else kernel.mT for kernel in kernels),
        normal(4, ids.shape),
        *(normal(5 + i, (experts, size[1]), dtype) for i, size in enumerate(sizes) if biases),
    )


def routed(op, ids, **options):
    def run(x, gate, up, down, weights, *biases):
        return op(x, gate, up, down, ids, weights, **dict(zip(BIASES, biases, strict=False)), **options)

    return run


def naive(x, ids, *arrays):
    return routed(reference.moe_mlp, ids)(x, *arrays)


def check(implementation, ids, arrays, **options):
    ours, formula = (
        routed(pk.moe_mlp, ids, implementation=implementation, **options),
        routed(reference.moe_mlp, ids, **options),
    )
    return assert_accurate(with_gradients(ours), with_gradients(formula), *arrays, dtype=arrays[0].dtype)


def random_ids(shape, experts, seed=0):
    return np.random.default_rng(seed).integers(0, experts, shape, dtype=np.int32)


@pytest.mark.parametrize("implementation", ["xla", *map(slow, KERNELS)], indirect=True)
def test_an_empty_expert_an_expert_of_two_tiles_and_one_chosen_twice(implementation):
    ids = np.array([[2, 2]] * 130 + [[0, 2]] * 3, np.int32)
    _, gradients = check(implementation, ids, operands(ids, 3, biases=True))
    assert not any(gradients[index][1].any() for index in (1, 2, 3, 5, 6, 7))


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        (
            {"biases": True, "layout": "OI"},
            {"activation": "gpt_oss", "limit": 1.0, "alpha": 0.6, "kernel_layout": "OI"},
        ),
        slow({"dtype": jnp.float16, "hidden": 320, "wide": 576}, {"activation": "gelu_tanh"}),
        slow({"kernel_dtype": jnp.float32, "hidden": 192, "wide": 64}, {"activation": "gelu_exact"}),
    ],
    ids=["gpt-oss", "float16", "float32 kernels"],
)
@KERNELS_ON_A_GPU
def test_options(implementation, sizes, options):
    ids = random_ids((3, 41, 3), 5)
    check(implementation, ids, operands(ids, 5, **sizes), **options)


def test_float32_at_awkward_sizes():
    ids = random_ids((7, 1), 11)
    check(None, ids, operands(ids, 11, 5, 3, jnp.float32, biases=True), activation="gpt_oss", limit=0.7)


@pytest.mark.parametrize("seed", sweep(range(3), default=[0]))
@KERNELS_ON_A_GPU
def test_group_sizes_around_every_tile_edge(implementation, seed):
    random = np.random.default_rng(seed)
    sizes = np.maximum(random.choice([0, 64, 128, 256, 512], 8) + random.integers(-1, 2, 8), 0)
    ids = random.permutation(np.repeat(np.arange(8, dtype=np.int32), sizes))[:, None]
    check(implementation, ids, operands(ids, 8, *(384, 320) if on_gpu() else (16, 24)))


@pytest.mark.gpu
@pytest.mark.parametrize("path", KERNELS)
def test_many_tiles_give_the_same_bits_on_every_run(path):
    ids = np.minimum(random_ids((4099, 4), 24), 15)
    arrays = operands(ids, 16, 512, 768)
    run = jax.jit(with_gradients(routed(pk.moe_mlp, ids, implementation=path)))
    xla = jax.jit(with_gradients(routed(pk.moe_mlp, ids, implementation="xla")))(*arrays)
    first = jax.device_get(run(*arrays))
    for ours, theirs in zip(*map(jax.tree.leaves, (first, xla)), strict=True):
        ours, theirs = np.asarray(ours, np.float32), np.asarray(theirs, np.float32)
        assert np.linalg.norm(ours - theirs) < 4e-3 * np.linalg.norm(theirs)
    for _ in range(5):
        jax.tree.map(np.testing.assert_array_equal, jax.device_get(run(*arrays)), first)


@pytest.mark.parametrize("stray", [-1, 3, 2**32 + 1])
def test_an_id_out_of_range_raises(stray):
    ids = np.array([[0, 1], [2, stray]])
    with pytest.raises(ValueError, match=f"expert_ids holds {stray}, but there are 3 experts"):
        routed(pk.moe_mlp, ids)(*operands(ids, 3))


def test_under_tracing_it_gives_its_token_nan():
    ids = np.array([[0, 1], [2, 3], [-1, 0], [1, 1]], np.int32)
    y = jax.jit(lambda ids, *arrays: routed(pk.moe_mlp, ids)(*arrays))(ids, *operands(ids, 3))
    np.testing.assert_array_equal(np.isnan(np.asarray(y, np.float32)).mean(axis=1), [0, 1, 1, 0])


def test_no_tokens():
    ids = np.zeros((0, 2), np.int32)
    y, gradients = with_gradients(routed(pk.moe_mlp, ids))(*operands(ids, 3, biases=True))
    assert y.shape == (0, 64)
    assert not any(gradient.any() for gradient in gradients)


def test_bad_arguments():
    ids = random_ids((4, 2), 3)
    x, gate, up, down, weights = operands(ids, 3)
    call = functools.partial(pk.moe_mlp, x, gate, up)
    with pytest.raises(ValueError, match=r"down_kernel has shape \(2, 128, 64\); it must be \(3, 128, 64\)"):
        call(down[:2], ids, weights)
    with pytest.raises(ValueError, match="expert_weights has shape"):
        call(down, ids, weights[:, 0])
    with pytest.raises(ValueError, match="expert_ids has shape"):
        call(down, ids[:, 0], weights)
    with pytest.raises(TypeError, match="expert_ids has dtype float32"):
        call(down, weights, weights)
    with pytest.raises(ValueError, match="up_bias has shape"):
        call(down, ids, weights, up_bias=up[0, 0])
