"""What crosses devices in a step of `MixtureOfExperts`, compiled for H100s. docs/experts.md has the same table."""

import collections
import math

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import flax_modules as fm
from tests.sharding.meshes import make_mesh
from tests.sharding.shapes import abstract_layer, shaped
from tests.support.collectives import collectives
from tests.support.offline import absent_gpus, compile_offline

pytestmark = [pytest.mark.cpu, pytest.mark.lowering, pytest.mark.exhaustive]

TOKENS, HIDDEN, WIDTH, EXPERTS, TOP_K = 128, 256, 384, 16, 2


def totals(transfers):
    """XLA joins small arrays into one, so add up the bytes of each kind and number of devices."""
    found = collections.Counter()
    for kind, devices, size in transfers:
        found[kind, devices] += size * (devices > 1)
    return dict(+found)


@pytest.mark.parametrize(("shape", "kind"), [((1, 8, 1), "auto"), ((4, 8, 2), "explicit")])
def test_the_bytes_that_cross(shape, kind):
    def step(layer, x, dy):
        def objective(layer, x):
            # Without a mask, some versions of XLA count the tokens while they compile.
            y, statistics = layer.with_statistics(x, x[..., 0] != 0)
            return y, statistics.balancing_loss

        outputs, pullback = jax.vjp(objective, layer, x)
        return outputs, pullback((dy, jnp.float32(1)))

    mesh = make_mesh(kind, shape, ("data", "expert", "model"), absent_gpus(math.prod(shape)))
    options = {"axis": "model", "expert_axis": "expert", "fsdp_axis": "data", "dtype": jnp.bfloat16}
    layer = abstract_layer(
        mesh, lambda: fm.MixtureOfExperts(HIDDEN, WIDTH, EXPERTS, TOP_K, **options, rngs=nnx.Rngs(0))
    )
    data, expert, model = shape
    x = shaped(mesh, (data * expert, TOKENS, HIDDEN), jnp.bfloat16, ("data", "expert"))
    found = collectives(compile_offline(step, layer, x, x).executable)

    tokens, routing, router = 2 * TOKENS * HIDDEN, 4 * TOKENS * TOP_K, 4 * HIDDEN * EXPERTS
    kernel = 2 * EXPERTS // expert * HIDDEN * WIDTH // model
    # As (kind, devices, bytes of the result). The kernels are in no collective over the experts' axis.
    expected = [("all-gather", expert, expert * size) for size in (tokens, tokens, routing, routing)]
    expected += [("reduce-scatter", expert, size) for size in (tokens, tokens, routing)]
    expected += [("all-reduce", model, size) for size in (tokens, tokens, routing)]
    expected += [("all-gather", data, size) for size in (kernel, kernel, kernel, router)]
    expected += [("reduce-scatter", data, size // data) for size in (kernel, kernel, kernel, router)]
    expected += [("all-reduce", expert, router)]
    expected += [("all-reduce", data * expert, size) for size in (4 * EXPERTS, 4 * EXPERTS, 4)]
    assert totals((c.kind, c.group_size, c.bytes) for c in found) == totals(expected)
    assert not any(c.in_loop for c in found)
