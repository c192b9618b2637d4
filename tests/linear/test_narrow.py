"""The gradient of a small kernel, which is summed over parts of the tokens."""

import jax
import jax.numpy as jnp
import pytest

from benchmarks import hlo
from pallas_kernels.internal import Weight, linear
from pallas_kernels.ops.linear.narrow import token_parts
from tests.decoder.test_scratch import OPTIONS
from tests.rows.programs import array, step
from tests.support.accuracy import assert_accurate, normal, with_gradients
from tests.support.offline import compile_offline

BF16 = jnp.bfloat16


def ours(x, kernel, bias=None, implementation="mosaic"):
    return linear(x, Weight(kernel, bias), implementation=implementation)


def naive(x, kernel, bias):
    return x @ kernel.astype(x.dtype) + bias.astype(x.dtype)


def on_shards(*arrays):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    return jax.shard_map(ours, mesh=mesh, in_specs=(jax.P("data"), jax.P(), jax.P()), out_specs=jax.P("data"))(*arrays)


@pytest.mark.parametrize(
    "fn",
    [ours, jax.checkpoint(ours), pytest.param(on_shards, marks=pytest.mark.cpu)],
    ids=["plain", "remat", "shard_map"],
)
def test_values_gradients_and_tangents(fn):
    arrays = normal(0, (2, 4102, 24), BF16), normal(1, (24, 40), scale=0.2), normal(2, (40,))
    assert token_parts(arrays[0], Weight(arrays[1]), "mosaic") == 4

    def both_modes(fn):
        return lambda *arrays: (with_gradients(fn)(*arrays), jax.jvp(fn, arrays, arrays))

    assert_accurate(both_modes(fn), both_modes(naive), *arrays, dtype=BF16)


@pytest.mark.parametrize(
    ("tokens", "shape", "dtype"),
    [(16384, (2048, 512), BF16), (2048, (576, 192), BF16), (32769, (576, 192), BF16), (32768, (576, 192), jnp.float16)],
)
def test_large_kernels_few_or_odd_tokens_and_float16_keep_one_matmul(tokens, shape, dtype):
    def check(x, kernel):
        assert token_parts(x, Weight(kernel), "mosaic") == 1

    jax.eval_shape(check, array(tokens, shape[0], dtype=dtype), array(*shape))


@pytest.mark.cpu
@pytest.mark.lowering
def test_the_parts_are_one_batch_and_copy_no_tokens():
    build = compile_offline(*step(ours, 2, array(16, 2048, 576), array(576, 192)), compiler_options=OPTIONS)
    program = hlo.computations(build.executable.as_text())["ENTRY"].values()
    assert sorted(each.arrays[0].shape[0] for each in program if each.opcode == "custom-call") == [16, 32768, 32768]
    assert all(each.bytes < 2**20 for each in program if each.opcode in ("fusion", "copy"))
