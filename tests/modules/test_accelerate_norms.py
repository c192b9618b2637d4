"""`accelerate` on a model's own norm classes."""

import logging
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import flax_modules as fm
from flax_modules.acceleration import swap
from tests.modules.catalogue import random
from tests.modules.meshes import on_mesh, put
from tests.modules.test_accelerate import X, assert_same_results, changed, value_and_gradients
from tests.modules.test_accelerate_wrapped import with_qwix
from tests.support.accuracy import relative_error
from tests.support.sweeps import slow, sweep

# Small enough for epsilon to matter.
SMALL = X * 2e-3


def normalised(x, eps, axis=-1):
    return x * lax.rsqrt(jnp.mean(x * x, axis, keepdims=True) + eps)


def llama(norm, x):
    return norm.gain[...] * normalised(x.astype(jnp.float32), 1e-5).astype(x.dtype)


def gemma(norm, x):
    return (normalised(x.astype(jnp.float32), 1e-6) * (1 + norm.gain[...].astype(jnp.float32))).astype(x.dtype)


def narrow(norm, x):
    factor = lax.rsqrt(jnp.mean(x.astype(jnp.float32) ** 2, -1, keepdims=True) + 1.25e-7)
    return x * factor.astype(x.dtype) * (0.5 + norm.gain[...])


def to_dtype(norm, x):
    return (normalised(x.astype(jnp.float32), 0.0) * norm.gain[...]).astype(norm.dtype or x.dtype)


def unscaled(norm, x):
    return normalised(x.astype(jnp.float32), 0.025).astype(x.dtype)


class Norm(nnx.Module):
    def __init__(self, formula, param_dtype=jnp.float32, dtype=None):
        self.formula, self.dtype = formula, dtype
        if formula is not unscaled:
            self.gain = nnx.Param(jnp.asarray(random(2, 16), param_dtype))

    @jax.named_scope("own_norm")
    def __call__(self, x, factor=1):
        return self.formula(self, x) * factor


FOUND = {
    llama: "eps=1e-05, offset=0.0, casting_mode='llama'",
    gemma: "eps=1e-06, offset=1.0, casting_mode='gemma'",
    narrow: "eps=1.25e-07, offset=0.5, casting_mode='none'",
    to_dtype: "eps=0.0, offset=0.0, casting_mode='gemma'",
    unscaled: "eps=0.025, offset=0.0, casting_mode='gemma'",
}


@pytest.fixture
def warnings(caplog):
    swap._warn_once.cache_clear()
    return lambda: " ".join(record.getMessage() for record in caplog.records if record.levelno == logging.WARNING)


@pytest.mark.parametrize("formula", sweep(FOUND, default=[gemma]))
def test_the_trial_finds_epsilon_offset_and_casting(formula, choices, warnings):
    stock = Norm(formula, jnp.bfloat16, jnp.bfloat16 if formula is to_dtype else None)
    norm = nnx.clone(stock)
    before = nnx.to_flat_state(nnx.state(norm))
    assert fm.accelerate(norm, rms_norms=[Norm]).swapped == {"": f"rms_norm with {FOUND[formula]}"}
    assert [(path, id(p)) for path, p in nnx.to_flat_state(nnx.state(norm))] == [(path, id(p)) for path, p in before]
    logged = len(choices())
    actual, expected = (each(jnp.asarray(SMALL, jnp.bfloat16)) for each in (norm, stock))
    assert actual.dtype == expected.dtype
    assert relative_error(actual, expected) < 5e-4
    assert choices()[logged:]
    assert not warnings()
    assert fm.accelerate(norm, rms_norms=Norm).skipped == {"": "it is swapped already"}


@pytest.mark.parametrize("formula", sweep(FOUND, default=[gemma]))
def test_values_and_gradients_stay(formula, warnings):
    norm = Norm(formula)
    expected = value_and_gradients(norm, SMALL), jax.jit(jax.grad(lambda x: jnp.sum(norm(x) * X[::-1])))(SMALL)
    assert fm.accelerate(norm, rms_norms=[Norm]).swapped
    actual = value_and_gradients(norm, SMALL), jax.jit(jax.grad(lambda x: jnp.sum(norm(x) * X[::-1])))(SMALL)
    assert_same_results(actual, expected)
    assert not warnings()


def scaled(function):
    return lambda norm, x: function(x) * norm.gain[...]


def mean_square(x):
    return jnp.mean(x * x, -1, keepdims=True)


def recording(norm, x):
    norm.seen = nnx.Intermediate(x)
    return llama(norm, x)


class Gated(Norm):
    def __call__(self, x, gate):
        return super().__call__(x) * gate


WRONG = {
    "epsilon outside the root": (scaled(lambda x: x / (jnp.sqrt(mean_square(x)) + 1e-6)), "does not compute"),
    "epsilon as a floor": (scaled(lambda x: x * lax.rsqrt(jnp.maximum(mean_square(x), 1e-6))), "does not compute"),
    "centred": (scaled(lambda x: normalised(x - x.mean(-1, keepdims=True), 1e-6)), "does not compute"),
    "clamped": (scaled(lambda x: normalised(x.clip(-1000, 1000), 1e-6)), "does not compute"),
    "axis from the front": (scaled(lambda x: normalised(x, 1e-6, axis=2)), "does not compute"),
    "weight first": (lambda norm, x: normalised(x * norm.gain[...], 1e-6), "does not compute"),
    "stopped gradient": (scaled(lambda x: x * lax.stop_gradient(lax.rsqrt(mean_square(x) + 1e-6))), "its gradients"),
    "epsilon of the dtype": (scaled(lambda x: normalised(x, jnp.finfo(x.dtype).eps)), "more than rounding"),
    "fixed dtype": (lambda norm, x: llama(norm, x).astype(jnp.bfloat16), "no attribute holds"),
    "remat": (scaled(jax.checkpoint(lambda x: normalised(x, 1e-6))), "jax.checkpoint"),
    "recording": (recording, "stores 'seen'"),
    "modal": (lambda norm, x: llama(norm, x) * (1 if norm.deterministic else 0.5), "in training"),
}


@pytest.mark.parametrize("name", sweep(WRONG, default=["epsilon outside the root", "stopped gradient"]))
def test_another_formula_is_left_alone(name):
    formula, reason = WRONG[name]
    norm = changed(Norm(formula), deterministic=True)
    before = nnx.graphdef(norm)
    assert reason in fm.accelerate(norm, rms_norms=[Norm]).skipped[""]
    assert nnx.graphdef(norm) == before


def test_other_state_other_arguments_and_bad_classes():
    scalar = changed(Norm(llama), gain=nnx.Param(jnp.ones(())))
    model = nnx.List([changed(Norm(llama), shift=nnx.Param(X[0, 0])), Gated(llama), scalar])
    assert fm.accelerate(model, rms_norms=[Norm]).skipped == {
        "0": "it also holds 'shift'",
        "1": "its call needs more than the input",
        "2": "its 'gain' is not an array with an element for each feature",
    }
    with pytest.raises(TypeError, match="rms_norms holds 'Norm'"):
        fm.accelerate(model, rms_norms=["Norm"])


class Subclass(nnx.RMSNorm):
    pass


@pytest.mark.exhaustive
def test_each_norm_of_a_class_gets_its_own_options_even_in_an_abstract_model():
    def build():
        model = nnx.List([Subclass(16, epsilon=eps, rngs=nnx.Rngs(0)) for eps in (1e-6, 1e-5, 1e-6)])
        reports.append(fm.accelerate(nnx.clone(model), rms_norms=[Subclass]))
        return model

    reports = []
    assert fm.accelerate(nnx.eval_shape(build), rms_norms=[nnx.RMSNorm]) == reports[0]
    assert [op.split()[2] for op in reports[0].swapped.values()] == ["eps=1e-06,", "eps=1e-05,", "eps=1e-06,"]


@pytest.mark.exhaustive
def test_what_the_op_does_not_cover_runs_the_stock_code(warnings):
    stock, norm = Norm(llama), Norm(llama)
    fm.accelerate(norm, rms_norms=[Norm])
    norm = pickle.loads(pickle.dumps(norm))
    assert "own_norm/rms_norm" in jax.jit(lambda x: norm(x=x)).lower(X).as_text(debug_info=True)
    assert not warnings()
    np.testing.assert_array_equal(norm(X, 2), stock(X, 2))
    assert "other than one array" in warnings()
    for each in (stock, norm):
        each.gain = nnx.Param(X[0])
    np.testing.assert_array_equal(norm(X), stock(X))
    assert "not a vector" in warnings()
    np.testing.assert_array_equal(changed(norm, formula=gemma)(X), changed(stock, formula=gemma)(X))
    assert "have changed" in warnings()


@pytest.mark.exhaustive
def test_layers_that_vmap_has_stacked(choices, warnings):
    norms = changed(Norm(gemma), gain=nnx.Param(jnp.asarray(random(3, 3, 16))))
    run = nnx.scan(lambda x, norm: norm(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    expected = run(X, norms)
    assert fm.accelerate(norms, rms_norms=[Norm]).swapped
    logged = len(choices())
    assert relative_error(run(X, norms), expected) < 1e-5
    assert choices()[logged:]
    assert not warnings()


@pytest.mark.exhaustive
@pytest.mark.cpu
def test_on_an_explicit_mesh(warnings):
    with on_mesh((2, 4)):
        norm, x = changed(Norm(gemma), gain=nnx.Param(put(random(2, 16), "model"))), put(SMALL, "data", None, "model")
        expected = value_and_gradients(norm, x)
        assert fm.accelerate(norm, rms_norms=[Norm]).swapped
        assert_same_results(value_and_gradients(norm, x), expected)
    assert not warnings()


@pytest.mark.cpu
@pytest.mark.ecosystem
@pytest.mark.parametrize("qwix_first", [slow(True), slow(False)])
def test_beside_qwix(qwix_first, choices, warnings):
    def build():
        return nnx.Sequential(Norm(llama), nnx.Linear(16, 16, rngs=nnx.Rngs(0)))

    model = with_qwix("quantised training", build()) if qwix_first else build()
    assert fm.accelerate(model, rms_norms=[Norm]).swapped
    model = model if qwix_first else with_qwix("quantised training", model)
    logged = len(choices())
    assert relative_error(model(X), with_qwix("quantised training", build())(X)) < 1e-5
    assert choices()[logged:]
    assert not warnings()
