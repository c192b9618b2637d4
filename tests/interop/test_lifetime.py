"""The rules for freeing borrowed memory, with stand-ins for CUDA streams. test_gpu.py has the real races."""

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
