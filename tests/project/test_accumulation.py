"""The example's microbatches add up to the whole batch, and their gradients cross the data axis once."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flax_modules as fm
from benchmarks import hlo
from benchmarks.model import steps
from benchmarks.plan.costs import Cluster
from benchmarks.plan.timeline import Timeline
from examples import accumulation, train
from tests.decoder.test_scratch import OPTIONS
from tests.modules.meshes import on_mesh
from tests.post_training.problems import assert_close, draw
from tests.post_training.test_decoder import VOCAB, decoder
from tests.project.example_output import losses
from tests.support.accuracy import relative_error
from tests.support.offline import compile_offline
from tests.support.sweeps import slow

pytestmark = pytest.mark.cpu

_random = np.random.default_rng(0)
IDS = _random.integers(VOCAB, size=(12, 6))
# The microbatches score different numbers of positions.
BATCH = {
    "ids": IDS,
    "labels": np.where(_random.random(IDS.shape) < np.linspace(0, 0.9, 12)[:, None], -100, IDS),
    "segment_ids": np.where(np.arange(6) < 5, (_random.random(IDS.shape) < 0.2).cumsum(axis=1), -1),
}


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ({"data": 2, "fsdp": 2}, {}),
        slow({"data": 2, "context": 2, "model": 2}, {"remat": True, "scan_layers": True}),
        slow({"data": 4}, {"lora_rank": 2}),
        slow({"data": 8}, {}),
        slow({"fsdp": 2}, {}),
    ],
    ids=str,
)
def test_gradients_are_the_whole_batchs_and_are_summed_once(mesh, options):
    trained = nnx.LoRAParam if "lora_rank" in options else nnx.Param
    whole = nnx.value_and_grad(lambda model: model.loss(**BATCH), argnums=nnx.DiffState(0, trained))
    with on_mesh(tuple(mesh.values()), names=tuple(mesh)):
        model = decoder(10, options=options)
        nnx.update(model, jax.tree.map(lambda factor: draw(3, *factor.shape), nnx.state(model, nnx.LoRAParam)))
        step = jax.jit(lambda model: accumulation.loss_and_gradients(model, trained, BATCH, 3)).lower(model).compile()
        assert_close(*jax.device_get((step(model), jax.jit(whole)(model))))
    if 4 % mesh.get("data", 3) == 0:
        sums = [each for each in Timeline(step.as_text(), mesh, Cluster()).collectives if "data" in each.axes]
        assert {each.runs for each in sums if each.kind == "all-reduce" and np.prod(each.shape) > 4} == {1}


EXPERTS = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}


@pytest.mark.parametrize(
    ("options", "settings", "count"),
    [
        ({"lora_rank": 2}, EXPERTS, 3),
        slow({"scan_layers": True}, {}, 3),
        slow({"tiled_mlp": True}, {}, 0),
        slow({"remat": True}, {}, 0),
        slow({"quantize": "fp8"}, {}, 0),
        slow({"fp8": "always"}, {}, 0),
        slow({"dtype": jnp.float16}, {}, 0),
        slow({"dtype": None}, {}, 0),
    ],
    ids=str,
)
def test_a_model_with_cast_kernels_has_the_same_loss(options, settings, count):
    model = fm.Decoder(decoder(10, **settings).config, **{"dtype": jnp.bfloat16} | options, rngs=nnx.Rngs(0))
    before, cast = [leaf.dtype for leaf in jax.tree.leaves(model)], fm.cast_kernels(model)
    assert [leaf.dtype for leaf in jax.tree.leaves(model)] == before
    assert sum(leaf.dtype != dtype for leaf, dtype in zip(jax.tree.leaves(cast), before, strict=True)) == count
    loss = jax.jit(fm.Decoder.loss, compiler_options={"xla_allow_excess_precision": False})
    assert loss(cast, IDS) == loss(model, IDS)


@pytest.mark.parametrize("mesh", [{"data": 2}, slow({"data": 2, "fsdp": 2})], ids=str)
def test_in_bfloat16_the_sums_are_float32(mesh):
    with on_mesh(tuple(mesh.values()), names=tuple(mesh)):
        model = decoder(10, options={"dtype": jnp.bfloat16})
        _, found = jax.jit(lambda model: accumulation.loss_and_gradients(model, nnx.Param, BATCH, 3))(model)
        whole = jax.jit(nnx.grad(lambda model: model.loss(**BATCH)))(model)
    for ours, expected in zip(*map(jax.tree.leaves, jax.device_get((found, whole))), strict=True):
        assert ours.dtype == jnp.float32
        assert np.any(ours != ours.astype(jnp.bfloat16))
        assert relative_error(ours, expected) < 1e-2


@pytest.mark.lowering
@pytest.mark.exhaustive
def test_the_loop_casts_no_kernel_of_an_mlp():
    config = dataclasses.replace(steps.LLAMA_1B, vocab_size=4096, num_hidden_layers=1)
    model = nnx.eval_shape(lambda: fm.Decoder(config, dtype=jnp.bfloat16, implementation="mosaic", rngs=nnx.Rngs(0)))
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), (model, np.ones((4, 256), "i4")))

    def step(model, ids):
        return accumulation.loss_and_gradients(model, nnx.Param, {"ids": ids}, 4)

    program = hlo.computations(compile_offline(step, *shapes, compiler_options=OPTIONS).executable.as_text())
    (body,) = (each.find(r"body=%([\w.]+)") for each in program["ENTRY"].values() if each.opcode == "while")
    kernels = {hlo.Array(leaf.shape, "bf16") for leaf in jax.tree.leaves(model.layers[0].mlp) if leaf.ndim == 2}

    def casts(name):
        fusions = (each for each in program[name].values() if each.opcode == "fusion")
        return sum(array in kernels for each in fusions for array in each.arrays)

    assert (casts("ENTRY"), casts(body)) == (3, 0)


@pytest.mark.exhaustive
def test_the_example_takes_the_same_steps_with_it(capsys):
    found = []
    for flags in ([], ["--accumulate=2", "--mesh=data=2,context=2,expert=2"]):
        train.main(["--steps=3", "--batch=8", "--sequence=16", *flags])
        found.append(losses(capsys.readouterr().out))
    assert found[1] == pytest.approx(found[0], abs=2e-3)


def test_parts_that_do_not_divide_the_batch_are_refused(capsys):
    with pytest.raises(SystemExit):
        train.main(["--batch=8", "--accumulate=3"])
    assert "--accumulate=3 does not divide --batch=8" in capsys.readouterr().err
