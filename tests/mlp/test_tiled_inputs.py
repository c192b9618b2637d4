"""`tiled` on several token-wise inputs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import pallas_kernels as pk
from tests.sharding.meshes import by_default_on, check, make_mesh
from tests.support.accuracy import assert_accurate, normal, with_gradients
from tests.support.collectives import collectives
from tests.support.sweeps import sweep


def score(inputs, kernel):
    labels, x, others = inputs
    logits = x @ kernel + others["outer"].sum(-1)
    return others["weight"] * jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[..., 0]


def arrays(leading):
    labels = np.random.default_rng(0).integers(0, 5, leading, np.int32)
    return normal(0, (*leading, 6)), normal(1, leading), normal(2, (*leading, 5, 2)), normal(3, (6, 5)), labels


def naive(x, weight, outer, kernel, labels, run=score):
    return run((labels, x, {"weight": weight, "outer": outer}), kernel)


ours = functools.partial(naive, run=functools.partial(pk.tiled, score, num_shards=4))


@pytest.mark.parametrize("leading", sweep([[2, 7], [], [0, 3], [1]], default=[[2, 7], []]), ids=str)
def test_a_pytree_of_any_ranks_and_dtypes(leading):
    *floats, labels = arrays(tuple(leading))
    pair = (with_gradients(functools.partial(fn, labels=jnp.asarray(labels))) for fn in (ours, naive))
    assert_accurate(*pair, *floats, dtype=jnp.float32)


def test_a_tuple_of_equal_shapes_is_not_stacked():
    gate, up = normal(0, (2, 5, 3))
    gradient = jax.grad(lambda up: pk.tiled(lambda pair: pair[0] * pair[1], (gate, up), num_shards=2).sum())(up)
    np.testing.assert_array_equal(gradient, gate)


def test_nested_lists_of_numbers_are_one_array():
    np.testing.assert_array_equal(pk.tiled(jnp.negative, [[1.0, 2], [3, 4]]), [[-1, -2], [-3, -4]])


@pytest.mark.cpu
@by_default_on("explicit")
def test_on_a_mesh(kind):
    tokens = P("data", "model")
    compiled = check(make_mesh(kind), ours, naive, arrays((2, 12)), (tokens, tokens, tokens, P(), P()))
    assert {found.kind for found in collectives(compiled)} == {"all-reduce"}


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        ((np.ones((2, 3, 4)), np.ones(2)), ValueError, r"x\[1\] has shape \(2,\); it must start with \(2, 3\)"),
        ({"x": np.ones((2, 4)), "scale": 2.0}, TypeError, r"x\['scale'\] is a float.*params"),
        ((np.ones((2, 4), np.int32),), TypeError, r"x\[0\] has dtype int32"),
        ((), ValueError, "holds no array"),
    ],
)
def test_bad_inputs(x, error, message):
    with pytest.raises(error, match=message):
        pk.tiled(lambda tile: tile, x)
