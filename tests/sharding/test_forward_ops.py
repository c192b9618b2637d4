"""The ops that have no gradient, on meshes: their values, and that only scalars cross devices."""

import jax
import pytest

from tests.sharding.catalogue import FORWARD_CASES
from tests.sharding.meshes import assert_matches, make_mesh, on_both_axis_types, place
from tests.support.collectives import collectives, summary
from tests.support.sweeps import sweep

pytestmark = pytest.mark.cpu


@on_both_axis_types
@pytest.mark.parametrize("name", sweep(FORWARD_CASES, default=["rope_tables", "nvfp4_linear, column"]))
def test_values_and_collectives(name, kind):
    case, mesh = FORWARD_CASES[name], make_mesh(kind)
    sharded = place(mesh, case.arrays, case.specs)
    with jax.set_mesh(mesh):
        compiled = jax.jit(case.op).lower(*sharded).compile()
    assert_matches(compiled(*sharded), case.naive, *case.arrays)
    assert summary(collectives(compiled), above=1) == sorted(case.collectives)
