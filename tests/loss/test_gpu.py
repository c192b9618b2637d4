"""The loss kernels at sizes that only a GPU can run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.loss.problems import (
    BF16,
    F16,
    F32,
    SCHEDULES,
    Problem,
    assert_matches_reference,
    every_option,
    fused,
    of_arrays,
    problem,
)
from tests.support.accuracy import relative_error

pytestmark = pytest.mark.gpu

KERNEL = ("fused_linear_cross_entropy", "mosaic")
schedules = pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)


@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_large_vocabulary(dtype, choices):
    assert_matches_reference(problem(1024, 512, 128256, dtype))
    assert KERNEL in choices()


@schedules
def test_odd_sizes_and_flax_weights(schedule, choices):
    inputs = problem(2500, 1600, 50257, weight_dtype=F32, layout="HV")
    assert_matches_reference(inputs, weight_layout="HV", chunk_size=1024, **schedule)
    assert choices() == [KERNEL]


@schedules
def test_every_option_with_a_saturated_cap(schedule, choices):
    inputs = problem(1500, 576, 9001, bias=True, spread=25.0)
    options = every_option(inputs, 9001) | {"softcap": 30.0, "use_token_scaling": False}
    assert_matches_reference(inputs, **options, chunk_size=512, **schedule)
    assert choices() == [KERNEL]


def test_chunk_that_is_no_whole_tile():
    inputs = problem(300, 128, 1000)
    inputs = inputs._replace(labels=np.arange(300, dtype=np.int32))
    _, (dx, *_) = assert_matches_reference(inputs, chunk_size=100, implementation="mosaic")
    _, (expected, *_) = assert_matches_reference(inputs._replace(x=inputs.x.astype(F32)), implementation="xla")
    assert max(relative_error(*rows) for rows in zip(np.asarray(dx), np.asarray(expected), strict=True)) < 1e-2


@pytest.mark.parametrize("hidden", [1, 769, 65537])
def test_ragged_float16(hidden):
    x, *others = problem(5, hidden, 33, F16)
    assert_matches_reference(Problem(x * jnp.array([[0.25], [0.5], [1], [2], [4]], F16), *others))


@schedules
def test_same_bits_with_repeated_labels_and_one_diverging_chunk(schedule):
    x, weight, labels, bias = problem(6000, 896, 20000, bias=True)
    inputs = Problem(x.at[3000].multiply(80), weight, (labels % 7).astype(np.int32), bias)
    options = {"chunk_size": 2048, "implementation": "mosaic", **schedule}
    assert_matches_reference(inputs, **options)
    step = jax.jit(jax.value_and_grad(of_arrays(fused, inputs.labels, **options), (0, 1, 2)))
    first = step(inputs.x, weight, bias)
    for _ in range(10):
        jax.tree.map(np.testing.assert_array_equal, step(inputs.x, weight, bias), first)


def test_chunk_past_two_to_the_31_logits():
    x, weight, labels, _ = problem(16896, 64, 128256)
    labels = np.abs(labels)

    def dx(x, labels):
        loss = of_arrays(fused, labels, reduction="sum", chunk_size=16896, implementation="mosaic")
        return jax.jit(jax.grad(loss))(x, weight)

    assert relative_error(dx(x, labels)[-8:], dx(x[-8:], labels[-8:])) < 4e-3
