"""The checks that other tests lean on can fail, with the compilation cache on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_kernels as pk
from tests.support import jax_internals, kernels
from tests.support.accuracy import assert_accurate, normal
from tests.support.offline import compile_offline

pytestmark = [pytest.mark.cpu, pytest.mark.quick]


def test_the_accuracy_rule_allows_twice_the_naive_error_and_no_more():
    def cancelling(x):
        return (x + 1000) - 1000 * jnp.sign(x * x + 1)

    x = normal(0, (256,))
    assert_accurate(cancelling, cancelling, x, dtype=jnp.float32)
    for wrong in (lambda x: x * 1.001, lambda x: x * jnp.nan):
        with pytest.raises(AssertionError, match="is off by"):
            assert_accurate(wrong, cancelling, x, dtype=jnp.float32)


def cache_events(compile_program):
    events = []

    def listen(event, **_):
        events.append(event)

    jax.monitoring.register_event_listener(listen)
    try:
        compile_program()
    finally:
        jax.monitoring.unregister_event_listener(listen)
    return [event.rpartition("/")[2] for event in events if "compilation_cache" in event]


def test_a_plain_program_comes_from_the_cache_and_a_partitioned_one_never():
    def compile_norm():
        jax.jit(lambda x: pk.rms_norm(x)).lower(np.ones((2, 8), np.float32)).compile()

    compile_norm()
    assert "cache_hits" in cache_events(compile_norm)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))):
        assert cache_events(compile_norm) == []


def test_an_offline_compile_never_asks_the_cache():
    def compile_kernel():
        x = jax.ShapeDtypeStruct((11, 128), jnp.float32)
        compile_offline(lambda x: pk.relu2(x, implementation="mosaic"), x).assert_kernels_are_healthy()

    assert cache_events(compile_kernel) == []


def run_kernel(body, **options):
    kernel = plgpu.kernel(body, out_type=jax.ShapeDtypeStruct((128,), jnp.float32), **options)
    return jax.block_until_ready(jax.jit(kernel)(np.ones(128, np.float32)))


def test_a_race_is_found_on_a_second_run_too():
    def both_threads_write(x, y):
        y[...] = x[...]

    for _ in range(2):
        # From jax 0.12 on, the interpreter itself raises.
        with pytest.raises(Exception, match=r"found a race|RACE DETECTED"), kernels.running_kernels():
            run_kernel(both_threads_write, num_threads=2, thread_name="group")


def test_a_barrier_that_outlives_its_kernel_is_found():
    def copy(x, y, barrier):
        plgpu.barrier_arrive(barrier)
        plgpu.barrier_wait(barrier)
        y[...] = x[...]

    with kernels.running_kernels():
        assert run_kernel(copy, scratch_types=[plgpu.Barrier()]).all()
    leak = pytest.raises(jax.errors.JaxRuntimeError, match="AssertionError: Barrier remains allocated")
    with leak, jax_internals.never_freeing_barriers(), kernels.running_kernels():
        run_kernel(copy, scratch_types=[plgpu.Barrier()])


def write_own_row_often(x, y):
    row = jax.lax.axis_index("block")
    jax.lax.fori_loop(0, 8, lambda _, __: y.__setitem__(row, x[...]), None)


def write_own_row_and_the_next(x, y):
    """No two blocks reach one row at the same step."""
    row = jax.lax.axis_index("block")
    y[row] = x[...]
    y[(row + 1) % 4] = x[...]


def four_blocks(body):
    return plgpu.kernel(body, out_type=jax.ShapeDtypeStruct((4, 128), jnp.float32), grid=(4,), grid_names=("block",))


def run_on_every_device(fn):
    mesh = jax.make_mesh((8,), ("data",))
    sharded = jax.shard_map(fn, mesh=mesh, in_specs=jax.P(), out_specs=jax.P("data"), check_vma=False)
    return jax.block_until_ready(jax.jit(sharded)(np.ones(128, np.float32)))


def test_a_block_never_races_with_itself_while_other_devices_finish_theirs():
    with kernels.running_kernels():
        for _ in range(3):
            assert np.asarray(run_on_every_device(four_blocks(write_own_row_often))).all()


def test_a_race_between_blocks_is_found_on_several_devices():
    with pytest.raises(Exception, match=r"found a race|RACE DETECTED"), kernels.running_kernels():
        run_on_every_device(four_blocks(write_own_row_and_the_next))


def test_a_fault_on_several_devices_raises_and_spares_the_next_kernel():
    def write_past_the_end(x, y):
        y[jax.lax.axis_index("block") + 1] = x[...]

    with pytest.raises(Exception, match=r"Out-of-bounds"), kernels.running_kernels():
        run_on_every_device(four_blocks(write_past_the_end))
    with kernels.running_kernels():
        assert np.asarray(run_on_every_device(four_blocks(write_own_row_often))).all()


def test_a_kernel_never_waits_for_a_device_that_is_in_a_collective():
    def sum_of_the_first_devices_rows(x):
        is_first = jax.lax.axis_index("data") == 0
        rows = jax.lax.cond(is_first, four_blocks(write_own_row_often), lambda _: jnp.zeros((4, 128)), x)
        return jax.lax.psum(rows, "data")

    with kernels.running_kernels():
        np.testing.assert_array_equal(run_on_every_device(sum_of_the_first_devices_rows), 1)
