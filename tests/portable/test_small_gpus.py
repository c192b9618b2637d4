"""The tilings of GPUs with less shared memory give the right values too. On a GPU they are lowered as for those."""

import contextlib
from unittest import mock

import jax
import pytest

from pallas_kernels import device
from tests.attention import problems as attention
from tests.attention.test_values import PACKED
from tests.experts import test_op as experts
from tests.support import jax_internals

pytestmark = pytest.mark.exhaustive


@pytest.fixture(params=[(8, 0), (8, 9)], ids=["163 KiB", "99 KiB"])
def small_gpu(request, mosaic):
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(device, "target_gpu", return_value=device.Gpu(request.param, 100)))
        stack.enter_context(jax_internals.lowering_for(request.param))
        # JAX's caches do not know the GPU.
        stack.enter_context(jax.make_user_context()(request.param))
        yield


@pytest.mark.parametrize(("size", "value_size"), [(64, 64), (128, 128), (192, 128), (256, 256)])
def test_attention(small_gpu, size, value_size):
    operands = attention.arrays(150, batch=(2,), size=size, value_size=value_size, sinks=True)
    attention.check("portable", operands, PACKED, is_causal=True, local_window_size=(70, 0), softcap=2.0)


def test_experts(small_gpu):
    ids = experts.random_ids((150, 2), 3) * 2 % 3
    experts.check("portable", ids, experts.operands(ids, 4, 192, 320, biases=True))
