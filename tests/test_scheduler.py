"""The tile scheduler, through a kernel that only notes who took each tile."""

import contextlib
import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_kernels as pk
from benchmarks import holder
from pallas_kernels import device
from pallas_kernels.mosaic import launch, scheduler
from pallas_kernels.mosaic.ring import Ring
from tests.support import kernels
from tests.support.offline import compile_offline

GROUPS, LANES, STAGES = 3, 128, 4
both_kinds = pytest.mark.parametrize("paired", [False, True], ids=["blocks", "pairs"])


def takers(count, *, most, paired):
    """For each tile, block of its pair and warpgroup: how often it came, and to which worker. Also all turns taken."""

    def body(queue, count, notes, _, ring):
        visits, workers, turns = notes
        worker, group = lax.axis_index("worker"), lax.axis_index("group")
        half = lax.axis_index(scheduler.PAIR) if paired else 0

        def take(draws):
            def visit(turn, tile, _):
                if draws:
                    plgpu.barrier_arrive(ring.claim(turn))
                else:
                    ring.wait(turn)
                    ring.release(turn)
                visits[tile, half, group] += 1
                workers[tile, half, group] = jnp.full(LANES, worker)

            taken, _ = queue.for_each(count[0], visit, None, draws=draws)
            if draws:
                ring.close(taken)
            turns[worker, half, group] = jnp.full(LANES, taken)

        lax.cond(group == 0, functools.partial(take, True), functools.partial(take, False))

    notes = (jnp.zeros((most, 1 + paired, GROUPS, LANES), jnp.int32),) * 3
    options = {"name": "takers", "tiles": most, "flops": 0, "groups": GROUPS, "out_type": ()}
    options["scratch"] = Ring.scratch(plgpu.SMEM((STAGES, LANES), jnp.int32), copies=1, readers=GROUPS - 1)
    visits, workers, turns = scheduler.run_persistent(body, count[None], notes, paired=paired, **options)[0]
    return visits, workers, turns.sum(0)


def each_once(count, **options):
    """Two visits at the same moment could add up to one, but would show in the turns."""
    visits, workers, turns = takers(count, **options)
    wanted = (jnp.arange(len(visits)) < count)[:, None, None, None]
    return (visits == wanted).all() & (workers == workers[:, :1, :1, :1]).all() & (turns == count).all()


def beside(sms):
    return holder.holding(sms) if sms else contextlib.nullcontext()


@both_kinds
def test_the_interpreter_visits_each_tile_once(mosaic, paired):
    """With 80 tiles, each block goes round the scheduler's slots twice."""
    with mock.patch.object(device, "target_gpu", return_value=device.Gpu((9, 0), sm_count=2 + 2 * paired)):
        run = jax.jit(functools.partial(each_once, most=80, paired=paired))
        assert [count for count in (0, 1, 5, 80) if not run(jnp.int32(count))] == []


def test_interpreting_is_noticed():
    assert not launch.is_interpreted()
    with kernels.running_kernels():
        assert launch.is_interpreted() != kernels.on_gpu()


@pytest.mark.gpu
@both_kinds
def test_each_tile_is_visited_once_in_every_replay(paired):
    workers = device.target_gpu().sm_count // (1 + paired)
    counts = jnp.asarray([max(0, rounds * workers + off) for rounds in range(21) for off in (-2, -1, 0, 1, 2)])
    one = functools.partial(each_once, most=21 * workers, paired=paired)
    in_a_graph = {"xla_gpu_graph_min_graph_size": 1, "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}
    # The two calls of a step do not depend on each other, so they may run at once.
    run = jax.jit(lambda counts: lax.map(lambda n: one(n) & one(n // 2), counts), compiler_options=in_a_graph)
    np.testing.assert_array_equal(run(counts), True)
    for held in 0, 1, 16, 66:
        with beside(held):
            results = jax.device_get([run(counts) for _ in range(10)])
        np.testing.assert_array_equal(results, True)


def attention(key):
    query, key, value = jax.random.normal(key, (3, 2, 2000, 8, 128), jnp.bfloat16)
    ids = jnp.tile(jnp.arange(2000) // 700, (2, 1))
    return functools.partial(pk.dot_product_attention, segment_ids=ids, is_causal=True), query, key, value


def mlp(key):
    kernels = jax.random.normal(key, (3, 1024, 1024), jnp.bfloat16) / 32
    return pk.gated_mlp, jax.random.normal(key, (5000, 1024), jnp.bfloat16), *kernels


def experts(key):
    ids, weights = jax.random.randint(key, (3000, 2), 0, 5), jax.random.uniform(key, (3000, 2))
    kernels = jax.random.normal(key, (3, 5, 512, 512), jnp.bfloat16) / 23
    x = jax.random.normal(key, (3000, 512), jnp.bfloat16)
    return lambda *arrays, **options: pk.moe_mlp(*arrays, ids, weights, **options), x, *kernels


def loss(key):
    x, weight = (jax.random.normal(key, (rows, 256), jnp.bfloat16) / 4 for rows in (2048, 9000))
    return functools.partial(pk.fused_linear_cross_entropy, labels=jnp.arange(2048), low_memory=True), x, weight


@pytest.mark.gpu
@pytest.mark.parametrize("problem", [attention, mlp, experts, loss])
def test_results_keep_their_bits_whichever_block_computes_a_tile(problem):
    op, *arrays = problem(jax.random.key(0))

    @jax.jit
    def step(*arrays):
        result, pullback = jax.vjp(functools.partial(op, implementation="mosaic"), *arrays)
        return result, pullback(result)

    alone = jax.device_get(step(*arrays))
    for context in beside(0), beside(5), beside(64), holder.coming_and_going(16, 0.05):
        with context:
            results = [jax.device_get(step(*arrays)) for _ in range(3)]
        for result in results:
            jax.tree.map(np.testing.assert_array_equal, result, alone)


@pytest.mark.cpu
@pytest.mark.lowering
@both_kinds
def test_every_call_of_a_loop_gets_a_fresh_counter(paired):
    one = functools.partial(each_once, most=500, paired=paired)
    counts = jax.ShapeDtypeStruct((4,), jnp.int32)
    text = compile_offline(lambda counts: lax.map(lambda n: one(n) & one(n // 2), counts), counts).executable.as_text()
    (body,) = (computation for computation in text.split("\n\n") if "mosaic_gpu" in computation)
    counters = re.findall(r'%([\w.]+)\), custom_call_target="mosaic_gpu', body)
    assert len(set(counters)) == 2
    for counter in counters:
        assert re.search(rf"%{counter} = s32\[1\]\S* (copy|fusion)\(", body)
