"""What the planner relies on although JAX does not promise it. A failure here names the assumption that broke."""

import contextlib
import functools

import jax
import numpy as np
import pytest
from jax import P
from jax.experimental import io_callback

import pallas_kernels as pk
from pallas_kernels.sharding import auto, explicit, passes
from tests.sharding.catalogue import CASES, SCALE, X
from tests.sharding.meshes import make_mesh, place, with_gradients

pytestmark = [pytest.mark.cpu, pytest.mark.quick]


@pytest.mark.usefixtures("fresh_traces")
@pytest.mark.parametrize("name", ["gated_mlp, biases", "lora_gated_mlp, frozen base"])
def test_both_passes_find_the_same_kept_arrays_among_a_pullbacks_leaves(name, monkeypatch):
    """If none were found, the backward pass would silently repeat two products."""
    case, mesh, find, found = CASES[name], make_mesh("auto"), passes._find, []

    def recording(blanks, residuals):
        found.append(find(blanks, residuals))
        return found[-1]

    monkeypatch.setattr(passes, "_find", recording)
    with jax.set_mesh(mesh):
        jax.eval_shape(with_gradients(case.op, case.frozen), *place(mesh, case.arrays, case.specs))
    assert len(found) >= 2
    assert len(found[0]) == 2
    assert all(positions == found[0] for positions in found)


@pytest.mark.parametrize(
    "callback",
    [
        lambda x: jax.pure_callback(np.sin, x, x),
        lambda x: io_callback(print, None, x),
        lambda x: io_callback(print, None, x, ordered=True),
        lambda x: jax.debug.print("{}", x),
        lambda x: jax.debug.print("{}", x, ordered=True),
    ],
    ids=["pure", "io", "ordered io", "print", "ordered print"],
)
@pytest.mark.parametrize(
    "first_use", [contextlib.nullcontext, jax.ensure_compile_time_eval], ids=["plain", "in a trial"]
)
def test_every_callback_shows_in_a_jaxpr(callback, first_use, capfd):
    auto._callbacks.cache_clear()
    with first_use():
        auto._callbacks()
    assert not capfd.readouterr().out
    assert auto._calls_host(jax.make_jaxpr(jax.jit(callback))(SCALE).jaxpr)


def test_an_interpreted_kernel_shows_as_a_callback_and_plain_jax_does_not(implementation):
    traced = jax.make_jaxpr(functools.partial(pk.relu2, implementation=implementation))(np.tile(X, 8))
    assert auto._calls_host(traced.jaxpr) == (implementation == "mosaic")


def test_shard_map_leaves_open_the_axis_that_vmap_holds():
    held, mesh = [], make_mesh("explicit")
    with jax.set_mesh(mesh):
        held.append(explicit._held_by_vmap())
        jax.eval_shape(jax.vmap(lambda _: held.append(explicit._held_by_vmap())), *place(mesh, [X], [P("data")]))
    assert held == [set(), {"data"}]
