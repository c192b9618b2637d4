"""The layers among Flax's other parts."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flax_modules as fm
from tests.modules.catalogue import IDS, LABELS, USES, gated, mean_loss, norm, random
from tests.modules.meshes import on_mesh, put
from tests.support.accuracy import FLOORS, normal, relative_error
from tests.support.sweeps import slow


@pytest.mark.parametrize("name", ["row", "norm", "swiglu", "mlp-relu2", "head-vocab"])
@pytest.mark.parametrize(
    ("options", "given", "result"),
    [
        ({}, jnp.bfloat16, jnp.float32),
        ({"dtype": jnp.bfloat16}, jnp.float32, jnp.bfloat16),
        ({"param_dtype": jnp.float16}, jnp.float16, jnp.float16),
    ],
)
def test_dtypes_follow_flax(name, options, given, result):
    use = USES[name]
    layer = nnx.eval_shape(lambda: use.build(rngs=nnx.Rngs(0), **options))
    x = jax.ShapeDtypeStruct((0, use.width), given)
    assert jax.eval_shape(lambda layer, x: layer(x), layer, x).dtype == result
    gradients = jax.eval_shape(jax.grad(lambda layer, x: layer(x).sum()), layer, x)
    assert {leaf.dtype for leaf in jax.tree.leaves(gradients)} == {jnp.dtype(options.get("param_dtype", jnp.float32))}


def test_a_norm_with_a_residual():
    use, residual = USES["norm"], random(7, *USES["norm"].x.shape)
    normed, total = use.layer().with_residual(use.x - residual, residual)
    assert relative_error(total, use.x) < 1e-6
    assert relative_error(normed, use.exact[0]) < 1e-5


@pytest.mark.cpu
@pytest.mark.parametrize("kind", ["explicit", "auto"])
@pytest.mark.parametrize("leading", [(), (3,), (1, 8)], ids=str)
def test_tokens_that_the_data_axis_does_not_divide(leading, kind):
    use, x = USES["swiglu"], random(0, *leading, 24)
    with on_mesh((2, 4), kind):
        y = use.layer(fsdp_axis="data")(x)
    assert relative_error(y, gated(use.weights, x)) < 1e-5


@pytest.mark.cpu
@pytest.mark.parametrize("kind", ["explicit", "auto"])
def test_vmap_over_the_sequence(kind):
    use = USES["swiglu"]
    with on_mesh((2, 4), kind):
        use.check(wrap=lambda _: jax.vmap(use.call, (None, 1, 1), out_axes=1))


@pytest.mark.cpu
@pytest.mark.parametrize("shape", [slow((1, 1)), slow((1, 4)), (2, 2)], ids=str)
@pytest.mark.parametrize("parallel", ["column", "row"])
def test_gradients_are_not_scaled_by_the_device_count(parallel, shape):
    with on_mesh(shape):
        ones = nnx.initializers.ones
        layer = fm.Linear(4, 4, use_bias=False, parallel=parallel, kernel_init=ones, rngs=nnx.Rngs(0))
        dlayer, dx = jax.jit(jax.grad(lambda layer, x: layer(x).sum(), (0, 1)))(layer, put(np.ones((8, 4)), "data"))
    np.testing.assert_array_equal(dlayer.kernel[...], 8)
    np.testing.assert_array_equal(dx, 4)


class Model(nnx.Module):
    def __init__(self, rngs):
        self.embed = fm.Embedding(333, 24, parallel="vocab", fsdp_axis="data", rngs=rngs)
        self.norm = fm.RMSNorm(24, rngs=rngs)
        self.mlp = fm.GatedMLP(24, 48, axis="model", fsdp_axis="data", rngs=rngs)

    def __call__(self, ids, labels):
        x = self.embed(ids)
        return self.embed.loss(x + self.mlp(self.norm(x)), labels)

    def export_weights(self):
        return {name: layer.export_weights() for name, layer in nnx.iter_children(self)}


def formula(weights):
    x = weights["embed"]["weight"][IDS]
    return mean_loss((x + gated(weights["mlp"], norm(weights["norm"], x))) @ weights["embed"]["weight"].T)


@pytest.mark.cpu
def test_training_with_optax_matches_the_formula_and_keeps_the_padding_zero():
    optax = pytest.importorskip("optax")
    # Unlike Adam, momentum shows a gradient that is off by a constant factor.
    rule = optax.chain(optax.add_decayed_weights(0.01), optax.sgd(0.5, momentum=0.9))

    @nnx.jit
    def step(model, optimizer, ids, labels):
        optimizer.update(model, nnx.grad(lambda model: model(ids, labels))(model))

    @jax.jit
    def plain_step(weights, state):
        updates, state = rule.update(jax.grad(formula)(weights), state, weights)
        return optax.apply_updates(weights, updates), state

    with on_mesh((2, 4)):
        model = Model(nnx.Rngs(0))
        optimizer, weights = nnx.Optimizer(model, rule, wrt=nnx.Param), model.export_weights()
        for _ in range(3):
            step(model, optimizer, put(IDS, "data"), put(LABELS, "data"))
    state = rule.init(weights)
    for _ in range(3):
        weights, state = plain_step(weights, state)
    assert max(jax.tree.leaves(jax.tree.map(relative_error, model.export_weights(), weights))) < 1e-5
    assert not np.asarray(model.embed.embedding[...])[333:].any()
    assert model.embed.embedding.sharding.spec == jax.P("model", "data")


@pytest.mark.cpu
@pytest.mark.parametrize("kind", ["explicit", "auto"])
def test_from_linen(kind):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nnx.bridge.to_linen(fm.GatedMLP, 24, 48, axis="model", name="mlp")(x)

    def in_pytorch_order(variables):
        layers = nn.meta.unbox(variables)["params"]["mlp"]
        return {f"{name}.weight": np.asarray(layer["kernel"]).T for name, layer in layers.items()}

    use = USES["swiglu"]
    with on_mesh((2, 4), kind):
        x = use.inputs()[0]
        variables = jax.jit(Block().init)(jax.random.key(0), x)
        assert nn.get_partition_spec(variables)["params"]["mlp"]["down_proj"]["kernel"] == jax.P("model", None)
        gradients = jax.jit(jax.grad(lambda v, x, dy: jnp.sum(Block().apply(v, x) * dy)))(variables, x, use.x)
    expected = jax.jit(jax.grad(lambda w: jnp.sum(gated(w, use.x) * use.x)))(in_pytorch_order(variables))
    assert max(jax.tree.leaves(jax.tree.map(relative_error, in_pytorch_order(gradients), expected))) < 1e-5


@pytest.mark.parametrize(
    "build",
    [
        functools.partial(fm.Linear, 32, 48),
        functools.partial(fm.Linear, 32, 48, parallel="row"),
        functools.partial(fm.Linear, 32, 48, lora_rank=2),
        functools.partial(fm.LMHead, 48, 32, pad_to_multiple=1),
    ],
    ids=["linear", "row", "adapted", "head"],
)
def test_bfloat16_gradients_are_summed_in_float32(build):
    layer = build(param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    x, dy = normal(0, (4, 256, 32), jnp.bfloat16), normal(1, (4, 256, 48), jnp.bfloat16)
    gradients = jax.jit(lambda layer, x, dy: jax.vjp(lambda layer: layer(x), layer)[1](dy)[0])(layer, x, dy)
    x, dy = (np.float64(array).reshape(1024, -1) for array in (x, dy))
    exact = {"weight": dy.T @ x, "bias": dy.sum(axis=0)}
    for name, gradient in gradients.export_weights().items():
        assert relative_error(gradient, exact[name]) < FLOORS["bfloat16"]


def test_parameters_that_are_numpy_arrays():
    use = USES["embedding"]
    layer = jax.device_get(use.layer())
    np.testing.assert_array_equal(layer(IDS), use.weights["weight"][IDS])
    np.testing.assert_array_equal(layer.export_weights()["weight"], use.weights["weight"])
