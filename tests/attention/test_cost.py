"""What each path costs, and that it compiles for its GPUs."""

import functools

import jax
import jax.numpy as jnp
import pytest

import pallas_kernels as pk
from tests.support import kernels, offline

pytestmark = [pytest.mark.cpu, pytest.mark.lowering]


def shapes(length, dtype=jnp.bfloat16, heads=(8, 2), size=64):
    query, key = (jax.ShapeDtypeStruct((2, length, count, size), dtype) for count in heads)
    return query, key, key, jax.ShapeDtypeStruct(heads[:1], jnp.float32), jax.ShapeDtypeStruct((2, length), jnp.int32)


def gradients(wanted=(0, 1, 2, 3), implementation="xla", transform=lambda attend: attend):
    def attend(query, key, value, sinks, ids):
        options = {"is_causal": True, "softcap": 30.0, "implementation": implementation}
        return pk.dot_product_attention(query, key, value, segment_ids=ids, sinks=sinks, **options)

    return jax.grad(lambda *operands: transform(attend)(*operands).astype(jnp.float32).sum(), wanted)


def compile_for(capability, fn, *operands):
    return offline.compile_offline(fn, *operands, capability=capability, compiler_options={"xla_gpu_autotune_level": 0})


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("capability", "dtype"),
    [
        ((7, 5), jnp.bfloat16),
        ((7, 5), jnp.float16),
        ((8, 0), jnp.bfloat16),
        ((8, 9), jnp.float32),
        ((10, 0), jnp.bfloat16),
    ],
)
def test_a_long_row_compiles_in_little_scratch(capability, dtype):
    """One head's scores would take 16 GiB. The limit is six float32 arrays like the queries."""
    assert compile_for(capability, gradients(), *shapes(65500, dtype)).scratch_mib < 6 * 256


@pytest.mark.parametrize("mapped", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_scratch_grows_no_faster_than_the_length(mapped):
    transform = functools.partial(jax.vmap, in_axes=(0, 0, 0, None, 0)) if mapped else lambda attend: attend
    step = jax.jit(gradients(transform=transform))
    short, long = (step.lower(*shapes(n)).compile().memory_analysis().temp_size_in_bytes for n in (8192, 81920))
    assert long <= 10 * short


@pytest.mark.exhaustive
@pytest.mark.parametrize(("wanted", "products"), [((0,), 5), ((1,), 5), ((2,), 2 + 1), ((3,), 2), ((0, 1, 2), 7)])
def test_frozen_inputs_cost_no_products(wanted, products):
    """The gradient of the values alone needs neither the output nor the scores' gradient."""
    text = jax.jit(gradients(wanted)).lower(*shapes(1024, jnp.float32, size=8)).compile().as_text()
    assert text.count(" dot(") == products


@pytest.mark.exhaustive
@pytest.mark.parametrize("size", [64, 128, 256])
def test_the_kernels_compile_with_every_option_and_need_little_scratch(size):
    """They spill only between tasks. The output and its cotangent are scratch here, beside per-row vectors."""
    operands = shapes(16384, size=size)
    build = compile_for(offline.HOPPER, gradients(implementation="mosaic"), *operands)
    build.assert_kernels_are_healthy(spill_bytes=256)
    assert build.scratch_mib < 3 * operands[0].size * 2 / 2**20


@pytest.mark.exhaustive
@pytest.mark.parametrize(("wanted", "count"), [((0,), 2), ((1, 2), 2), ((3,), 1)])
@pytest.mark.parametrize("path", ["mosaic", "portable"])
def test_frozen_inputs_cost_no_kernel(wanted, count, path):
    assert kernels.kernel_count(kernels.lower_for_h100(gradients(wanted, path), *shapes(256))) == count


@pytest.mark.exhaustive
def test_the_kernels_compile_for_keys_of_192_and_values_of_128():
    query, key, _, *others = shapes(8192, heads=(16, 16), size=192)
    operands = query, key, jax.ShapeDtypeStruct((*key.shape[:-1], 128), key.dtype), *others
    step = gradients(implementation="mosaic")
    assert kernels.kernel_count(kernels.lower_for_h100(step, *operands)) == 3
    compile_for(offline.HOPPER, step, *operands).assert_kernels_are_healthy(spill_bytes=256)


@pytest.mark.exhaustive
def test_heads_of_512_spill_nothing_and_take_linear_scratch():
    short, long = (
        compile_for(offline.HOPPER, gradients(implementation="mosaic"), *shapes(length, size=512))
        for length in (8192, 81920)
    )
    short.assert_kernels_are_healthy(spill_bytes=0)
    assert long.scratch_mib <= 10.1 * short.scratch_mib


@pytest.mark.exhaustive
@pytest.mark.parametrize(("wanted", "count"), [((0,), 3 + 3), ((1, 2), 3 + 4), ((3,), 3)])
def test_frozen_inputs_cost_no_matmul_of_wide_heads(wanted, count):
    assert kernels.kernel_count(kernels.lower_for_h100(gradients(wanted, "mosaic"), *shapes(256, size=512))) == count


@pytest.mark.exhaustive
def test_layers_of_wide_heads_do_not_hold_each_others_sums():
    """A further layer keeps its input alone. Zeros that wait for nothing would be made for all layers at once."""

    def layers(count):
        def again_and_again(attend):
            return lambda query, *rest: functools.reduce(lambda x, _: attend(x, *rest), range(count), query)

        step = gradients(implementation="mosaic", transform=again_and_again)
        return compile_for(offline.HOPPER, step, *shapes(4096, heads=(8, 1), size=512)).scratch_mib

    assert layers(4) - layers(2) < 2 * 64 * 1.4
