"""Every op under plain jit: its values, its gradients, and exactly the collectives that its layout calls for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from tests.sharding.catalogue import BIASES, CASES, KERNELS, MLP_SPECS, ONE_CASE_AN_OP, PLAIN_LOSSES, TOKENS, H
from tests.sharding.meshes import by_default_on, check, make_mesh, on_alternate_axis_types, place
from tests.support.accuracy import FLOORS, normal, relative_error
from tests.support.collectives import collectives, summary

pytestmark = pytest.mark.cpu


@on_alternate_axis_types(
    CASES, default=[*(name for name in ONE_CASE_AN_OP if name not in PLAIN_LOSSES), "gated_mlp, sequence parallel"]
)
def test_gradients_and_collectives(name, kind):
    case = CASES[name]
    found = collectives(check(make_mesh(kind), case.op, case.naive, case.arrays, case.specs, case.frozen))
    listed = [c for c in found if c.elements > case.small or c.kind == "reduce-scatter"]
    assert summary(listed, above=2) == sorted(case.collectives)
    assert not any(c.in_loop for c in listed)


@by_default_on("explicit")
def test_a_bias_after_summed_shards_gets_a_float32_sum(kind):
    def objective(bias, dy, *operands):
        return (pk.gated_mlp(*operands, down_bias=bias) * dy).sum()

    mesh, (x, dy) = make_mesh(kind), normal(0, (2, 4, 1024, H)).astype(jnp.bfloat16)
    arrays = [array.astype(jnp.bfloat16) for array in (BIASES[2], dy, x, *KERNELS)]
    sharded = place(mesh, arrays, (jax.P(), TOKENS, TOKENS, *MLP_SPECS))
    with jax.set_mesh(mesh):
        actual = jax.jit(jax.grad(objective))(*sharded)
    assert relative_error(actual, np.asarray(dy, np.float64).sum(axis=(0, 1))) < FLOORS["bfloat16"]


# What `tiled` promotes is up to the caller's function.
@on_alternate_axis_types(
    [name for name in ONE_CASE_AN_OP if not name.startswith("tiled,")], default=["gated_mlp, biases", "loss", "swiglu"]
)
def test_mixed_dtypes_under_strict_promotion(name, kind):
    case, mesh = CASES[name], make_mesh(kind)
    x, *others = place(mesh, (case.arrays[0].astype(jnp.bfloat16), *case.arrays[1:]), case.specs)

    def objective(x, *others):
        return jax.tree.leaves(case.op(x, *others))[0].astype(jnp.float32).sum()

    with jax.set_mesh(mesh), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        dx = jax.eval_shape(jax.grad(objective), x, *others)
    assert (dx.shape, dx.dtype) == (x.shape, x.dtype)
