"""A profile shows each op under its name."""

import functools
import re

import jax
import pytest
from jax.extend import core

from tests.test_catalogue import ALL_CASES, Recorder

pytestmark = pytest.mark.cpu

# It only shifts the labels.
SHOWN_AS = {"causal_lm_loss": "fused_linear_cross_entropy"}


def test_every_op_has_a_named_scope():
    missing = set()
    for case in ALL_CASES.values():
        ops = Recorder()
        program = jax.make_jaxpr(functools.partial(case.call, ops))(*case.arrays)
        scopes = re.findall(r"\w+", " ".join(name_stacks(program.jaxpr)))
        missing |= {op for op in ops.used if SHOWN_AS.get(op, op) not in scopes}
    assert not missing


def name_stacks(jaxpr):
    yield from (str(equation.source_info.name_stack) for equation in jaxpr.eqns)
    for inner in core.subjaxprs(jaxpr):
        yield from name_stacks(inner)
