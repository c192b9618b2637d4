import logging
from unittest import mock

import pytest

from pallas_kernels import device, dispatch

A100, H100, B200, T4 = (device.Gpu(capability, 100) for capability in [(8, 0), (9, 0), (10, 0), (7, 5)])
TWO_KERNELS = {"needs_hopper": True, "has_portable": True}


def choose(gpu, requested=None, op="op", **facts):
    with mock.patch.object(device, "current_gpu", return_value=gpu):
        return dispatch.choose(op, requested, **facts)


@pytest.mark.parametrize(
    ("gpu", "facts", "expected"),
    [
        (None, {}, "xla"),
        (T4, {}, "xla"),
        (A100, {}, "mosaic"),
        (A100, {"needs_hopper": True}, "xla"),
        (B200, {"needs_hopper": True}, "xla"),
        (H100, {"needs_hopper": True}, "mosaic"),
        (A100, TWO_KERNELS, "portable"),
        (B200, TWO_KERNELS, "portable"),
        (H100, TWO_KERNELS, "mosaic"),
        (T4, TWO_KERNELS, "xla"),
        (None, TWO_KERNELS, "xla"),
        (H100, {"obstacle": "the width is odd"}, "xla"),
        (H100, {"xla_wins": "it fuses"}, "xla"),
    ],
)
def test_default_is_chosen_and_logged(gpu, facts, expected, choices, caplog):
    caplog.set_level(logging.INFO, "pallas_kernels")
    assert choose(gpu, **facts) == expected
    assert choices() == [("op", expected)]
    assert f"op runs on {expected}: " in caplog.text


def test_a_recording_ends_with_its_context_and_may_hold_another():
    with dispatch.recorded_choices() as outer:
        with dispatch.recorded_choices() as inner:
            choose(None, op="first")
        choose(H100, op="second")
    choose(None, op="third")
    assert inner == [("first", "xla", "the device is not an NVIDIA GPU")]
    assert [choice.op for choice in outer] == ["first", "second"]


def test_requested_kernel_runs_or_raises():
    assert choose(None, "mosaic", needs_hopper=True, xla_wins="it fuses") == "mosaic"
    with pytest.raises(ValueError, match=r"Hopper GPU .* this one is 8\.0"):
        choose(A100, "mosaic", needs_hopper=True)


@pytest.mark.parametrize("facts", [{}, TWO_KERNELS, {"needs_hopper": True}, {"obstacle": "odd"}, {"xla_wins": "fused"}])
def test_portable_is_the_default_of_other_gpus(facts):
    assert choose(H100, "portable", **facts) == choose(A100, "portable", **facts) == choose(A100, **facts)


def test_mosaic_means_whichever_kernel_the_gpu_runs():
    assert [choose(gpu, "mosaic", **TWO_KERNELS) for gpu in (A100, H100)] == ["portable", "mosaic"]


def test_falling_back_on_a_gpu_warns_once(caplog):
    for gpu in (None, H100, H100):
        choose(gpu, op="warned", obstacle="the width is odd")
    (warning,) = (record for record in caplog.records if record.levelno == logging.WARNING)
    assert "the width is odd" in warning.getMessage()
