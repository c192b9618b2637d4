"""Experts on several devices give one device's values and gradients, however many rounds the routing takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P

import pallas_kernels as pk
from pallas_kernels.ops.experts.rounds import Rounds
from tests.experts import layers
from tests.experts.test_op import naive, operands, random_ids, routed
from tests.modules.meshes import on_mesh, put
from tests.sharding.meshes import assert_matches, check, make_mesh
from tests.support.accuracy import normal
from tests.support.collectives import collectives
from tests.support.sweeps import slow, sweep

pytestmark = pytest.mark.cpu

AXES = ("data", "expert", "model")


def check_op(mesh, ids, arrays, exchange_axis, expert_axis=(), frozen=(), manual=None, **options):
    """Returns the kinds of collective that the program has in loops."""

    def local(x, ids, *arrays):
        y = routed(pk.moe_mlp, ids, exchange_axis=exchange_axis, expert_axis=expert_axis, **options)(x, *arrays)
        return jax.lax.psum(y, expert_axis)

    tokens, experts = P(exchange_axis or None), P(exchange_axis + expert_axis)
    specs = (tokens, tokens, experts, experts, experts, tokens, experts, experts, experts)[: len(arrays) + 1]
    mapped = jax.shard_map(local, in_specs=specs, out_specs=tokens, axis_names=set(manual or mesh.axis_names))
    compiled = check(mesh, mapped, naive, (arrays[0], ids, *arrays[1:]), specs, frozen)
    return {each.kind for each in collectives(compiled) if each.in_loop}


@pytest.mark.parametrize(
    ("top_k", "dtype"), [(2, "float32"), (8, "float32"), slow(2, "bfloat16"), slow(8, "bfloat16"), slow(1, "float16")]
)
def test_every_token_routed_to_one_devices_experts(top_k, dtype):
    ids = 6 + random_ids((8 * 23, top_k), 2)
    arrays = operands(ids, 16, 12, 10, dtype, biases=True)
    in_loops = check_op(make_mesh("explicit", (8,), ("expert",)), ids, arrays, ("expert",))
    assert in_loops == ({"all-to-all"} if top_k < 8 else set())


@pytest.mark.parametrize(("devices", "top_k", "skewed_rounds"), [(8, 2, 7), (32, 8, 23)])
def test_balanced_routing_takes_one_round(devices, top_k, skewed_rounds):
    def count(ids):
        return Rounds.of(128 // devices, ids.size, devices, ("expert",)).add_later(1, ids, lambda _: 1)

    count, ids = jax.jit(jax.vmap(count, axis_name="expert")), random_ids((devices, 8192, top_k), 128)
    assert count(ids).tolist() == [1] * devices
    ids[3] = 0
    assert count(ids).tolist() == [skewed_rounds] * devices


@pytest.mark.parametrize("seed", sweep(range(12), default=[0]))
def test_drawn_axes_and_routing(seed):
    random = np.random.default_rng(seed)
    axes, count = tuple(map(str, random.permutation(AXES))), random.integers(4)
    top_k, frozen = random.choice([1, 2, 5]), [(), (2, 3, 4), (0, 5)][random.integers(3)]
    popularity = random.dirichlet(np.full(16, random.choice([0.05, 1, 100])))
    ids = random.choice(16, (8, 67, top_k), p=popularity).astype(np.int32)
    arrays = operands(ids, 16, 6, 5, jnp.float32, biases=random.integers(2))
    check_op(make_mesh("explicit", (2, 2, 2), AXES), ids, arrays, axes[:count], axes[count:], frozen)


@pytest.mark.parametrize("kind", ["explicit", "auto"])
@pytest.mark.exhaustive
def test_beside_an_open_axis(kind):
    ids = random_ids((8, 9, 1), 3)
    mesh = make_mesh(kind, (2, 4), AXES[:2])
    check_op(mesh, ids, operands(ids, 8, 6, 5, jnp.float32), ("expert",), manual=("expert",))


@pytest.mark.parametrize("extra", [0, slow(1)])
def test_a_round_that_is_just_full(extra):
    """Each of 4 devices has room for 7 of a peer's 20 pairs."""
    ids = np.tile(np.repeat(np.arange(4, dtype=np.int32), [7 + extra, 7, 6 - extra, 0]), 4)[:, None]
    check_op(make_mesh("explicit", (4,), ("expert",)), ids, operands(ids, 4, 6, 5, jnp.float32), ("expert",))


def _exchanging(**options):
    def local(ids, *arrays):
        return routed(pk.moe_mlp, ids, exchange_axis="expert", **options)(*arrays)

    return jax.shard_map(local, in_specs=P("expert"), out_specs=P("expert"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("path", ["mosaic", "portable"])
def test_the_kernels_sum_no_unwritten_row(mosaic, path):
    """The interpreter fills new arrays with NaN. One device gets no pair, and the other's second round is not full."""
    ids = 2 + random_ids((2 * 5, 1), 2)
    x, *others = operands(ids, 4, 128, 64)
    with on_mesh((2,), "auto", ("expert",)):
        y = jax.jit(_exchanging(implementation=path))(ids, x, *others)
    assert_matches(y, naive, x, ids, *others, dtype=x.dtype)


@pytest.mark.parametrize("top_k", [1, slow(8)])
def test_an_id_out_of_range_gives_its_token_alone_nan(top_k):
    ids = random_ids((16, top_k), 8)
    ids[3], ids[12, 0] = -1, 8
    with on_mesh((4,), "auto", ("expert",)):
        y = jax.jit(_exchanging())(ids, *operands(ids, 8))
    np.testing.assert_array_equal(np.isnan(np.asarray(y, np.float32)).mean(axis=1), np.isin(range(16), [3, 12]))


@pytest.mark.parametrize("top_k", [1, 8])
@pytest.mark.parametrize("tokens", [0, 4])
@pytest.mark.exhaustive
def test_no_token_or_one_on_each_device(tokens, top_k):
    ids = random_ids((tokens, top_k), 8)
    check_op(make_mesh("auto", (4,), ("expert",)), ids, operands(ids, 8, 6, 5, jnp.float32, biases=True), ("expert",))


def test_an_axis_cannot_both_split_the_tokens_and_not():
    ids = random_ids((4, 1), 4)
    with on_mesh((4,), "auto", ("expert",)), pytest.raises(ValueError, match="share an axis"):
        jax.eval_shape(_exchanging(expert_axis="expert"), ids, *operands(ids, 4))


def _in_shard_map(manual, check_vma=True):
    def spec(param):
        return P(*(name if name in manual else None for name in getattr(param, "out_sharding", ())))

    def run(layer, x, mask):
        tokens = P(tuple(name for name in AXES[:2] if name in manual))
        weights = jax.tree.map(spec, layer, is_leaf=lambda node: isinstance(node, nnx.Variable))
        specs = {"in_specs": (weights, tokens, tokens), "out_specs": (tokens, P(), P())}
        return jax.shard_map(layers.outputs, **specs, axis_names=set(manual), check_vma=check_vma)(layer, x, mask)

    return run


def _scanned(layer, x, mask):
    stacked = jax.tree.map(lambda array: jnp.stack([array / 2, array]), x)
    results = jax.lax.map(lambda x: jax.checkpoint(layers.outputs)(layer, x, mask), stacked)
    return jax.tree.map(lambda array: array[1], results)


def _vmapped(layer, x, mask):
    """The other member of the batch has all its tokens alike, and so takes another number of rounds."""
    results = jax.vmap(lambda x: layers.outputs(layer, x, mask))(jnp.stack([x * 0, x]))
    return jax.tree.map(lambda array: array[1], results)


CONTEXTS = {
    "jit": layers.outputs,
    "remat": jax.checkpoint(layers.outputs),
    "scan": _scanned,
    "vmap": _vmapped,
    "shard_map": _in_shard_map(AXES),
    "unchecked shard_map": _in_shard_map(AXES, check_vma=False),
    "shard_map of the experts": _in_shard_map(["expert"]),
    "shard_map of the data": _in_shard_map(["data"]),
}


@pytest.mark.parametrize(
    ("context", "kind", "top_k"),
    sweep(
        [(context, kind, top_k) for context in CONTEXTS for kind in ("explicit", "auto") for top_k in (1, 3)],
        default=[("scan", "auto", 1)],
    ),
)
def test_a_layer_whose_router_favours_one_device(context, kind, top_k):
    random = np.random.default_rng(list(f"{context} {kind} {top_k}".encode()))
    # XLA cannot partition a shard_map inside one whose only axis has a single device.
    shape = (2, 4, 1) if context.endswith("data") or random.integers(2) else (1, 4, 2)
    tokens = AXES[1::-1] if context.endswith("experts") else AXES[:2]
    options = {"axis": "model", "fsdp_axis": str(random.choice(["data", "expert"])), "data_axis": AXES[:2]}
    x, mask = np.asarray(normal(0, (8, 37, layers.HIDDEN))), random.random((8, 37)) < 0.8
    with on_mesh(shape, kind, AXES):
        layer = nnx.jit(
            lambda: layers.make(top_k, expert_axis="expert", use_bias=True, use_router_bias=True, **options)
        )()
        layer.router_bias[...] += 3 * (jnp.arange(layers.EXPERTS) // 2 == 1)
        results = jax.jit(layers.with_gradients(CONTEXTS[context]))(layer, put(x, tokens), put(mask, tokens))
    layers.assert_follows_the_formula(layer, results, x, mask, top_k=top_k)
    load = results[1][2]
    assert load[2:4].sum() > 0.5 * load.sum()
