"""The portable kernels compile for five architectures, within each one's shared memory."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import device
from pallas_kernels.mosaic.portable import fragments
from tests.attention import test_cost as attention
from tests.experts import test_cost as experts
from tests.support.compile_all import compile_all
from tests.support.offline import compile_offline

pytestmark = [pytest.mark.cpu, pytest.mark.lowering, pytest.mark.exhaustive]

# A few addresses, with every option and a ragged length. Tilings without them take a tenth longer.
SPILL_BYTES = 64

on_each = pytest.mark.parametrize(
    "capability", [(8, 0), (8, 9), (9, 0), (10, 0), (12, 0)], ids="sm_{0[0]}{0[1]}".format
)


def attention_with_every_option(size, value_size, length=4090):
    query, key, value, *others = attention.shapes(length, size=size)
    return [
        (
            attention.gradients(implementation="portable"),
            query,
            key,
            value.update(shape=(2, length, 2, value_size)),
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


@pytest.mark.parametrize("capability", [(10, 0), (12, 0)], ids="sm_{0[0]}{0[1]}".format)
@pytest.mark.parametrize("size", [128, 256])
def test_blackwell_keeps_attentions_sums_in_registers(capability, size):
    compile_all(functools.partial(attention_with_every_option, size, size, 4096), capability, scratch_mib=6 * size / 8)


def test_unpairing_sums_and_pairing_them_again_moves_none(tmp_path):
    """Only Blackwell does that, so no H100 checks its values."""
    sums = jax.ShapeDtypeStruct((64, 32), jnp.float32)

    def ptx_of_a_copy(folder, on_the_way):
        def copy(source, target):
            target[...] = on_the_way(plgpu.load(source, layout=plgpu.Layout.WGMMA, optimized=False))

        folder.mkdir()
        compile_offline(plgpu.kernel(copy, out_type=sums), sums, dump_to=folder)
        (ptx,) = folder.glob("*.ptx")
        return [line for line in ptx.read_text().splitlines() if line.startswith(("\tld.", "\tst.", "\tmov."))]

    with mock.patch.object(device, "target_gpu", return_value=device.Gpu((10, 0), sm_count=148)):
        regrouped = ptx_of_a_copy(tmp_path / "regrouped", lambda sums: fragments.paired(fragments.unpaired(sums)))
    assert sum("st.global" in line for line in regrouped) == 8
    assert regrouped == ptx_of_a_copy(tmp_path / "plain", lambda sums: sums)


@on_each
def test_experts(capability):
    compile_all(qwen3_experts, capability, scratch_mib=1600, spill_bytes=SPILL_BYTES)
