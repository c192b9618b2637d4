"""The portable kernels compile for five architectures, within each one's shared memory."""

import functools

import pytest

from tests.attention import test_cost as attention
from tests.experts import test_cost as experts
from tests.support.compile_all import compile_all

pytestmark = [pytest.mark.cpu, pytest.mark.lowering, pytest.mark.exhaustive]

# A few addresses, with every option and a ragged length. Tilings without them take a tenth longer.
SPILL_BYTES = 64

on_each = pytest.mark.parametrize(
    "capability", [(8, 0), (8, 9), (9, 0), (10, 0), (12, 0)], ids="sm_{0[0]}{0[1]}".format
)


def attention_with_every_option(size, value_size):
    query, key, value, *others = attention.shapes(4090, size=size)
    return [
        (
            attention.gradients(implementation="portable"),
            query,
            key,
            value.update(shape=(2, 4090, 2, value_size)),
            *others,
        )
    ]


def qwen3_experts():
    return [experts.step("portable")]


@on_each
@pytest.mark.parametrize(("size", "value_size"), [(64, 64), (128, 128), (192, 128), (256, 256)])
def test_attention(capability, size, value_size):
    queries_mib = 2 * 4090 * 8 * size * 2 / 2**20
    compile_all(
        functools.partial(attention_with_every_option, size, value_size),
        capability,
        scratch_mib=6 * queries_mib,
        spill_bytes=SPILL_BYTES,
    )


@on_each
def test_experts(capability):
    compile_all(qwen3_experts, capability, scratch_mib=1600, spill_bytes=SPILL_BYTES)
