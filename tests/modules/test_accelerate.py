import functools
import pickle

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import flax_modules as fm
from tests.modules.catalogue import random
from tests.modules.meshes import on_mesh, put
from tests.support.accuracy import relative_error

X = random(0, 4, 6, 16)


class Gated(nnx.Module):
    def __init__(self, rngs, activation=nnx.silu, **options):
        self.gate_proj = nnx.Linear(16, 40, rngs=rngs, **options)
        self.up_proj = nnx.Linear(16, 40, rngs=rngs, **options)
        self.down_proj = nnx.Linear(40, 16, rngs=rngs, **options)
        self.activation = activation

    def __call__(self, hidden):
        return self.down_proj(self.activation(self.gate_proj(hidden)) * self.up_proj(hidden))


class Numbered(nnx.Module):
    def __init__(self, rngs, column=None, row=None):
        linear = functools.partial(nnx.Linear, use_bias=False, rngs=rngs)
        self.w1, self.w3 = (linear(16, 40, kernel_metadata={"out_sharding": column}) for _ in range(2))
        self.w2 = linear(40, 16, kernel_metadata={"out_sharding": row})

    def __call__(self, x):
        return self.w2(nnx.gelu(self.w1(x), approximate=False) * self.w3(x))


class Model(nnx.Module):
    def __init__(self, rngs, **sharding):
        self.norm = nnx.RMSNorm(16, epsilon=0.1, scale_init=nnx.initializers.normal(1.0), rngs=rngs)
        gated = Gated(rngs, nnx.gelu, bias_init=nnx.initializers.normal(1.0))
        self.layers = nnx.List([gated, nnx.RMSNorm(16, use_scale=False, rngs=rngs), Numbered(rngs, **sharding)])

    def __call__(self, x):
        x = self.norm(x)
        for layer in self.layers:
            x += layer(x)
        return x


CLASSES = {Gated: ("gate_proj", "up_proj", "down_proj"), Numbered: ("w1", "w3", "w2")}


@nnx.jit
def value_and_gradients(model, x):
    return nnx.value_and_grad(lambda model: jnp.sum(model(x) * random(1, *x.shape)))(model)


def assert_same_results(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert max(jax.tree.leaves(jax.tree.map(relative_error, actual, expected))) < 2e-5


def test_swapped_layers_keep_their_parameters_values_and_gradients(choices):
    model = Model(nnx.Rngs(0))
    before, expected = nnx.to_flat_state(nnx.state(model)), value_and_gradients(model, X)
    report = fm.accelerate(model, gated_mlps=CLASSES)
    assert report.skipped == {}
    assert report.swapped == {
        "layers.0": "gated_mlp with gelu_tanh",
        "layers.1": "rms_norm",
        "layers.2": "gated_mlp with gelu_exact",
        "norm": "rms_norm",
    }
    after = nnx.to_flat_state(nnx.state(model))
    assert [(path, id(param)) for path, param in after] == [(path, id(param)) for path, param in before]
    assert isinstance(model.norm, fm.RMSNorm)
    assert isinstance(model.layers[0], Gated)
    logged = len(choices())
    assert_same_results(value_and_gradients(model, X), expected)
    assert {op for op, _ in choices()[logged:]} == {"rms_norm", "gated_mlp"}
    assert set(fm.accelerate(model, gated_mlps=CLASSES).skipped.values()) == {"it is swapped already"}


@pytest.mark.exhaustive
@pytest.mark.cpu
def test_a_sharded_model():
    with on_mesh((2, 4), "auto"):
        model, x = Model(nnx.Rngs(0), column=(None, "model"), row=("model", None)), put(X, "data")
        expected = value_and_gradients(model, x)
        assert len(fm.accelerate(model, gated_mlps=CLASSES).swapped) == 4
        assert_same_results(value_and_gradients(model, x), expected)


def test_an_abstract_model_and_one_under_jit():
    assert len(fm.accelerate(nnx.eval_shape(lambda: Model(nnx.Rngs(0))), gated_mlps=CLASSES).swapped) == 4

    def build():
        model = Model(nnx.Rngs(0))
        assert len(fm.accelerate(model, gated_mlps=CLASSES).swapped) == 4
        return model

    assert isinstance(nnx.eval_shape(build).norm, fm.RMSNorm)


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_a_swapped_norm_rounds_as_flax_does_and_still_takes_a_mask(dtype):
    stock = nnx.RMSNorm(16, dtype=dtype, scale_init=nnx.initializers.normal(1.0), rngs=nnx.Rngs(0))
    swapped, x = nnx.clone(stock), jnp.asarray(X, jnp.bfloat16)
    assert str(fm.accelerate(swapped)) == "swapped the model: rms_norm"
    # On a GPU, XLA would otherwise skip the stock layer's rounding of its scale.
    exact_casts = {"xla_allow_excess_precision": False}
    both = jax.jit(lambda norm: (norm(x), norm(x, mask=X > -1)), compiler_options=exact_casts)
    for actual, expected in zip(both(swapped), both(stock), strict=True):
        assert actual.dtype == expected.dtype
        assert relative_error(actual, expected) < 5e-4


class NoPytree(Gated, pytree=False):
    pass


@pytest.mark.parametrize("cls", [Gated, NoPytree])
def test_a_swapped_mlp_can_be_pickled_and_is_a_pytree_only_if_it_was(cls):
    mlp = cls(nnx.Rngs(0), nnx.gelu)  # pickle refuses the jitted nnx.silu
    leaves, expected = len(jax.tree.leaves(mlp)), mlp(X)
    assert fm.accelerate(mlp, gated_mlps=[cls]).swapped
    restored = pickle.loads(pickle.dumps(mlp))
    assert type(restored) is type(mlp)
    assert len(jax.tree.leaves(restored)) == leaves
    assert relative_error(restored(X), expected) < 1e-5


class Casting(Gated):
    def __call__(self, x):
        return super().__call__(x).astype(x.dtype)


class Recording(Gated):
    def __call__(self, x):
        self.seen = nnx.Intermediate(x)
        return super().__call__(x)


class Modal(Gated):
    def __call__(self, x):
        return super().__call__(x) * (1 if self.deterministic else 0.5)


class Residual(Gated):
    def __call__(self, x):
        return x + super().__call__(x)


class Conditioned(Gated):
    def __call__(self, x, train=False):
        return super().__call__(x)


class Shifted(nnx.RMSNorm):
    pass


def changed(module, **attributes):
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda rngs: Gated(rngs, nnx.relu), "does not compute"),
        (lambda rngs: Gated(rngs, lambda a: nnx.silu(jnp.minimum(a, 7))), "does not compute"),
        (Residual, "does not compute"),
        (lambda rngs: Gated(rngs, lambda a: jax.lax.stop_gradient(nnx.silu(a))), "its gradients"),
        (Casting, "returns bfloat16 for bfloat16 input"),
        (Recording, "stores 'seen'"),
        (lambda rngs: changed(Modal(rngs), deterministic=True), "in training"),
        (Conditioned, "takes more than the input"),
        (lambda rngs: Gated(rngs, lambda a: a.reshape(-1, 40)), "a trial call raised"),
        (lambda rngs: Gated(rngs, precision="highest"), "sets precision"),
        (lambda rngs: changed(Gated(rngs), drop=nnx.Dropout(0.1, deterministic=True)), "also holds 'drop'"),
        (lambda rngs: changed(Gated(rngs), up_proj=nnx.LoRALinear(16, 40, lora_rank=2, rngs=rngs)), "a LoRALinear"),
        (lambda rngs: changed(Gated(rngs), up_proj=nnx.Linear(16, 40, dtype=jnp.float16, rngs=rngs)), "dtype"),
        (lambda rngs: nnx.RMSNorm(16, reduction_axes=(1, 2), rngs=rngs), "reduction_axes"),
        (lambda rngs: nnx.RMSNorm(16, axis_name="data", rngs=rngs), "axis_name"),
        (lambda rngs: Shifted(16, rngs=rngs), "subclass"),
    ],
)
def test_what_cannot_be_reproduced_is_left_alone(build, reason):
    model = nnx.eval_shape(lambda: nnx.List([build(nnx.Rngs(0))]))
    before = nnx.graphdef(model)
    report = fm.accelerate(model, gated_mlps=[Gated])
    assert report.swapped == {}
    assert reason in report.skipped["0"]
    assert nnx.graphdef(model) == before


def test_bad_arguments():
    model = nnx.RMSNorm(4, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match=r"pass an nnx\.Module"):
        fm.accelerate({"norm": model})
    with pytest.raises(TypeError, match="gated_mlps holds 'mlp'"):
        fm.accelerate(model, gated_mlps=["mlp"])
    with pytest.raises(ValueError, match="three attribute names"):
        fm.accelerate(model, gated_mlps={Gated: ("w1", "w2")})
    assert type(model) is nnx.RMSNorm
