"""What whole AdamW steps of Llama 3 8B hold, send and overlap, compiled for H100s that are not there."""

import collections

import pytest

from benchmarks.plan.step import GIB, MODELS, plan_step, with_layers

pytestmark = [pytest.mark.cpu, pytest.mark.lowering, pytest.mark.exhaustive]

LLAMA, LENGTH = MODELS["llama-8b"], 8192
LOOPED = {"remat": True, "scan_layers": True}


def large(timeline):
    return [each for each in timeline.collectives if each.bytes_sent > 2**20]


def test_eight_devices_share_the_work_of_one_long_sequence():
    """No axis is named for it: one row leaves the data axis nothing else to split."""
    length = 2**17
    plan = plan_step(LLAMA, {"fsdp": 8}, 1, length, **LOOPED)
    assert plan.memory_gib <= 36
    assert plan.timeline.flops <= 1.1 / 8 * plan_step(LLAMA, {"fsdp": 1}, 1, length, **LOOPED).timeline.flops


def test_a_million_tokens_fit():
    assert plan_step(LLAMA, {"context": 8}, 1, 2**20, **LOOPED).memory_gib <= 78


@pytest.mark.parametrize("auto", [False, True], ids=["explicit", "auto"])
def test_only_shards_of_gradients_cross_between_nodes(auto):
    plan = plan_step(LLAMA, {"data": 2, "fsdp": 8}, 16, LENGTH, auto=auto, **LOOPED)
    assert plan.timeline.bytes_between_nodes <= 1.9 * GIB


def test_tensor_parallelism_sends_megatrons_bytes():
    """Four all-reduces' worth a layer, and one for each table."""
    layers, devices = 2, 4
    timeline = plan_step(with_layers(LLAMA, layers), {"model": devices}, 1, LENGTH).timeline
    all_reduce = 2 * (devices - 1) / devices * LENGTH * LLAMA.hidden_size * 2
    assert timeline.bytes_sent == pytest.approx((4 * layers + 2) * all_reduce, rel=0.01)
    assert {each.kind for each in large(timeline)} == {"all-gather", "reduce-scatter"}


def test_in_fp8_the_mlps_gathers_have_compute_beside_them():
    timeline = plan_step(with_layers(LLAMA, 6), {"fsdp": 8}, 8, LENGTH, fp8=True).timeline
    gathers = [each for each in large(timeline) if each.kind == "all-gather" and LLAMA.intermediate_size in each.shape]
    assert len(gathers) >= 3 * 6
    assert min(each.hidden for each in gathers) >= 0.5
    assert timeline.overlapped >= 0.9


@pytest.mark.parametrize("remat", [False, True])
def test_fsdps_collectives_have_compute_beside_them(remat):
    timeline = plan_step(with_layers(LLAMA, 6), {"fsdp": 8}, 8, LENGTH, remat=remat).timeline
    assert timeline.overlapped >= 0.85
    gathers = [each for each in large(timeline) if each.kind == "all-gather"]
    assert len({each.name for each in gathers if each.is_synchronous}) <= 1
    times_gathered = collections.Counter(each.argument for each in gathers)
    assert "" not in times_gathered
    assert max(times_gathered.values()) == 1 + remat
    scatters = [each for each in large(timeline) if each.kind == "reduce-scatter"]
    first = min(each.starts[0] for each in scatters if LLAMA.intermediate_size in each.shape)
    backward = [each.starts[0] for each in timeline.operations if "attention_key_gradients" in each.op_name]
    assert len(backward) == 6
    assert sum(start < first for start in backward) <= 2


def test_a_loop_with_remat_hides_its_collectives_too():
    plan = plan_step(LLAMA, {"fsdp": 8}, 8, LENGTH, **LOOPED)
    assert plan.timeline.overlapped >= 0.85
    assert plan.memory_gib <= 20
