"""Outputs and all gradients against the unsharded formulas."""

import itertools

import jax
import numpy as np
import pytest
from flax import nnx

from tests.modules.catalogue import USES
from tests.modules.meshes import MESHES, on_mesh, put
from tests.support.accuracy import relative_error
from tests.support.sweeps import slow, sweep

# One use of each layer in each parallel mode runs on every mesh, and the variants on the awkward ones.
MAIN = ["column", "row", "norm", "swiglu", "mlp-relu2", "head-vocab", "tied-vocab"]
VARIANTS = [name for name in USES if name not in (*MAIN, "loss-vocab", "loss-row")]  # test_loss.py has these two


def some_pairs(names, settings):
    """Every name with every setting. `make test` gives every other name one setting, in turn."""
    return sweep(itertools.product(names, settings), default=list(zip(names[::2], itertools.cycle(settings))))


@pytest.mark.quick
@pytest.mark.parametrize("name", sweep([*MAIN, "tiled-row", "embedding-row", "head-row"], default=MAIN[1::2]))
def test_without_a_mesh(name):
    USES[name].check()


@pytest.mark.cpu
@pytest.mark.parametrize(("name", "mesh"), some_pairs(MAIN, MESHES[::-1]), ids=str)
def test_on_every_mesh(name, mesh):
    shape, kind = mesh
    with on_mesh(shape, kind):
        layer, _, gradient = USES[name].check(fsdp_axis="data" if shape in [(2, 4), (8, 1)] else None)
    for param, grad in zip(jax.tree.leaves(layer), jax.tree.leaves(gradient), strict=True):
        assert grad.sharding.is_equivalent_to(param.sharding, param.ndim)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("name", "setting"), some_pairs(VARIANTS, [((2, 3), "explicit", "data"), ((2, 4), "auto", None)]), ids=str
)
def test_variants(name, setting):
    use, (*mesh, fsdp_axis) = USES[name], setting
    with on_mesh(*mesh):
        _, y, _ = use.check(fsdp_axis=fsdp_axis)
        assert y.sharding.is_equivalent_to(put(y, *use.out_spec).sharding, y.ndim)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("name", "kinds"),
    some_pairs(["column-sequence", "embedding-vocab"], [("auto", "explicit"), ("explicit", "auto")]),
    ids=str,
)
def test_mixed_axis_types(name, kinds):
    with on_mesh((2, 4), kinds):
        USES[name].check(fsdp_axis="data")


@pytest.mark.cpu
@pytest.mark.parametrize("kind", ["explicit", "auto"])
def test_the_mesh_is_read_from_the_arrays_when_none_is_set(kind):
    use = USES["swiglu"]
    with on_mesh((2, 4), kind):
        layer, inputs = use.layer(), use.inputs()
    y, pullback = jax.vjp(lambda layer, x: layer(x), layer, inputs[0])
    use.assert_exact(y, *pullback(jax.device_put(use.cotangent, y.sharding)))


def _in_shard_map(use, layer, *, whole=False, check_vma=True):
    in_specs = jax.P() if whole else nnx.get_partition_spec(layer), jax.P(*use.spec), jax.P("data")
    return jax.shard_map(use.call, in_specs=in_specs, out_specs=jax.P(*use.out_spec), check_vma=check_vma)


@pytest.mark.cpu
@pytest.mark.parametrize(
    "name",
    sweep(
        [name for name in USES if name not in ("loss", "loss-vocab", "loss-row")],
        default=["column-sequence", "row-feature-scatter", "norm", "tied-vocab"],
    ),
)
def test_inside_the_callers_shard_map(name):
    use = USES[name]
    with on_mesh((2, 4), "auto"):
        use.check(wrap=lambda layer: _in_shard_map(use, layer), fsdp_axis="data")


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("name", "options"),
    some_pairs(["column-gathered", "tied-row", "row-sequence"], [{"whole": True}, {"check_vma": False}]),
    ids=str,
)
def test_other_kinds_of_shard_map(name, options):
    use = USES[name]
    with on_mesh((2, 4), "auto"):
        use.check(wrap=lambda layer: _in_shard_map(use, layer, **options), fsdp_axis="data")


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["swiglu", slow("tied-vocab")])
def test_inside_a_shard_map_over_the_data_axis_alone(name):
    use = USES[name]
    with on_mesh((2, 4)):
        call = jax.shard_map(use.call, out_specs=jax.P(*use.out_spec), axis_names={"data"})
        use.check(wrap=lambda _: call, fsdp_axis="data")


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("name", "shape"),
    some_pairs(["column", "row", "norm", "swiglu", "head-row", "tied-vocab"], [(1, 1), (1, 4), (2, 2)]),
    ids=str,
)
def test_grad_inside_the_callers_shard_map(name, shape):
    use = USES[name]
    with on_mesh(shape, "auto"):
        layer, (x, labels) = use.layer(), use.inputs()
        specs, x_spec, y_spec = nnx.get_partition_spec(layer), jax.P(*use.spec), jax.P(*use.out_spec)

        @jax.jit
        @jax.shard_map(in_specs=(specs, x_spec, jax.P("data"), y_spec), out_specs=(y_spec, specs, x_spec))
        def step(layer, x, labels, dy):
            y, pullback = jax.vjp(lambda layer, x: use.call(layer, x, labels), layer, x)
            dlayer, dx = pullback(dy)
            return y, dlayer, None if use.width is None else dx

        use.assert_exact(*step(layer, x, labels, np.asarray(use.cotangent)))


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("name", "kind"),
    some_pairs(["column-sequence", "row-sequence", "loss-sequence", "column-gathered"], ["explicit", "auto"]),
)
def test_inside_a_shard_map_over_the_model_axis_alone(name, kind):
    def manual(spec):
        return jax.P(*(axis if axis == "model" else None for axis in spec))

    def wrap(layer):
        in_specs = nnx.get_partition_spec(layer), manual(use.spec), jax.P()
        call = (lambda layer, x, labels: layer.loss(x, labels)) if "loss" in name else use.call
        return jax.shard_map(call, in_specs=in_specs, out_specs=manual(use.out_spec), axis_names={"model"})

    use = USES[name]
    with on_mesh((2, 2), kind):
        use.check(wrap=wrap)


@pytest.mark.cpu
def test_a_sum_scattered_over_a_manual_axis_keeps_its_order_beside_an_open_one():
    """The data axis does not divide a batch of one, so the layer would give it the sequence."""
    use = USES["row-sequence"]
    with on_mesh((2, 2), "auto"):
        layer = use.layer(data_axis="data")
        in_specs = nnx.get_partition_spec(layer), jax.P(None, None, "model"), None
        call = jax.shard_map(use.call, in_specs=in_specs, out_specs=jax.P(None, "model"), axis_names={"model"})
        y = jax.jit(call)(layer, use.x[:1], None)
    assert relative_error(y, use.exact[0][:1]) < 1e-5
