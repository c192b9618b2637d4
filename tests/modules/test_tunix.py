"""Tunix's own Qwen3 and Gemma 3, accelerated and adapted, against themselves untouched."""

import dataclasses
import functools
import logging

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import flax_modules as fm
import pallas_kernels as pk
from flax_modules.acceleration import swap
from tests.modules.catalogue import random
from tests.modules.meshes import make_mesh
from tests.support.accuracy import relative_error
from tests.support.collectives import collectives

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.ecosystem,
    pytest.mark.exhaustive,
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]
both_families = pytest.mark.parametrize("name", ["qwen3", "gemma3"])

BATCH, LENGTH, HIDDEN, VOCABULARY = 4, 10, 32, 88
IDS, LABELS = np.random.default_rng(0).integers(0, VOCABULARY, (2, BATCH, LENGTH), dtype=np.int32)
POSITIONS = np.tile(np.arange(LENGTH), (BATCH, 1))
MASK = np.tile(np.tri(LENGTH, dtype=bool), (BATCH, 1, 1))
COTANGENT = random(0, BATCH, LENGTH)


@pytest.fixture(scope="module")
def families():
    # Importing Tunix turns this off for the whole process.
    with flax.config.temp_flip_flag("always_shard_variable", False):
        from tunix.models.gemma3 import model as gemma3
        from tunix.models.qwen3 import model as qwen3

        sizes = {"num_layers": 1, "embed_dim": HIDDEN, "hidden_dim": 48, "num_heads": 4, "head_dim": 16}
        sizes |= {"num_kv_heads": 2, "param_dtype": jnp.float32}
        qwen3_config = qwen3.ModelConfig(vocab_size=VOCABULARY, rope_theta=10_000, norm_eps=1e-5, **sizes)
        gemma3_config = gemma3.ModelConfig(num_embed=VOCABULARY, sliding_window_size=4, **sizes)
        yield {
            "qwen3": Family(qwen3.Qwen3, qwen3_config, qwen3.RMSNorm, qwen3.MLP),
            "gemma3": Family(gemma3.Gemma3, gemma3_config, gemma3.RMSNorm, gemma3.FeedForward),
        }


@pytest.fixture(autouse=True)
def _nothing_falls_back_or_gathers(caplog):
    swap._warn_once.cache_clear()
    yield
    records = [record for record in caplog.get_records("call") if record.name == "pallas_kernels"]
    assert [record.getMessage() for record in records if record.levelno >= logging.WARNING] == []


@dataclasses.dataclass
class Family:
    model: type
    config: object
    norm: type
    mlp: type

    def build(self, mesh=None, **changes):
        """With random weights, since Tunix starts its MLPs at zero."""
        model = nnx.eval_shape(lambda: self.model(dataclasses.replace(self.config, **changes), rngs=nnx.Rngs(0)))
        for seed, (_, param) in enumerate(nnx.to_flat_state(nnx.state(model))):
            layout = mesh and jax.NamedSharding(mesh, jax.P(*param.out_sharding))
            param.set_value(jax.device_put(random(seed, *param.shape, scale=0.2).astype(param.dtype), layout))
        return model

    @functools.cached_property
    def stock_results(self):
        return compiled_step(stock_losses, self.build())[1]

    def accelerate(self, model):
        return fm.accelerate(model, gated_mlps=[self.mlp], rms_norms=[self.norm])


def stock_losses(model):
    return optax.softmax_cross_entropy_with_integer_labels(model(IDS, POSITIONS, None, MASK)[0], LABELS)


def fused_losses(model):
    hidden, _ = model(IDS, POSITIONS, None, MASK, skip_lm_head=True)
    if hasattr(model, "lm_head"):
        return pk.fused_linear_cross_entropy(hidden, model.lm_head.w[...], LABELS, weight_layout="HV", reduction="none")
    return pk.fused_linear_cross_entropy(hidden, model.embedder.input_embedding[...], LABELS, reduction="none")


def compiled_step(losses, model, trained=nnx.Param):
    graph, *states = nnx.split(model, trained, ...)

    def step(params, others):
        values, pullback = jax.vjp(lambda params: losses(nnx.merge(graph, params, others)), params)
        return values, pullback(COTANGENT)

    compiled = jax.jit(step).lower(*states).compile()
    return compiled, compiled(*states)


def worst_error(actual, expected):
    return max(jax.tree.leaves(jax.tree.map(relative_error, actual, expected)))


FOUND = {
    "qwen3": (5, "rms_norm with eps=1e-05, offset=0.0, casting_mode='gemma'", "gated_mlp with silu"),
    "gemma3": (7, "rms_norm with eps=1e-06, offset=1.0, casting_mode='gemma'", "gated_mlp with gelu_tanh"),
}


@both_families
def test_every_norm_and_mlp_is_swapped_and_losses_and_gradients_stay(name, families, choices):
    model, (count, norm, mlp) = families[name].build(), FOUND[name]
    report = families[name].accelerate(model)
    assert (sorted(report.swapped.values()), report.skipped) == ([mlp] + [norm] * count, {})
    logged = len(choices())
    assert worst_error(compiled_step(fused_losses, model)[1], families[name].stock_results) < 2e-5
    assert [op for op, _ in choices()[logged:]].count("rms_norm") == count


@both_families
def test_in_bfloat16_the_error_is_at_most_twice_tunixs_own(name, families):
    narrow = {"param_dtype": jnp.bfloat16} | ({"dtype": jnp.bfloat16} if name == "qwen3" else {})
    model, wide = families[name].build(**narrow), families[name].build()
    nnx.update(wide, jax.tree.map(lambda x: x.astype(jnp.float32), nnx.state(model)))
    (_, exact), (_, stock) = (compiled_step(stock_losses, each) for each in (wide, model))
    assert not families[name].accelerate(model).skipped
    _, ours = compiled_step(fused_losses, model)
    assert jax.tree.map(lambda x: x.dtype, ours) == jax.tree.map(lambda x: x.dtype, stock)
    assert worst_error(ours, exact) < 2 * worst_error(stock, exact)


@pytest.mark.parametrize(("name", "context"), [("qwen3", jax.set_mesh), ("gemma3", lambda mesh: mesh)])
def test_on_a_mesh_with_split_hidden_features(name, context, families, monkeypatch, caplog):
    family, mesh = families[name], make_mesh((2, 2), "auto", ("fsdp", "tp"))
    expected = family.stock_results

    # Tunix skips its constraints on a CPU.
    def constrain(x, spec):
        return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P(*spec)))

    monkeypatch.setattr("tunix.models.qwen3.model.shard", constrain)
    monkeypatch.setattr("tunix.utils.sharding_utils.shard", constrain)
    model = family.build(mesh)
    caplog.set_level(logging.INFO, "pallas_kernels")
    with context(mesh):
        assert not family.accelerate(model).skipped
        compiled, actual = compiled_step(fused_losses, model)
    assert worst_error(actual, expected) < 2e-5
    assert "mesh axes ('tp',) split the rows" in caplog.text
    classes, tokens = {VOCABULARY, VOCABULARY // 2}, {LENGTH, BATCH * LENGTH // 2, BATCH * LENGTH}
    shapes = [set(c.shape) for c in collectives(compiled) if classes & set(c.shape)]
    assert shapes, "the head's own gather is missing"
    assert not any(shape & tokens for shape in shapes), "logits cross devices"


def test_adapters_train_through_the_fused_mlp_and_merge(families, choices):
    family = families["gemma3"]
    model = family.build()
    family.accelerate(model)
    assert fm.add_lora(model, 2, alpha=4, rngs=nnx.Rngs(0)) == [
        f"layers.0.mlp.{n}_proj" for n in ("down", "gate", "up")
    ]
    adapters = {key: w._replace(b=random(1, *w.b.shape, scale=0.2)) for key, w in fm.export_lora(model).items()}
    fm.load_lora(model, adapters)
    _, (losses, (gradients,)) = compiled_step(fused_losses, model, nnx.LoRAParam)
    assert ("lora_gated_mlp", "xla") in choices()

    merged = family.build()
    for key, (a, b, _) in adapters.items():
        getattr(merged.layers[0].mlp, key.rpartition(".")[2]).kernel[...] += 2 * (b @ a).T
    _, (expected, (whole,)) = compiled_step(stock_losses, merged)
    assert relative_error(losses, expected) < 2e-5
    for key, (a, b, _) in adapters.items():
        ours, theirs = (state["layers"][0]["mlp"][key.rpartition(".")[2]] for state in (gradients, whole))
        kernel = 2 * theirs["kernel"][...]
        assert worst_error((ours["lora_a"][...], ours["lora_b"][...]), (kernel @ b, a @ kernel)) < 2e-5
    fm.merge_lora(model)
    assert worst_error(nnx.state(model), nnx.state(merged)) < 1e-6


@both_families
def test_an_mlp_that_is_rematerialised_is_left_alone(name, families):
    family = families[name]
    report = family.accelerate(family.build(remat_config=type(family.config.remat_config).BLOCK))
    assert report.skipped == {"layers.0.mlp": "its call uses jax.checkpoint, or names values for it"}
    report = family.accelerate(model := family.build(remat_config=type(family.config.remat_config).DECODER))
    assert not report.skipped
    assert nnx.eval_shape(nnx.grad(lambda model: fused_losses(model).sum()), model)
