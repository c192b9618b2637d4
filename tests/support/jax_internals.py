"""The private JAX API that the tests use. The shipped packages use none."""

import contextlib
import functools
import itertools
import threading
from unittest import mock

import jax
import numpy as np
from jax._src import callback, compiler, dispatch, effects, xla_bridge
from jax._src.interpreters import mlir
from jax._src.pallas.mosaic.interpret import thread_map
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, shared_memory
from jax.experimental.mosaic.gpu import utils as mosaic_utils

_cluster_lock = threading.Lock()
# What the interpreter said of each kernel that ended with a barrier which it had not freed, and so had not checked.
leaked_barriers = []


def prepare_interpreter():
    """Lets interpreted kernels run under `jax.checkpoint`, and under `shard_map` when they hold barriers."""
    effects.remat_allowed_effects.add_type(callback.OrderedIOEffect)
    _check_barriers_when_all_devices_are_done()
    callback.io_callback_impl = _call_with_numpy
    # Each warpgroup is a program on the first CPU device, which runs 32 at once. Those of several devices would fill
    # that with parts of clusters, each waiting for the rest of its own.
    thread_map._thread_map_callback = _failing_last(_between_clusters(thread_map._thread_map_callback))
    # A device that has finished a cluster resets the clocks and accumulators of all devices, even of a running one.
    memory = shared_memory.GPUSharedMemory
    memory.reset_per_cluster_state = _between_clusters(_unordering_clusters(memory.reset_per_cluster_state))
    thread_map.thread_map = _never_inline_on_a_mesh(thread_map.thread_map)


def _unordering_clusters(reset):
    """Each cluster's clocks start at zero, so two clusters would race only where they met at the very same step."""
    numbers = itertools.count(1)

    def reset_and_number(memory):
        reset(memory)
        number = next(numbers)
        # One entry rises and one falls, so no cluster is before another. They belong to warps, which never run apart.
        warps = [at for thread, at in memory.all_concurrent_threads.items() if isinstance(thread, shared_memory.Warp)]
        for clocks in memory.clocks.values():
            for clock in clocks.generic_clock, clocks.async_smem_clock:
                clock.clock[warps[:2]] = number, 2**30 - number

    return reset_and_number


def _never_inline_on_a_mesh(run_threads):
    """A cluster of one warpgroup would run inline, outside the lock, and race with itself once its clock is reset."""

    def run(warpgroup, count, *args, **kwargs):
        if count > 1 or not jax.sharding.get_abstract_mesh().manual_axes:
            return run_threads(warpgroup, count, *args, **kwargs)

        def beside_an_idle_thread(thread, token, *args):
            return jax.lax.cond(thread == 0, lambda: warpgroup(thread, token, *args), lambda: token)

        return run_threads(beside_an_idle_thread, 2, *args, **kwargs)

    return run


def _check_barriers_when_all_devices_are_done():
    """The devices share one memory, so the first to finish would take the others' barriers for leaked ones."""
    check, clear = shared_memory.GPUSharedMemory.assert_no_barriers_allocated, gpu_callbacks._clear_shared_memory

    def check_and_clear():
        try:
            check(gpu_callbacks._shared_memory)
        except AssertionError as error:
            # Raised here, it would only break the devices' meeting.
            leaked_barriers.append(str(error))
        finally:
            clear()

    # The last device to finish a kernel calls this, while the others wait.
    gpu_callbacks._clear_shared_memory = check_and_clear
    shared_memory.GPUSharedMemory.assert_no_barriers_allocated = lambda _: None


def never_freeing_barriers():
    return mock.patch.object(shared_memory.GPUSharedMemory, "deallocate_barrier")


def _between_clusters(fn):
    def locked(*args, **kwargs):
        with _cluster_lock:
            return fn(*args, **kwargs)

    return locked


def _failing_last(run_cluster):
    """A device that fails waits for the others, which may be waiting for the lock."""

    def run(*args, on_exception):
        with contextlib.ExitStack() as afterwards:
            return run_cluster(*args, on_exception=functools.partial(afterwards.callback, on_exception))

    return run


def _call_with_numpy(*args, callback, **_):
    # Given JAX arrays, the interpreter dispatches work while it holds its lock, and can deadlock on several devices.
    values = (arg.item() if arg.ndim == 0 and arg.dtype == np.int32 else np.array(arg) for arg in args)
    return jax.tree.map(np.asarray, callback(*values))


@contextlib.contextmanager
def race_reports():
    """Yields a list with the race detector of every kernel interpreted meanwhile; JAX keeps only the last."""
    detectors = []
    make = gpu_callbacks.GPURaceDetectionState

    def record(*args, **kwargs):
        detectors.append(make(*args, **kwargs))
        return detectors[-1]

    with mock.patch.object(gpu_callbacks, "GPURaceDetectionState", record):
        try:
            yield detectors
        except BaseException:
            gpu_callbacks.reset_gpu_interpret_mode_state()
            # The token that orders callbacks would hand this failure to every later test.
            dispatch.runtime_tokens.clear()
            raise


@functools.cache
def cache_only_plain_cpu_programs():
    """Keeps from the compilation cache the programs whose tests need the compiler to run.

    For a GPU it prints ptxas's reports and XLA's warnings. A partitioning callback plans and warns while it compiles,
    and the key holds only that callback's address. Interpreted kernels are tied to callbacks of this process.
    """
    key_of = compiler._get_cache_key

    def key_or_none(options, backend, computation, *args, **kwargs):
        if backend.platform != "cpu":
            return None
        code = mlir.module_to_bytecode(computation)
        if b"CustomSPMDPartitioning" in code or b"python_cpu_callback" in code:
            return None
        return key_of(options, backend, computation, *args, **kwargs)

    compiler._get_cache_key = key_or_none


def lowering_for(capability):
    """A context in which Mosaic GPU lowers for another compute capability than 9.0."""
    return mock.patch.object(mosaic_utils, "_infer_arch", return_value=capability)


def gloo_on_loopback():
    """A context in which a new CPU back end joins other processes over 127.0.0.1, not over the host's own address."""
    extension = xla_bridge._jax
    on_loopback = functools.partial(extension.make_gloo_tcp_collectives, hostname="127.0.0.1")
    return mock.patch.object(extension, "make_gloo_tcp_collectives", on_loopback)
