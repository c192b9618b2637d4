"""FP8 matmuls on the main loop, which by default takes only large ones, and with an adapter's thin factors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.fp8_scales import E4M3, Scaled
from pallas_kernels.mosaic.epilogues.linear import Layers, project
from pallas_kernels.mosaic.matmul.operands import SumScales
from pallas_kernels.ops.fp8.matmuls import Fp8Kernel
from pallas_kernels.ops.linear.contraction import Term
from reference import lora, mlp
from tests.fp8 import test_mlp
from tests.fp8.support import errors, step
from tests.linear.test_main_loop import BF16, F32, MAIN_LOOP, at_any_size  # noqa: F401
from tests.support.accuracy import in_float64, normal, relative_error
from tests.support.kernels import on_gpu
from tests.support.sweeps import slow

# Several ragged tiles each way on a GPU, and what an interpreter can afford.
TOKENS, DEEP, WIDE = (1000, 1152, 1344) if on_gpu() else (24, 128, 192)
MLP_SIZES = (1280, 640, 1152) if on_gpu() else (256, 128, 128)


def small_integers(seed, *shape):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float32)


def scaled(seed, rows, columns, dtype=BF16):
    """A matrix whose sums are exact in any order, and its values."""
    values, scales = small_integers(seed, rows, columns), np.exp2(small_integers(seed, rows).clip(-1, 1))
    return Scaled(jnp.dtype(dtype), jnp.asarray(values, E4M3), jnp.asarray(scales)), values * scales[:, None]


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(("depth", "rank", "dtype"), [(DEEP, 5, BF16), slow(640, 70, BF16), slow(DEEP, 5, jnp.float16)])
def test_a_sum_of_terms_with_an_adapter_a_bias_and_an_addend(depth, rank, dtype):
    shapes = (TOKENS, depth), (WIDE, depth), (TOKENS, 128), (WIDE, 128)
    matrices, (x, kernel, y, other) = zip(
        *(scaled(seed, *shape, dtype) for seed, shape in enumerate(shapes)), strict=True
    )
    shapes = (TOKENS, rank), (rank, WIDE), (WIDE,), (TOKENS, WIDE)
    features, b, bias, addend = arrays = [small_integers(seed, *shape) for seed, shape in enumerate(shapes, 4)]

    def total(x, kernel, y, other, features, b, bias, addend):
        terms = Term(x, Fp8Kernel(None, kernel)), Term(features, b), Term(y, Fp8Kernel(other, None), True)
        return MAIN_LOOP.sum_of_terms(terms, bias, addend)

    expected = (x @ kernel.T + addend).astype(dtype).astype(F32) + y @ other.T + features @ b + bias
    result = jax.jit(total)(*matrices, *(array.astype(dtype) for array in arrays))
    np.testing.assert_array_equal(result, expected.astype(dtype))


@pytest.mark.parametrize(("dtype", "adds"), [(F32, True), slow(F32, False), slow(BF16, False)])
def test_a_sum_over_tokens(mosaic, dtype, adds):
    (left, exact_left), (right, exact_right) = scaled(0, DEEP, 64), scaled(1, DEEP, WIDE)
    start = small_integers(2, 64, WIDE)
    result = jax.jit(lambda a, b, total: MAIN_LOOP.over_tokens(a, b, dtype, total))(
        left, right, start if adds else None
    )
    np.testing.assert_array_equal(result, (exact_left.T @ exact_right + start * adds).astype(dtype))


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("dtype", [F32, slow(BF16), slow(jnp.float16)])
def test_a_sum_over_tokens_on_the_main_loop(dtype):
    (left, exact_left), (right, exact_right) = scaled(0, 640, 320 if on_gpu() else 64), scaled(1, 640, WIDE)
    start = small_integers(2, exact_left.shape[1], WIDE).astype(dtype)

    def alone_and_added(left, right, start):
        return [MAIN_LOOP.over_tokens(left, right, dtype, total) for total in (None, start)]

    alone, added = jax.jit(alone_and_added)(left, right, start)
    np.testing.assert_array_equal(alone, (exact_left.T @ exact_right).astype(dtype))
    assert relative_error(added, exact_left.T @ exact_right + start) <= jnp.finfo(dtype).eps


@pytest.mark.exhaustive
@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(
    "op",
    [
        pk.gated_mlp,
        functools.partial(pk.tiled_gated_mlp, num_shards=2),
        pytest.param(functools.partial(pk.gated_mlp, save_product=False), marks=pytest.mark.gpu),
    ],
    ids=["plain", "tiled", "no product"],
)
def test_an_mlp_agrees_with_xla(op):
    arrays = test_mlp.problem(*MLP_SIZES, BF16)
    ours, xla = (test_mlp.run(op, *arrays, implementation=name) for name in ("mosaic", "xla"))
    assert errors(ours, xla).max() < test_mlp.SAME_SUMS


@pytest.mark.exhaustive
@pytest.mark.usefixtures("at_any_size")
def test_an_mlp_in_float16_is_as_near_the_truth_as_xla_s():
    """Here the main loop rounds gate and up, which XLA leaves in float32."""
    arrays = test_mlp.problem(*MLP_SIZES, jnp.float16)
    exact = in_float64(step(mlp.gated_mlp), *arrays)
    ours, xla = (errors(test_mlp.run(pk.gated_mlp, *arrays, implementation=name), exact) for name in ("mosaic", "xla"))
    np.testing.assert_array_less(ours, 1.02 * xla)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [4096, 131072])
def test_a_long_sum_of_one_sign(length):
    x, kernel = (abs(jax.random.normal(jax.random.key(rows), (rows, length)) * 64).astype(E4M3) for rows in (128, 256))
    layer = Layers(
        x, [kernel], [None], transposed=True, scales=SumScales(jnp.dtype(BF16), jnp.ones(128), jnp.ones(256))
    )
    assert relative_error(project(layer, F32), np.asarray(x, np.float64) @ np.asarray(kernel, np.float64).T) < 2e-3


@pytest.mark.parametrize(("length", "rank"), [(128, 5), slow(640, 16), slow(17 * 128, 72)])
def test_an_adapter_reads_a_matrix_in_8_bits(mosaic, length, rank):
    width = 384 if on_gpu() else 128
    (wide, exact_wide), (tall, exact_tall) = scaled(0, width, length), scaled(1, length, width)
    factor = small_integers(2, length, rank)

    def products(wide, tall, factor):
        return MAIN_LOOP.times_thin(wide, factor), MAIN_LOOP.thin_over_tokens(factor, tall, F32)

    traced = jax.jit(products).trace(wide, tall, factor.astype(BF16))
    assert "fp8_thin_matmul" in str(traced.jaxpr)
    features, gradient = jax.jit(products)(wide, tall, factor.astype(BF16))
    np.testing.assert_array_equal(features, (exact_wide @ factor).astype(BF16))
    np.testing.assert_array_equal(gradient, factor.T @ exact_tall)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("at_any_size")
def test_an_adapted_mlp_and_all_its_gradients():
    tokens, hidden, inner = MLP_SIZES
    sizes, weights = {"gate": (hidden, inner), "up": (hidden, inner), "down": (inner, hidden)}, {}
    for seed, (name, (depth, width)) in enumerate(sizes.items()):
        weights[f"{name}_kernel"] = normal(seed, (depth, width), BF16, scale=depth**-0.5)
        weights[f"{name}_lora_a"] = normal(10 + seed, (depth, 6), BF16, scale=depth**-0.5)
        weights[f"{name}_lora_b"] = normal(20 + seed, (6, width), BF16, scale=0.3)
    arrays = normal(30, (tokens, hidden), BF16), weights, normal(31, (tokens, hidden), BF16)

    ours = jax.jit(step(lambda x, weights: pk.lora_gated_mlp(x, **weights, fp8=True, implementation="mosaic")))
    assert "fp8_thin_matmul" in str(ours.trace(*arrays).jaxpr)
    exact = in_float64(step(lambda x, weights: lora.lora_gated_mlp(x, **weights)), *arrays)
    assert errors(ours(*arrays), exact).max() < 0.08
