"""Whatever the layout of each operand, the values and gradients are right."""

import functools

import numpy as np
import pytest
from jax import P

from tests.sharding.catalogue import CASES, HEAD, HEAD_BIAS, LABELS, X, fused_loss, naive_loss
from tests.sharding.meshes import by_default_on, check, make_mesh
from tests.support.sweeps import sweep

pytestmark = pytest.mark.cpu

AXES = "a", "b", "c"
PROBLEMS = [
    (case.op, case.naive, case.arrays) for case in (CASES["gated_mlp, biases"], CASES["add_rms_norm, FSDP"])
] + [
    (*(functools.partial(fn, reduction=reduction) for fn in (fused_loss, naive_loss)), (X, HEAD, LABELS, HEAD_BIAS))
    for reduction in ("mean", "none")
]


def random_spec(random, rank):
    layout = [() for _ in range(rank)]
    for axis in random.permutation(AXES):
        if (position := random.integers(rank + 1)) < rank:
            layout[position] += (str(axis),)
    return P(*(axes or None for axes in layout))


@by_default_on("auto")
@pytest.mark.parametrize("seed", sweep(range(4), default=[0]))
def test_random_layouts(seed, kind, gather_warnings):
    random = np.random.default_rng(seed)
    op, naive, arrays = PROBLEMS[seed % len(PROBLEMS)]
    check(make_mesh(kind, (2, 2, 2), AXES), op, naive, arrays, [random_spec(random, x.ndim) for x in arrays])
    gather_warnings()
