"""A step on the portable path keeps no more for each layer than it does on Hopper's."""

import dataclasses
import functools

import jax
import pytest

from benchmarks.model import steps
from tests.support.offline import compile_offline

pytestmark = [pytest.mark.cpu, pytest.mark.lowering, pytest.mark.exhaustive]


def test_no_layer_s_product_waits_for_the_end_of_the_step():
    config = dataclasses.replace(steps.LLAMA_1B, num_hidden_layers=6, vocab_size=1024)
    shapes = jax.eval_shape(functools.partial(steps.inputs, config, 1, 8192), jax.random.key(0))
    portable, hopper = (
        compile_offline(
            steps.ours(config, packed=True, implementation=path), *shapes, compiler_options=steps.CUBLAS_ONLY
        ).scratch_mib
        for path in ("portable", "mosaic")
    )
    # Unfused, the one layer that is at work also has h and its gradient.
    assert portable < hopper + 2 * 8192 * config.intermediate_size * 2 / 2**20
