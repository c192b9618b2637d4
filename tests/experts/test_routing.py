"""The kernels that move rows between tokens and experts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.ops.experts.routing import Routing
from tests.support.accuracy import normal
from tests.support.sweeps import slow

# Expert 1 is empty, a token names expert 2 twice, and -1 and 4 belong to other devices.
IDS = np.array([[0, 2, 3], [2, 2, -1], [4, -1, 4], [3, 0, 2], [2, 3, 4]], np.int32)
WIDTHS = [(192, "bfloat16"), slow(128, "float16"), slow(2880, "bfloat16")]


@pytest.mark.parametrize(("width", "dtype"), WIDTHS)
def test_each_pair_gets_its_token_and_the_rest_of_a_tile_zeros(mosaic, width, dtype):
    routing, tokens = Routing.of(jnp.asarray(IDS), 4, 4), normal(0, (len(IDS), width), dtype)
    spread = np.asarray(jax.jit(Routing.of_tokens, static_argnums=1)(routing, mosaic, tokens))
    owners = [0, 3, 5, 5, 0, 1, 1, 3, 4, 5, 5, 5, 0, 3, 4, 5]
    np.testing.assert_array_equal(spread[: len(owners)], np.pad(np.asarray(tokens), ((0, 1), (0, 0)))[owners])


@pytest.mark.parametrize(("width", "dtype"), WIDTHS)
def test_a_token_sums_its_own_rows_whatever_the_others_hold(mosaic, width, dtype):
    routing, weights = Routing.of(jnp.asarray(IDS), 4, 4), normal(1, IDS.shape)
    rows = normal(0, (len(routing.pair_of_row), width), dtype)
    rows = jnp.where(routing.pair_of_row[:, None] < IDS.size, rows, jnp.nan)
    combined = jax.jit(Routing.to_tokens, static_argnums=1)(routing, mosaic, rows, weights)
    expected = np.zeros((len(IDS), width))
    for token, slot in np.argwhere((IDS >= 0) & (IDS < 4)):
        expected[token] += float(weights[token, slot]) * np.asarray(rows, np.float64)[routing.row_of_pair[token, slot]]
    np.testing.assert_allclose(np.asarray(combined, np.float64), expected, rtol=jnp.finfo(dtype).eps, atol=1e-6)
