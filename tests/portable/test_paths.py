"""What `implementation="portable"` runs on an H100 is what other GPUs run."""

from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import pallas_kernels as pk
from benchmarks.model import steps
from pallas_kernels import device
from pallas_kernels.mosaic.portable import fragments
from tests.rows.programs import array, step
from tests.support.sweeps import sweep

pytestmark = pytest.mark.cpu

# At these sizes a Hopper takes the main loop for every matmul.
TOKENS, WIDE = array(8448, 4096), array(4096, 4096)
HEAD = [TOKENS, array(33792, 4096), array(8448, dtype=jnp.int32)]
OPS = {
    "attention": (pk.dot_product_attention, [array(1, 256, 2, 256)] * 3, {"softcap": 9.0}),
    "wide attention": (pk.dot_product_attention, [array(1, 256, 2, 512)] * 3, {}),
    "experts": (
        pk.moe_mlp,
        [array(64, 128), *[array(3, 128, 128)] * 3, array(64, 2, dtype=jnp.int32), array(64, 2)],
        {},
    ),
    "gated MLP": (pk.gated_mlp, [TOKENS, WIDE, WIDE, WIDE], {}),
    "tiled MLP": (pk.tiled_gated_mlp, [TOKENS, WIDE, WIDE, WIDE], {"num_shards": 1}),
    "activation and matmul": (pk.swiglu_linear, [TOKENS, TOKENS, WIDE], {}),
    "loss": (pk.fused_linear_cross_entropy, HEAD, {}),
    "loss, FP8": (pk.fused_linear_cross_entropy, HEAD, {"fp8": True}),
    "delta rule": (pk.gated_delta_rule, [*[array(1, 128, 1, 128)] * 3, *[array(1, 128, 1)] * 2], {}),
}


def traced(capability, fn, *shapes):
    """The jaxpr of `fn` on such a GPU. JAX's caches do not know the GPU, so each has a context of its own."""
    gpu = device.Gpu(capability, 132)
    with mock.patch.object(device, "current_gpu", return_value=gpu), jax.make_user_context()(capability):
        return str(jax.make_jaxpr(fn)(*shapes))


@pytest.mark.parametrize("name", sweep(OPS, default=["gated MLP", "activation and matmul", "loss", "wide attention"]))
def test_an_op_takes_the_path_of_a_b200(name, monkeypatch):
    """But for the unpairing of sums, which `test_compiles.py` shows to move no value."""
    monkeypatch.setattr(fragments, "_regrouped", lambda values, into_pairs: values)
    op, shapes, options = OPS[name]

    def on(capability, implementation):
        return traced(capability, *step(op, 2, *shapes, **options, implementation=implementation))

    assert "wgmma" in on((9, 0), None)
    portable = on((9, 0), "portable")
    assert "wgmma" not in portable
    assert portable == on((10, 0), None)


@pytest.mark.exhaustive
@pytest.mark.parametrize("config", [steps.LLAMA_1B, steps.QWEN3_30B_EIGHT_LAYERS], ids=["dense", "experts"])
def test_a_decoder_takes_it_in_every_layer(config, choices):
    shapes = jax.eval_shape(lambda: steps.inputs(config, 1, 4096, jax.random.key(0)))
    jaxpr = traced((9, 0), steps.ours(config, packed=True, implementation="portable"), *shapes)
    assert "wgmma" not in jaxpr
    assert {path for op, path in choices() if op in ("dot_product_attention", "moe_mlp")} == {"portable"}
