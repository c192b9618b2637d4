"""Inputs that are known to break attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from tests.attention.problems import ALWAYS, GPU, SLOW, arrays, cases_on_paths, check, differentiated, on_paths, runs

LENGTH = 200


@on_paths(mosaic=GPU)
def test_documents_do_not_leak(implementation):
    def attend(query, key, value):
        ids = np.array([0, 0, 1, 1])
        return pk.dot_product_attention(
            query, key, value, is_causal=True, segment_ids=ids, implementation=implementation
        )

    ones, values = jnp.ones((4, 1, 1), jnp.bfloat16), jnp.arange(1, 5, dtype=jnp.bfloat16).reshape(4, 1, 1)
    output, pullback = jax.vjp(jax.jit(attend), ones, ones, values)
    assert output.ravel().tolist() == [1, 1.5, 3, 3.5]
    d_query, d_key, d_value = (d.ravel().tolist() for d in pullback(ones.at[:2].set(0)))
    assert (d_query[:2], d_key[:2], d_value) == ([0, 0], [0, 0], [0, 0, 1.5, 0.5])


@cases_on_paths("sinks", {False: (ALWAYS, SLOW), True: (SLOW, GPU)})
def test_padding_and_ids_in_any_order(sinks, implementation):
    """A query that sees nothing has output 0 and no gradient."""
    # A sink's gradient is one number a head, and the errors of just two would compare by chance.
    operands = arrays(LENGTH, sinks=sinks, heads=(16 if sinks else 2, 1))
    patterns = {
        "left padding": runs([(-1, 130), (0, 70)]),
        "only padding": runs([(-1, 100), (-5, 100)]),
        "an id that comes back": runs([(7, 64), (2**31 - 1, 30), (-1, 4), (3, 30), (7, 72)]),
        "no order at all": np.random.default_rng(0).integers(-1, 9, (1, LENGTH), np.int32),
    }
    for ids in patterns.values():
        output, gradients = check(implementation, operands, ids, is_causal=True)
        assert not any(np.asarray(array)[ids < 0].any() for array in (output, *gradients[:3]))


@on_paths()
def test_blocks_of_other_documents_are_never_read(implementation):
    """A mask alone would let NaN through, as 0 times NaN. The first document ends on an edge of every tile."""
    ids, operands = runs([(0, 128), (1, 72)]), arrays(LENGTH)
    program = jax.jit(differentiated(pk.dot_product_attention, implementation=implementation, is_causal=True))
    for poisoned in (0, 1):
        spoilt = [np.where(ids[..., None, None] == poisoned, np.nan, x).astype(x.dtype) for x in operands]
        for array in jax.tree.leaves(program(ids, *spoilt)):
            assert (np.isnan(np.asarray(array, np.float32)).any((2, 3)) == (ids == poisoned)).all()


@on_paths()
def test_large_values_in_the_padding_change_nothing(implementation):
    ids, operands = runs([(-1, 30), (0, 150), (-1, 20)]), arrays(LENGTH)
    spoilt = [np.where(ids[..., None, None] < 0, x * 1e12, x).astype(x.dtype) for x in operands]
    check(implementation, spoilt, ids, is_causal=True)


@pytest.mark.parametrize("kind", ["spread", "all far above zero", "all far below zero"])
@on_paths()
def test_large_scores(kind, implementation):
    query, key, value = arrays(LENGTH)
    if kind == "spread":
        query, key = query * 30, key * 30
    else:
        query, key = query.at[..., 0].set(64), key.at[..., 0].set(64 if "above" in kind else -64)
    check(implementation, (query, key, value), runs([(0, LENGTH)]), is_causal=True)


@on_paths(SLOW, GPU)
@pytest.mark.parametrize("softcap", [None, 50.0])
def test_products_beyond_the_range_of_float16(softcap, implementation):
    """Each query is its own key, so that its score is 65536 and by far its largest."""
    signs, _, value = arrays(LENGTH, heads=(1, 1), dtype=jnp.float16)
    key = jnp.sign(signs) * 32
    options = {"implementation": implementation, "softcap": softcap, "scale": 1.0}
    output, gradients = jax.jit(differentiated(pk.dot_product_attention, **options))(None, key, key, value)
    assert all(np.isfinite(array).all() for array in (output, *gradients))
    assert softcap or np.array_equal(output, value)


@on_paths(SLOW, GPU)
def test_sinks_far_from_the_scores(implementation):
    operands = arrays(LENGTH, heads=(4, 1))
    check(implementation, (*operands, jnp.array([-jnp.inf, -1e4, 2.0, 1e4])), runs([(-1, 70), (0, 130)]))


@pytest.mark.exhaustive
def test_sums_over_many_blocks_are_float32(small_blocks):
    """Every query gives the one key a gradient of 1. A bfloat16 sum of blocks of 64 would stop at 16384."""
    query, key = jnp.zeros((32768, 1, 1), jnp.bfloat16), jnp.ones((1, 1, 1), jnp.bfloat16)
    d_value = jax.grad(lambda value: pk.dot_product_attention(query, key, value, implementation="xla").sum())(key)
    assert d_value.item() == 32768


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["mosaic", "portable"])
def test_offsets_past_2_to_the_31(path):
    """The last sequence starts at element 2^31, and has the results of that sequence run alone."""
    options = {"local_window_size": (99, 0), "implementation": path}

    @jax.jit(static_argnums=0)
    def last_results(before, last):
        x = jnp.pad(last, ((before, 0), (0, 0), (0, 0), (0, 0)))
        output, pullback = jax.vjp(lambda *x: pk.dot_product_attention(*x, **options), x, x, x)
        return [array[-1] for array in (output, *pullback(x))]

    last = arrays(512, heads=(8, 8), size=128)[0] / 4
    jax.tree.map(np.testing.assert_array_equal, last_results(4096, last), last_results(0, last))
