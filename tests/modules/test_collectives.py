"""Every collective of a compiled training step, with its size on one device."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import flax_modules as fm
from tests.modules.catalogue import BATCH, HIDDEN, SEQUENCE, USES, WIDE, gated, random
from tests.modules.meshes import make_mesh, on_mesh, put
from tests.sharding.meshes import by_default_on, on_alternate_axis_types
from tests.support.accuracy import relative_error
from tests.support.collectives import collectives, collectives_of, summary
from tests.support.offline import absent_gpus, compile_offline
from tests.support.sweeps import slow

pytestmark = pytest.mark.cpu

REDUCE, GATHER, SCATTER, EXCHANGE = "all-reduce", "all-gather", "reduce-scatter", "all-to-all"
TOKENS = BATCH * SEQUENCE
# The vocabulary layers' stored sizes.
ROWS, COLUMNS = 512, 16

both_kinds = pytest.mark.parametrize("kind", ["explicit", "auto"])


def step_collectives(name, **options):
    """The output serves as its own cotangent, so that the step needs no collective but the layer's."""
    use = USES[name]

    def step(layer, x, labels):
        y, pullback = jax.vjp(lambda layer, x: use.call(layer, x, labels), layer, x)
        dlayer, dx = pullback(y)
        return y, dlayer, None if use.width is None else dx

    return collectives_of(step, use.layer(**options), *use.inputs())


TENSOR_PARALLEL = {
    "linear": [],
    "norm": [(REDUCE, HIDDEN)],
    "column": [(REDUCE, TOKENS * HIDDEN)],
    "column-gathered": [(GATHER, TOKENS * WIDE), (REDUCE, TOKENS * HIDDEN)],
    "column-sequence": [(GATHER, TOKENS * HIDDEN), (SCATTER, TOKENS * HIDDEN // 4)],
    "row": [(REDUCE, TOKENS * WIDE)],
    "row-sequence": [(GATHER, TOKENS * WIDE), (REDUCE, WIDE), (SCATTER, TOKENS * WIDE // 4)],
    "swiglu": [(REDUCE, TOKENS * HIDDEN)] * 2,
    "mlp-relu2": [(REDUCE, TOKENS * HIDDEN)] * 2,
    "geglu-tiled-sequence": [(GATHER, TOKENS * HIDDEN), (SCATTER, TOKENS * HIDDEN // 4)] * 2 + [(REDUCE, HIDDEN)],
    "embedding-vocab": [(REDUCE, TOKENS * 13)],
    "embedding-row": [],
    "head-vocab": [(REDUCE, TOKENS * COLUMNS)],
}


@on_alternate_axis_types(TENSOR_PARALLEL, default=TENSOR_PARALLEL)
def test_tensor_parallelism(name, kind):
    with on_mesh((1, 4), kind):
        assert summary(step_collectives(name)) == sorted(TENSOR_PARALLEL[name])


@by_default_on("auto")
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        slow("loss-vocab", [(REDUCE, TOKENS * COLUMNS)]),
        ("loss-sequence", [(GATHER, TOKENS * COLUMNS), (SCATTER, TOKENS * COLUMNS // 4)]),
        ("loss-row", [(REDUCE, TOKENS * COLUMNS), *[(EXCHANGE, ROWS * COLUMNS // 4)] * 2]),
    ],
)
def test_logits_never_cross_devices(name, expected, kind):
    with on_mesh((1, 4), kind):
        found = step_collectives(name)
    assert summary([c for c in found if c.shape[-1:] == (COLUMNS,) or c.kind != REDUCE], TOKENS) == sorted(expected)
    assert all(c.elements <= 8 * TOKENS for c in found if c.kind == REDUCE and c.shape[-1:] != (COLUMNS,))


@both_kinds
def test_a_replicated_table_sums_only_its_gradient(kind):
    with on_mesh((8, 1), kind):
        assert summary(step_collectives("embedding", param_dtype=jnp.bfloat16)) == [(REDUCE, ROWS * COLUMNS)]


@by_default_on("auto")
def test_fsdp_moves_each_weight_once_however_many_tiles_run(kind):
    with on_mesh((2, 4), kind):
        found = step_collectives("geglu-tiled-sequence", fsdp_axis="data")
    kernel = HIDDEN * WIDE // 4
    over_data = [c for c in found if c.group_size == 2 and len(c.shape) == 2]
    assert summary(over_data) == [(GATHER, kernel)] * 3 + [(SCATTER, kernel // 2)] * 3
    assert not any(c.in_loop for c in found)


def test_fsdp_gathers_a_weight_in_the_dtype_of_the_product():
    use = USES["swiglu"]
    with on_mesh((2, 4)):
        text = jax.jit(use.call).lower(use.layer(fsdp_axis="data", dtype=jnp.bfloat16), *use.inputs()).as_text()
    gathers = [line for line in text.splitlines() if "stablehlo.all_gather" in line]
    assert len(gathers) == 3
    assert all(line.endswith("xbf16>") for line in gathers)


@by_default_on("auto")
def test_a_smaller_axis_gives_smaller_groups(kind):
    use = USES["swiglu"]
    with on_mesh((2, 2, 2), kind, ("data", "model", "pair")):
        layer, x = use.layer(axis="pair", data_axis="data"), use.inputs()[0]
        (only,) = collectives_of(lambda layer, x: layer(x), layer, x)
        assert (only.kind, only.group_size, only.elements) == (REDUCE, 2, TOKENS * HIDDEN // 2)
        assert relative_error(layer(x), use.exact[0]) < 1e-5


@by_default_on("explicit")
@pytest.mark.parametrize("name", ["row", slow("mlp-relu2")])
def test_partial_sums_need_no_collective_and_hold_the_bias_once(name, kind):
    use = USES[name]
    with on_mesh((2, 4), kind):
        layer, x = use.layer(reduce_output=False), use.inputs()[0]
        assert collectives_of(lambda layer, x: layer(x), layer, x) == []
        partial = layer(x)
        assert partial.shape == (4, *use.exact[0].shape)
        assert relative_error(layer(x, reduce_output=True), use.exact[0]) < 1e-5
        use.check(wrap=lambda _: lambda layer, x, labels: layer(x).sum(0), reduce_output=False)


@by_default_on("explicit")
def test_scan_and_remat_over_stacked_layers(kind):
    metadata = {nnx.PARTITION_NAME: None}

    @nnx.split_rngs(splits=3)
    @nnx.vmap(transform_metadata=metadata)
    def build(rngs):
        return fm.GatedMLP(16, 64, axis="model", rngs=rngs)

    @nnx.scan(in_axes=(0, nnx.Carry), out_axes=nnx.Carry, transform_metadata=metadata)
    @nnx.remat
    def apply(layer, x):
        return x + layer(x)

    def formula(weights, x):
        for depth in range(3):
            x += gated({key: value[depth] for key, value in weights.items()}, x)
        return jnp.sum(x * dy)

    x, dy = random(0, 8, 16), random(1, 8, 16)
    step = jax.jit(jax.grad(lambda stack, x: jnp.sum(apply(nnx.clone(stack), x) * dy), (0, 1)))
    with on_mesh((1, 4), kind):
        stack, sharded_x = build(nnx.Rngs(0)), put(x)
        assert stack.up_proj.kernel.sharding.shard_shape((3, 16, 64)) == (3, 16, 16)
        stack.load_weights({key: 0.5 * value for key, value in stack.export_weights().items()})
        dstack, dx = step(stack, sharded_x)
        found = collectives_of(step, stack, sharded_x)
    assert [(c.kind, c.shape, c.in_loop) for c in found] == [(REDUCE, (8, 16), True)] * 2
    expected = jax.jit(jax.grad(formula, (0, 1)))(stack.export_weights(), x)
    assert max(jax.tree.leaves(jax.tree.map(relative_error, (dstack.export_weights(), dx), expected))) < 1e-5


@both_kinds
def test_skip_forward_gives_full_width_zeros_without_communicating(kind):
    with on_mesh((2, 4), kind):
        for name, width, dtype in (("embedding-row", 13, jnp.bfloat16), ("head-vocab", 333, jnp.float32)):
            layer, x = USES[name].layer(dtype=jnp.bfloat16), USES[name].inputs()[0]
            assert collectives_of(type(layer).skip_forward, layer, x) == []
            y = layer.skip_forward(x)
            assert (y.shape, y.dtype) == ((BATCH, SEQUENCE, width), dtype)
            assert not y.any()


@pytest.mark.lowering
@pytest.mark.exhaustive
def test_a_tied_table_moves_once_on_gpus():
    """The lookup and the loss each gather it and scatter its gradient. The GPU compiler merges the pairs."""
    mesh = make_mesh((2, 4)).update(devices=absent_gpus(8).reshape(2, 4))
    table = jax.ShapeDtypeStruct((4096, 256), jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P("model", "data")))
    ids = jax.ShapeDtypeStruct((4, 16), jnp.int32, sharding=jax.NamedSharding(mesh, jax.P("data")))
    options = {"parallel": "vocab", "fsdp_axis": "data", "implementation": "xla"}
    layer = jax.tree.map(lambda _: table, nnx.eval_shape(lambda: fm.Embedding(4096, 256, **options, rngs=nnx.Rngs(0))))
    build = compile_offline(jax.grad(lambda layer, ids: layer.loss(layer(ids), ids)), layer, ids)
    assert summary(collectives(build.executable), above=32 * 256) == [(GATHER, 1024 * 256), (SCATTER, 1024 * 128)]
