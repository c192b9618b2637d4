"""The rules for freeing borrowed memory, with stand-ins for CUDA streams. test_gpu.py has the real races."""

import subprocess
import sys
import threading
import weakref

import jax.numpy as jnp
import pytest
import torch

from interop.bridge import lifetime

pytestmark = pytest.mark.cpu


class Block:
    def __init__(self):
        self.freed = threading.Event()
        weakref.finalize(self, self.freed.set)


class BusyStream:
    device = "cuda:0"

    def __init__(self):
        self.idle = threading.Event()
        self.query, self.synchronize = self.idle.is_set, lambda: self.idle.wait(30)

    def record_event(self, event):
        return self


@pytest.fixture
def stream(monkeypatch):
    stream = BusyStream()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "Event", lambda blocking: None)
    yield stream
    stream.idle.set()


def lend(stream):
    block, tensor = Block(), torch.ones(4)
    lifetime.lend_to_torch(block, tensor, stream)
    return block.freed, tensor[1:].detach()


def test_a_block_outlives_every_view_and_the_queued_work(stream):
    stream.idle.set()
    freed, view = lend(stream)
    assert not freed.wait(0.1)
    stream.idle.clear()
    del view
    assert not freed.wait(0.1)
    stream.idle.set()
    assert freed.wait(30)


def test_a_launch_behind_the_stream_frees_it_early(stream):
    freed = lend(stream)[0]
    with lifetime.jax_waits_for(BusyStream()), lifetime.jax_waits_for(None):
        pass
    with lifetime.jax_waits_for(stream):
        assert not freed.is_set()
    assert freed.is_set()


def test_a_block_that_was_dropped_on_another_stream_waits_for_both(stream):
    first = BusyStream()
    freed = lend(first)[0]
    first.idle.set()
    with lifetime.jax_waits_for(first):
        assert not freed.wait(0.1)
    stream.idle.set()
    assert freed.wait(30)


def test_a_block_lent_to_jax_goes_with_its_array():
    block, array = Block(), jnp.ones(4)
    freed = block.freed
    lifetime.lend_to_jax(block, array, array.device)
    del block
    assert not freed.wait(0.1)
    del array
    assert freed.wait(30)


# JAX's work ends while the last exit handler has the GIL, so a thread that wants it gets it only during shutdown.
_EXITS_WHILE_JAX_WORKS = """
import atexit, sys, time

@atexit.register
def hold_the_gil():
    sys.setswitchinterval(100)
    end = time.perf_counter() + 3 * seconds + 0.5
    while time.perf_counter() < end:
        pass

import jax, torch, interop

class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(0.5)

work = jax.jit(lambda x: jax.lax.fori_loop(0, 300, lambda _, y: jax.numpy.tanh(y @ x), x))
ones, slow_exit = jax.numpy.ones((512, 512)), SlowExit()
work(ones).block_until_ready()
start = time.perf_counter()
work(ones).block_until_ready()
seconds = time.perf_counter() - start
result = work(interop.to_jax(torch.ones(512, 512)))
"""


@pytest.mark.exhaustive
def test_jax_may_let_go_of_a_tensor_while_python_shuts_down():
    run = subprocess.run([sys.executable, "-c", _EXITS_WHILE_JAX_WORKS], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
