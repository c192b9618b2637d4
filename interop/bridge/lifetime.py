"""Keeps shared GPU memory alive until the framework that borrowed it has finished with it.

Each framework reuses a freed block at once, trusting the order of its own stream. The borrower's kernels are on
another stream and may still be queued when its last reference goes. So that moment only retires the block. The next
bridged call frees it or, failing that, a thread does once the borrower has caught up. The caller never waits.
"""

import atexit
import contextlib
import ctypes
import functools
import queue
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch
from torch.utils import dlpack

# Working in batches keeps the thread from competing with the caller for the interpreter.
_SECONDS_BETWEEN_SWEEPS = 0.02

# Each block's owner, and the PyTorch streams or the JAX device that may still use it. Finalizers run at any point of
# any thread, so they may touch only containers that take no lock.
_retired: dict[object, tuple[object, frozenset[Any]]] = {}
_wake_ups: queue.SimpleQueue[bool] = queue.SimpleQueue()
_exported: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


def lend_to_torch(array: jax.Array, tensor: torch.Tensor, stream: torch.cuda.Stream) -> None:
    """Holds `array` until `tensor` and its views are gone and `stream` has run what was queued by then."""
    _start_thread()
    weakref.finalize(tensor.untyped_storage(), _torch_let_go, array, stream).atexit = False


def lend_to_jax(owner: object, array: jax.Array, device: jax.Device) -> None:
    """Holds `owner` until `array` is gone and JAX has run what was queued by then."""
    _start_thread()
    weakref.finalize(array, _retire, owner, device).atexit = False


def capsule_for_jax(tensor: torch.Tensor) -> Any:
    """A DLPack capsule that JAX may let go of from any thread, even while Python shuts down."""
    _exported[id(tensor)] = tensor
    return dlpack.to_dlpack(tensor)


@atexit.register
def _keep_exported_tensors() -> None:
    """Whichever thread frees a tensor takes the GIL, and during shutdown that aborts the process. So none is freed."""
    for reference in _exported.valuerefs():
        if (tensor := reference()) is not None:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(dlpack.to_dlpack(tensor)))
    if _exported:
        time.sleep(_SECONDS_BETWEEN_SWEEPS)  # for a thread that is already waiting for the GIL


@contextlib.contextmanager
def jax_waits_for(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Wraps the launch of a JAX program that waits for `stream`.

    All later JAX work is then behind that stream too, so blocks retired on it can go back. Otherwise they would pile
    up for as long as the host runs ahead of the GPU.
    """
    tickets = [ticket for ticket, (_, users) in _retired.copy().items() if users == {stream}]
    if tickets and stream is not None and stream.query():
        _free(tickets)
    yield
    _free(tickets)


def _torch_let_go(array: jax.Array, stream: torch.cuda.Stream) -> None:
    _retire(array, stream, torch.cuda.current_stream(stream.device))


def _retire(owner: object, *users: Any) -> None:
    _retired[object()] = owner, frozenset(users)
    _wake_ups.put(True)


def _free(tickets: list[object]) -> None:
    for ticket in tickets:
        _retired.pop(ticket, None)


def _catch_up(user: Any) -> None:
    if isinstance(user, jax.Device):
        # A device runs its programs in order, so this one ends after all that came before it.
        (jax.device_put(np.int32(0), user) + 1).block_until_ready()
    else:
        user.record_event(torch.cuda.Event(blocking=True)).synchronize()


def _sweep() -> None:
    users = {ticket: users for ticket, (_, users) in _retired.copy().items()}
    for user in frozenset().union(*users.values()):
        # A failed device raises in the caller's own next operation; this thread has to outlive that.
        with contextlib.suppress(RuntimeError):
            _catch_up(user)
    _free(list(users))


def _keep_sweeping() -> None:
    while _wake_ups.get():
        time.sleep(_SECONDS_BETWEEN_SWEEPS)
        if not all(_wake_ups.get() for _ in range(_wake_ups.qsize())):
            return
        _sweep()


@functools.cache
def _start_thread() -> None:
    thread = threading.Thread(target=_keep_sweeping, name="interop-lifetime", daemon=True)
    thread.start()
    # Exit handlers run last to first. A thread still inside CUDA when Python shuts down aborts the process.
    atexit.register(thread.join, timeout=10)
    atexit.register(_wake_ups.put, False)
