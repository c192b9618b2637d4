"""Seeded attention problems, and their comparison with the naive formula."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from reference import attention as reference
from tests.support.accuracy import assert_accurate, normal, with_gradients

ALWAYS, SLOW, GPU = (), (pytest.mark.exhaustive,), (pytest.mark.gpu,)
PATHS = "xla", "mosaic", "portable"


def on_paths(xla=ALWAYS, mosaic=SLOW):
    """Runs a test on XLA and on both sets of kernels, with these marks. Interpreting takes ten seconds a program."""
    paths = [pytest.param(path, marks=marks) for path, marks in zip(PATHS, (xla, mosaic, mosaic), strict=True)]
    return pytest.mark.parametrize("implementation", paths, indirect=True)


def cases_on_paths(argument, marks):
    """Like `on_paths`, where `marks` maps each value of `argument` to those of the XLA path and of the kernels."""
    cases = [
        pytest.param(value, path, marks=mark)
        for value, pair in marks.items()
        for path, mark in zip(PATHS, (*pair, pair[1]), strict=True)
        if mark is not None
    ]
    return pytest.mark.parametrize((argument, "implementation"), cases, indirect=["implementation"])


def arrays(
    length, *, key_length=None, batch=(1,), heads=(2, 1), size=64, value_size=None, dtype=jnp.bfloat16, sinks=False
):
    """Queries, keys, values and, if asked for, sinks."""
    key_shape = (*batch, length if key_length is None else key_length, heads[1], size)
    value = normal(2, (*key_shape[:-1], size if value_size is None else value_size), dtype)
    made = normal(0, (*batch, length, heads[0], size), dtype), normal(1, key_shape, dtype), value
    return (*made, 1 + normal(3, heads[:1], scale=2)) if sinks else made


def runs(*rows):
    """Segment ids from rows of (id, count) pairs."""
    return np.array([np.repeat(*zip(*row, strict=True)) for row in rows], np.int32)


@functools.cache
def differentiated(op, **options):
    """A function of (ids, query, key, value[, sinks]) that gives the output and every gradient."""

    def run(ids, *operands):
        def attend(query, key, value, sinks=None):
            return op(query, key, value, segment_ids=ids, sinks=sinks, **options)

        return with_gradients(attend)(*operands)

    return run


def check(implementation, operands, ids=None, **options):
    """Holds the output and every gradient to the accuracy rule, and returns them."""
    ours = differentiated(pk.dot_product_attention, implementation=implementation, **options)
    naive = differentiated(reference.dot_product_attention, **options)
    return assert_accurate(ours, naive, ids, *operands, dtype=operands[0].dtype)
