"""The norm of heads and their rotation, as one pass."""

import functools

import jax
import jax.numpy as jnp
import pytest

from reference import rows as reference
from tests.rows import programs
from tests.rows.test_rope import BF16, F16, F32, check, tables
from tests.support.accuracy import normal
from tests.support.kernels import on_gpu
from tests.support.offline import compile_offline
from tests.support.sweeps import slow, sweep


def check_both(implementation, shape, table_batch, rotary_dim, dtype, weighted=True, **options):
    def ours(x, *rest):
        return programs.norm_then_rope(x, *[None] * (not weighted), *rest, implementation=implementation, **options)

    def naive(x, *rest):
        return reference.rope(reference.rms_norm(x, *rest[:-2], **options), *rest[-2:]).astype(x.dtype)

    arrays = normal(0, shape, dtype, scale=3), *[normal(1, shape[-1:], dtype)] * weighted
    check(ours, naive, arrays, *tables((table_batch, shape[1]), rotary_dim))


@pytest.mark.parametrize(
    ("shape", "table_batch", "rotary_dim", "dtype", "options"),
    [
        ((2, 37, 2, 128), 2, 128, F32, {}),
        slow((2, 147, 4, 128), 1, 128, BF16, {}),
        slow((1, 19, 3, 256), 1, 64, BF16, {"offset": 1.0, "casting_mode": "gemma"}),
        slow((1, 33, 1, 64), 1, 48, F16, {"casting_mode": "none", "eps": 0.5}),
        slow((2, 4, 2, 512), 2, 512, F32, {"weighted": False}),
    ],
    ids=str,
)
def test_values_and_gradients(mosaic, choices, shape, table_batch, rotary_dim, dtype, options):
    shape = (shape[0], shape[1] * (27 if on_gpu() else 1), *shape[2:])
    check_both(mosaic, shape, table_batch, rotary_dim, dtype, **options)
    assert set(choices()) == {("normed_rope", "mosaic")}


@pytest.mark.parametrize(
    ("shape", "rotary_dim"), [((1, 5, 2, 128), 128), slow((1, 37, 2, 96), 96), slow((1, 37, 2, 128), 20)], ids=str
)
def test_other_shapes_take_a_pass_for_each(mosaic, choices, shape, rotary_dim):
    check_both(mosaic, shape, 1, rotary_dim, F32)
    assert set(choices()) == {("rms_norm", "mosaic"), ("rope", "mosaic")}


@pytest.mark.cpu
@pytest.mark.parametrize("transform", ["shard_map", slow("vmap")])
def test_parts_of_the_heads_share_one_weight(mosaic, transform):
    def ours(x, *shared):
        fn = functools.partial(programs.norm_then_rope, implementation=mosaic)
        if transform == "vmap":
            return jax.vmap(lambda head: fn(head[:, :, None], *shared)[:, :, 0], 2, 2)(x)
        mesh, by_head = jax.sharding.Mesh(jax.devices()[:2], ("model",)), jax.P(None, None, "model")
        return jax.shard_map(fn, mesh=mesh, in_specs=(by_head, *[jax.P()] * 3), out_specs=by_head)(x, *shared)

    def naive(x, weight, cos, sin):
        return reference.rope(reference.rms_norm(x, weight), cos, sin)

    check(ours, naive, (normal(0, (1, 17, 2, 128)), normal(1, (128,))), *tables((1, 17), 128))


@pytest.mark.cpu
@pytest.mark.lowering
@pytest.mark.parametrize(
    ("head_dim", "rotary_dim", "dtype"),
    sweep(
        [(128, 128, BF16), (64, 64, F16), (128, 64, BF16), (256, 64, BF16), (512, 512, F32)], default=[(128, 128, BF16)]
    ),
)
def test_it_fits_the_registers_and_writes_no_normalised_heads(head_dim, rotary_dim, dtype):
    build = compile_offline(*programs.normed_rope(8, 2051, 16, head_dim, rotary_dim=rotary_dim, dtype=dtype))
    build.assert_kernels_are_healthy(spill_bytes=0)
    assert len(build.ptxas_reports) == 2
    assert build.scratch_mib < 8 * 2051 * 16 * head_dim * jnp.dtype(dtype).itemsize / 2**20 / 8
