"""Adapters on Flax's own `nnx.Linear`s."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flax_modules as fm
from tests.modules.catalogue import random
from tests.modules.meshes import on_mesh, put
from tests.modules.test_accelerate import Gated, assert_same_results, value_and_gradients
from tests.support.accuracy import relative_error
from tests.support.collectives import collectives, summary
from tests.support.sweeps import slow

X, COTANGENT = random(0, 4, 6, 16), random(1, 4, 6, 16)
ADAPTERS = {
    "up": fm.LoraWeights(random(2, 2, 16), random(3, 32, 2), 6.0),
    "down": fm.LoraWeights(random(4, 3, 32), random(5, 16, 3), 3.0),
}


class Stock(nnx.Module):
    def __init__(self, column=None, row=None, **options):
        options |= {"bias_init": nnx.initializers.normal(1.0), "rngs": nnx.Rngs(0)}
        self.up = nnx.Linear(16, 32, kernel_metadata={"out_sharding": column}, **options)
        self.down = nnx.Linear(32, 16, kernel_metadata={"out_sharding": row}, **options)

    def __call__(self, x, out_sharding=None):
        return self.down(jnp.sin(self.up(x)), out_sharding=out_sharding)


def step(model, x, out_sharding=None):
    """The output, and the model with its adapters' gradients in their place."""
    graph, adapters, base = nnx.split(model, nnx.LoRAParam, ...)
    y, pullback = jax.vjp(lambda adapters: nnx.merge(graph, adapters, base)(x, out_sharding), adapters)
    return y, nnx.merge(graph, *pullback(jnp.zeros_like(y) + COTANGENT), base)


def assert_is_the_merged_formula(model, y, gradients):
    base = jax.device_get(nnx.to_pure_dict(nnx.state(model)))

    def formula(factors):
        def layer(name, x):
            a, b = factors[name]
            return x @ (base[name]["kernel"] + ADAPTERS[name].alpha / len(a) * (b @ a).T) + base[name]["bias"]

        y = layer("down", jnp.sin(layer("up", X)))
        return jnp.sum(y * COTANGENT), y

    expected = jax.jit(jax.grad(formula, has_aux=True))({name: weights[:2] for name, weights in ADAPTERS.items()})
    actual = {name: weights[:2] for name, weights in fm.export_lora(gradients).items()}, y
    assert max(jax.tree.leaves(jax.tree.map(relative_error, actual, expected))) < 1e-5


def test_an_adapter_is_added_trained_saved_loaded_and_merged(tmp_path):
    model, forward = Stock(), jax.jit(Stock.__call__)
    graph, parameters, before = nnx.graphdef(model), nnx.to_flat_state(nnx.state(model)), forward(model, X)
    assert fm.add_lora(model, 2, rngs=nnx.Rngs(1)) == ["down", "up"]
    np.testing.assert_allclose(forward(model, X), before, atol=1e-6)
    base = nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.LoRAParam)))
    assert [(path, id(param)) for path, param in base] == [(path, id(param)) for path, param in parameters]

    fm.load_lora(model, ADAPTERS)
    fm.save_lora(model, tmp_path)
    fm.remove_lora(model)
    assert nnx.graphdef(model) == graph
    fm.load_lora(model, tmp_path)
    y, gradients = jax.jit(step)(model, X)
    assert_is_the_merged_formula(model, y, gradients)

    fm.merge_lora(model)
    assert nnx.graphdef(model) == graph
    assert relative_error(forward(model, X), y) < 1e-5


@pytest.mark.exhaustive
@pytest.mark.cpu
@pytest.mark.parametrize("kind", ["explicit", "auto"])
def test_on_a_mesh_adapters_exchange_nothing_of_an_activations_size(kind):
    def large_collectives():
        compiled = jax.jit(step, static_argnums=2).lower(model, x, layout).compile()
        return compiled, summary(collectives(compiled), above=X.size // 2 - 1)

    with on_mesh((2, 4), kind):
        model, x = Stock((None, "model"), ("model", None)), put(X, "data")
        layout = jax.P("data") if kind == "explicit" else None
        _, before = large_collectives()
        fm.load_lora(model, ADAPTERS)
        compiled, after = large_collectives()
        y, gradients = compiled(model, x)
    assert after == before == [("all-reduce", X.size // 2)]
    assert_is_the_merged_formula(model, y, gradients)
    sharding = model.up.kernel[...].sharding
    fm.merge_lora(model)
    assert model.up.kernel[...].sharding == sharding


@pytest.mark.exhaustive
def test_layers_that_vmap_has_stacked():
    layers = nnx.vmap(lambda key: nnx.Linear(16, 16, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 3))
    a, b, expected = random(0, 3, 2, 16), random(1, 3, 16, 2), X
    fm.load_lora(layers, {"": fm.LoraWeights(a, b, 1.0)})
    for kernel in np.asarray(layers.kernel[...]) + (b @ a / 2).mT:
        expected = expected @ kernel
    y = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(X, layers)
    assert relative_error(y, expected) < 1e-5


def test_float32_factors_do_not_widen_a_layer():
    model = nnx.eval_shape(lambda: Stock(param_dtype=jnp.bfloat16))
    fm.add_lora(model, 2, rngs=nnx.Rngs(1))
    assert model.up.lora_a.dtype == jnp.float32
    assert jax.eval_shape(Stock.__call__, model, X.astype(jnp.bfloat16)).dtype == jnp.bfloat16


def test_in_a_mixed_model_flaxs_layers_must_be_named():
    def adapted(targets):
        def build():
            ours = fm.MLP(16, 32, activation="relu", rngs=nnx.Rngs(0))
            theirs = nnx.Dict(up_proj=Stock().up, other=nnx.LoRALinear(2, 2, lora_rank=1, rngs=nnx.Rngs(0)))
            return nnx.Dict(ours=ours, theirs=theirs)

        return fm.add_lora(nnx.eval_shape(build), 2, targets=targets, rngs=nnx.Rngs(0))

    assert adapted(None) == ["ours.down_proj", "ours.up_proj"]
    assert adapted("up_proj") == ["ours.up_proj"]
    assert adapted(["up_proj", "theirs.up_proj"]) == ["ours.up_proj", "theirs.up_proj"]
    with pytest.raises(ValueError, match="ends no layer's name"):
        adapted("other")


def test_a_refusal_leaves_the_layers_plain():
    model = Stock()
    graph = nnx.graphdef(model)
    with pytest.raises(ValueError, match=r"is an nnx\.Linear, whose call takes no adapter_ids"):
        fm.stack_lora(model, [ADAPTERS])
    with pytest.raises(ValueError, match="trained on another model"):
        fm.load_lora(model, ADAPTERS | {"down": ADAPTERS["up"]})
    assert nnx.graphdef(model) == graph


@pytest.mark.parametrize("adapters_first", [slow(True), slow(False)])
def test_an_accelerated_mlp_stays_fused(adapters_first, choices):
    stock, fused = Gated(nnx.Rngs(0)), Gated(nnx.Rngs(0))
    adapters = {
        "up_proj": fm.LoraWeights(random(2, 2, 16), random(3, 40, 2), 1.0),
        "down_proj": fm.LoraWeights(random(4, 3, 40), random(5, 16, 3), 3.0),
    }
    fm.load_lora(stock, adapters)
    if adapters_first:
        fm.load_lora(fused, adapters)
    assert fm.accelerate(fused, gated_mlps=[Gated]).swapped
    if not adapters_first:
        fm.load_lora(fused, adapters)
    logged = len(choices())
    nnx.eval_shape(lambda mlp: mlp(X), fused)
    assert_same_results(value_and_gradients(fused, X), value_and_gradients(stock, X))
    assert {op for op, _ in choices()[logged:]} == {"lora_gated_mlp"}
