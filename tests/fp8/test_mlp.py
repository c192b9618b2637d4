import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels import device
from pallas_kernels.fp8_scales import Scaled
from pallas_kernels.ops.fp8 import quantize
from reference import fp8 as emulation
from reference import lora, mlp
from tests.fp8.support import errors, rowwise_product, step
from tests.support.accuracy import in_float64, normal
from tests.support.kernels import on_gpu
from tests.support.sweeps import slow, sweep

# Between the products, another last bit now and then decides a rounding to 8 bits the other way. A GPU's sums differ
# from the emulation's in more than the last bit. FP8 itself is off by 6e-2.
SAME_SUMS = 5e-3
_EMULATED = 3e-2 if on_gpu() else SAME_SUMS


def problem(tokens=8, hidden=128, intermediate=136, dtype=jnp.float32):
    shapes = (hidden, intermediate), (hidden, intermediate), (intermediate, hidden)
    kernels = [normal(seed, shape, dtype, shape[0] ** -0.5) for seed, shape in enumerate(shapes)]
    return normal(3, (tokens, hidden), dtype), *kernels, normal(4, (tokens, hidden), dtype)


def run(op, *arrays, **options):
    return jax.jit(step(functools.partial(op, fp8=True, **options)))(*arrays)


@pytest.mark.parametrize("save_product", [True, slow(False)])
@pytest.mark.parametrize("activation", sweep(["silu", "gelu_tanh", "gelu_exact"], default=["silu"]))
def test_the_nine_products_are_the_emulated_ones(activation, save_product):
    arrays, options = problem(37, 24, 40), {"activation": activation, "save_product": save_product}
    emulated = jax.jit(functools.partial(emulation.gated_mlp_step, **options))(*arrays)
    assert errors(run(pk.gated_mlp, *arrays, **options), emulated).max() < _EMULATED


@pytest.mark.parametrize(
    ("op", "dtype", "sizes"),
    [
        slow(pk.gated_mlp, "bfloat16", ()),
        slow(functools.partial(pk.tiled_gated_mlp, num_shards=2), "float16", (5,)),
        pytest.param(pk.gated_mlp, "bfloat16", (300, 1024, 14336), marks=pytest.mark.gpu),
        pytest.param(pk.gated_mlp, "bfloat16", (1152, 576, 8192), marks=pytest.mark.gpu),
        pytest.param(pk.gated_mlp, "bfloat16", (1001, 128, 4864), marks=pytest.mark.gpu),
        pytest.param(
            functools.partial(pk.gated_mlp, save_product=False), "bfloat16", (384, 128, 8192), marks=pytest.mark.gpu
        ),
        pytest.param(pk.gated_mlp, "float32", (1001, 576, 1544), marks=pytest.mark.gpu),
    ],
)
def test_the_kernels_agree_with_xla(mosaic, op, dtype, sizes):
    *arrays, dy = problem(*sizes, dtype=dtype)
    biases = [normal(seed, arrays[1].shape[1:], dtype) for seed in (5, 6)]

    def biased(*arrays, **options):
        return op(*arrays[:4], gate_bias=arrays[4], up_bias=arrays[5], **options)

    kernels, xla = (run(biased, *arrays, *biases, dy, implementation=name) for name in (mosaic, "xla"))
    assert errors(kernels, xla).max() < SAME_SUMS


@pytest.mark.parametrize("count", [slow(1), slow(5), pytest.param(2001, marks=pytest.mark.gpu)])
def test_warpgroups_that_share_a_wide_row_give_the_bytes_of_xla(mosaic, count):
    random, width = np.random.default_rng(count), 4224
    x = np.asarray(normal(0, (count, width))).copy()
    # Each row's largest value lies with another warp.
    x[np.arange(count), random.integers(width, size=count)] = 40
    scales = (np.exp2(random.integers(-2, 2, size)).astype(np.float32) for size in (count, width))
    operand = Scaled(jnp.dtype("bfloat16"), jnp.asarray(x, jnp.bfloat16), *scales)

    def rounded(name):
        return jax.jit(lambda a: quantize.results_by_rows(name, "pair", lambda a: [a, a * a], [a], 2))(operand)

    # On one SM, a team takes several rows in turn.
    with mock.patch.object(device, "_H100", device.Gpu((9, 0), sm_count=1)):
        for kernel, xla in zip(rounded(mosaic), rounded("xla"), strict=True):
            np.testing.assert_array_equal(kernel.rows, xla.rows)
            np.testing.assert_array_equal(*(np.asarray(side.values, np.float32) for side in (kernel, xla)))


@pytest.mark.parametrize(
    ("op", "dtype"),
    [(pk.gated_mlp, "float32"), slow(functools.partial(pk.tiled_gated_mlp, num_shards=3), "float16")],
)
def test_within_a_quarter_of_the_row_wise_recipe(op, dtype):
    def rowwise(x, gate, up, down):
        return rowwise_product(jax.nn.silu(rowwise_product(x, gate)) * rowwise_product(x, up), down)

    arrays = problem(200, 128, 256, dtype)
    exact, theirs = (in_float64(step(fn), *arrays) for fn in (mlp.gated_mlp, rowwise))
    assert all(errors(run(op, *arrays), exact) <= 1.25 * errors(theirs, exact))


@pytest.mark.exhaustive
def test_biases_adapters_and_the_other_layout():
    x, *kernels, dy = problem(64, 48, 80)
    sizes = {"gate": (48, 80), "up": (48, 80), "down": (80, 48)}
    extras = {}
    for seed, (name, (features_in, features_out)) in enumerate(sizes.items()):
        extras[f"{name}_lora_a"] = normal(10 + seed, (4, features_in), scale=0.1)
        extras[f"{name}_lora_b"] = normal(20 + seed, (features_out, 4), scale=0.3)
        extras[f"{name}_bias"] = normal(30 + seed, (features_out,), scale=0.5)

    def adapted(op, x, kernels, extras, **options):
        return op(x, **kernels, **extras, kernel_layout="OI", **options)

    arrays = x, {f"{name}_kernel": kernel.T for name, kernel in zip(sizes, kernels, strict=True)}, extras, dy
    exact = in_float64(step(functools.partial(adapted, lora.lora_gated_mlp)), *arrays)
    actual = run(functools.partial(adapted, pk.lora_gated_mlp), *arrays)
    assert errors(actual, exact).max() < 0.08
    assert errors(actual[1][2]["down_bias"], exact[1][2]["down_bias"]) < 1e-5


def test_zeros_and_nan_stay_in_their_rows():
    x, *kernels, dy = problem(8, 24, 40)
    y, (dx, *_) = run(pk.gated_mlp, x.at[0].set(0).at[1, 3].set(jnp.inf), *kernels, dy.at[2].set(0))
    assert not np.any([y[0].any(), dx[0].any(), dx[2].any()])
    np.testing.assert_array_equal(np.isnan(y).any(axis=1), np.arange(8) == 1)


@pytest.mark.parametrize(("save_product", "widths"), [(True, (24, 40, 40, 40)), (False, (24, 40, 40))])
def test_the_backward_pass_keeps_its_activations_in_8_bits(save_product, widths):
    x, *kernels, _ = problem(100, 24, 40, jnp.bfloat16)
    op = functools.partial(pk.gated_mlp, fp8=True, save_product=save_product)
    pullback = jax.eval_shape(lambda *arrays: jax.vjp(op, *arrays)[1], x, *kernels)
    kept = [(leaf.shape[1], leaf.dtype) for leaf in jax.tree.leaves(pullback) if leaf.ndim == 2 and len(leaf) == 100]
    assert sorted(kept) == [(width, jnp.float8_e4m3fn) for width in widths]
