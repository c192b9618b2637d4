"""Inputs on which other libraries' fused losses have gone wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from tests.loss.problems import (
    BF16,
    F16,
    F32,
    Problem,
    assert_matches_reference,
    first_schedule_by_default,
    fused,
    of_arrays,
    problem,
)
from tests.support.accuracy import normal, relative_error
from tests.support.kernels import on_gpu
from tests.support.sweeps import slow, xla_by_default


def value_and_gradients(inputs, **options):
    step = jax.value_and_grad(lambda *arrays: of_arrays(fused, inputs.labels, **options)(*arrays).sum(), (0, 1, 2))
    return jax.jit(step)(inputs.x, inputs.weight, inputs.bias)


def test_each_token_has_its_own_cotangent():
    inputs = problem(4, 8, 15, F32, bias=True)._replace(labels=np.array([-100, 1, 2, 3]))
    cotangent = np.array([0, 1, -2, 0.5], np.float32)
    _, pullback = jax.vjp(of_arrays(fused, inputs.labels, reduction="none"), inputs.x, inputs.weight, inputs.bias)
    dx, dweight, dbias = pullback(cotangent)

    x, weight = np.float64(inputs.x), np.float64(inputs.weight)
    odds = np.exp(x @ weight.T + np.float64(inputs.bias))
    slopes = cotangent[:, None] * (odds / odds.sum(1, keepdims=True) - np.eye(4, 15))
    assert not dx[0].any()
    for actual, exact in [(dx, slopes @ weight), (dweight, slopes.T @ x), (dbias, slopes.sum(0))]:
        assert relative_error(actual, exact) < 1e-5


@first_schedule_by_default
@pytest.mark.parametrize("chunk_size", [16, slow(None)])
def test_weight_gradient_is_summed_in_float32(chunk_size, schedule):
    inputs = Problem(jnp.ones((16384, 16), BF16), jnp.zeros((2, 16), BF16), np.zeros(16384, np.int32))
    _, (_, dweight, _) = value_and_gradients(inputs, reduction="sum", chunk_size=chunk_size, **schedule)
    np.testing.assert_array_equal(dweight, np.repeat([[-8192], [8192]], 16, axis=1))


@pytest.mark.exhaustive
def test_accum_dtype_is_honoured():
    inputs = Problem(jnp.ones((16384, 16), BF16), jnp.zeros((2, 16), BF16), np.zeros(16384, np.int32))
    options = {"reduction": "sum", "chunk_size": 16, "accum_dtype": BF16, "implementation": "xla"}
    assert (value_and_gradients(inputs, **options)[1][1][1] == 2048).all()


@first_schedule_by_default
def test_float16_loss_scaling_prevents_underflow(schedule):
    tokens = 4096 if on_gpu() else 1024
    x, weight, labels = jnp.ones((tokens, 16), F16), jnp.zeros((32768, 16), F16), np.zeros(tokens, np.int32)
    dweight = jax.jit(jax.grad(lambda weight: 1024 * fused(Problem(x, weight, labels), **schedule)))(weight)
    np.testing.assert_array_equal(dweight[1:], 2.0**-5)


def test_microbatches_share_one_denominator():
    hidden = jnp.array([[[0.0], [0], [0], [0]], [[1], [1], [1], [1]]])
    weight, labels = jnp.array([[2.0], [0], [0], [0]]), np.array([[0, 0, -100, -100], [0, 0, 0, 0]])

    def accumulated(weight):
        return sum(pk.causal_lm_loss(hidden[i], weight, labels[i], num_items_in_batch=4) for i in range(2))

    loss, gradient = jax.jit(jax.value_and_grad(accumulated))(weight)
    np.testing.assert_allclose(loss, 0.6021, atol=1e-4)
    np.testing.assert_allclose(gradient, jax.grad(lambda w: pk.causal_lm_loss(hidden, w, labels))(weight), rtol=1e-5)


@pytest.mark.exhaustive
def test_bias_alone_sets_the_logits(implementation):
    inputs = Problem(normal(0, (2, 8), BF16), jnp.zeros((4, 8), BF16), np.int32([0, 1]), jnp.array([2.0, 0, 0, 0]))
    losses, _ = assert_matches_reference(inputs, reduction="none", implementation=implementation)
    np.testing.assert_allclose(losses, [0.3408, 2.3408], atol=1e-4)


@pytest.mark.parametrize("bias", [slow(False), True])
@pytest.mark.parametrize(("dtype", "weight_dtype"), [(BF16, F32), (F32, BF16)])
def test_mixed_dtypes(dtype, weight_dtype, bias):
    loss, _ = assert_matches_reference(problem(8, 16, 33, dtype, weight_dtype=weight_dtype, bias=bias))
    assert loss.dtype == F32


@xla_by_default
@first_schedule_by_default
def test_all_tokens_ignored(implementation, schedule):
    inputs = problem(4, vocabulary=10, bias=True)._replace(labels=np.full(4, -100))
    results = value_and_gradients(inputs, label_smoothing=0.1, **schedule, implementation=implementation)
    assert not any(leaf.any() for leaf in jax.tree.leaves(results))


def test_zero_denominators_give_zero():
    inputs = problem(4, vocabulary=10, dtype=F32)
    assert fused(inputs, ce_weight=np.zeros(10, np.float32)) == 0
    assert fused(inputs._replace(labels=np.full(4, -100)), return_token_accuracy=True).token_accuracy == 0
    assert pk.causal_lm_loss(*inputs[:3], num_items_in_batch=0) == 0


@pytest.mark.cpu
@pytest.mark.parametrize("label", [4, -1, 5, 2**32 + 1, np.uint64(2**63 + 1)])
def test_known_label_out_of_range_raises(label):
    x, weight, *_ = problem(2, vocabulary=8)
    with pytest.raises(ValueError, match=r"labels holds .* from 0 to 3"):
        pk.fused_linear_cross_entropy(x, weight, np.array([label, label]), vocab_size=4)
    with pytest.raises(ValueError, match="labels holds"):
        pk.causal_lm_loss(x, weight, np.array([label, label]), vocab_size=4)


@xla_by_default
def test_traced_label_out_of_range_gives_nan(implementation):
    x, weight, *_ = problem(4, vocabulary=8)

    @jax.jit
    def run(x, labels):
        loss = of_arrays(fused, labels, vocab_size=4, implementation=implementation)
        per_token = of_arrays(fused, labels, vocab_size=4, implementation=implementation, reduction="none")
        return per_token(x, weight), *jax.value_and_grad(loss)(x, weight)

    per_token, mean, dx = run(x, np.array([0, 4, -1, -100]))
    np.testing.assert_array_equal(np.isnan(per_token), [False, True, True, False])
    assert np.isnan(mean)
    assert np.isnan(dx[1:3].astype(F32)).all()


@xla_by_default
@pytest.mark.parametrize(
    "options", [slow({}), {"label_smoothing": 0.1, "softcap": 1e3}, slow({"label_smoothing": 0.1})], ids=str
)
def test_padding_does_not_leak(implementation, options):
    real = 1000 if implementation == "xla" or on_gpu() else 100
    weight = jnp.zeros((real + 24, 64), BF16).at[:real, 0].set(-20).at[real:].set(3)
    inputs = Problem(jnp.ones((4, 64), BF16), weight, np.array([0, 1, real - 1, 7]), jnp.zeros(real + 24).at[-1].set(9))
    loss, (_, dweight, dbias) = value_and_gradients(inputs, vocab_size=real, **options, implementation=implementation)
    np.testing.assert_allclose(loss, np.log(real), rtol=1e-4)
    assert not dweight[real:].any()
    assert not dbias[real:].any()
