"""`load_balancing_loss` against transformers' function. The catalogue takes it through transforms and meshes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

import pallas_kernels as pk
from tests.sharding.meshes import make_mesh
from tests.support.accuracy import normal, relative_error

pytestmark = pytest.mark.cpu

LAYERS, EXPERTS, TOP_K = 3, 7, 2
LOGITS = np.asarray(normal(0, (LAYERS, 4, 5, EXPERTS)) + normal(1, (LAYERS, 4, 1, EXPERTS)))
MASK = np.arange(5) < np.array([[0], [2], [5], [4]])


def in_transformers(mask):
    logits = torch.tensor(LOGITS, requires_grad=True)
    layers = tuple(logits.flatten(1, 2))
    loss = load_balancing_loss_func(layers, EXPERTS, TOP_K, None if mask is None else torch.tensor(mask))
    loss.backward()
    return loss.item(), logits.grad.numpy()


@pytest.mark.ecosystem
@pytest.mark.parametrize("mask", [None, MASK], ids=["all", "masked"])
def test_stacked_layers_equal_transformers(mask):
    logits = LOGITS if mask is None else np.where(mask[..., None], LOGITS, np.nan)
    ours = jax.jit(jax.value_and_grad(lambda logits: pk.load_balancing_loss(logits, TOP_K, mask=mask)))(logits)
    assert max(map(relative_error, ours, in_transformers(mask))) < 1e-5


@pytest.mark.ecosystem
@pytest.mark.parametrize("check_vma", [True, False])
def test_data_axis_gives_the_loss_of_all_shards(check_vma):
    loss = jax.shard_map(
        lambda logits, mask: pk.load_balancing_loss(logits, TOP_K, mask=mask, data_axis="data"),
        mesh=make_mesh("auto", (4,), ("data",)),
        in_specs=(jax.P(None, "data"), jax.P("data")),
        out_specs=jax.P(),
        check_vma=check_vma,
    )
    assert max(map(relative_error, jax.jit(jax.value_and_grad(loss))(LOGITS, MASK), in_transformers(MASK))) < 1e-5


def test_the_scale():
    loss = jax.jit(pk.load_balancing_loss, static_argnums=1)
    assert loss(jnp.eye(4) + jnp.roll(jnp.eye(4), 1, 1), 2) == pytest.approx(2)
    assert loss(jnp.tile(jnp.array([90, 0, 0, 0], jnp.bfloat16), (3, 1)), 1) == pytest.approx(4)
    assert loss(jnp.zeros((0, 4)), 2) == loss(jnp.ones((3, 4)), 2, mask=jnp.zeros(3)) == 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"top_k": 8}, ValueError, "top_k=8"),
        ({"top_k": 1.5}, TypeError, "top_k=1.5"),
        ({"mask": MASK.T}, ValueError, r"mask has shape \(5, 4\)"),
        ({"router_logits": np.ones((3, 7), np.int32)}, TypeError, "router_logits has dtype int32"),
        ({"router_logits": 1.0}, ValueError, "at least one expert"),
        ({"data_axis": "data"}, ValueError, "no axis of an enclosing shard_map"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        pk.load_balancing_loss(**{"router_logits": LOGITS, "top_k": TOP_K} | arguments)
