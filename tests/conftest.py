import gc
import os
import pathlib
import sys

# Several test processes, and PyTorch, share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The size of XLA's CPU thread pool. An interpreted kernel can block a thread for each of the 8 devices and for each of
# a cluster's 6 warpgroups, and hangs if none is left to work.
os.environ.setdefault("PJRT_NPROC", "16")
# Devices take turns in the interpreter, so the first may wait at a collective past the 40 s after which XLA aborts.
# Under the default scheduler, they may also enter independent loops in different orders, and never meet.
os.environ["XLA_FLAGS"] = (
    "--xla_cpu_collective_call_terminate_timeout_seconds=300 "
    f"--xla_cpu_scheduler_type=CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED {os.environ.get('XLA_FLAGS', '')}"
)
# Most of a test's time goes to compiling. Workers, the processes that tests start and later runs share the results.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(pathlib.Path(__file__).parents[1] / "build/compilation-cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

import jax
import pytest

from pallas_kernels.dispatch import recorded_choices
from tests.support import budget, interpreted_mma, interpreted_registers, jax_internals, kernels

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")
jax_internals.prepare_interpreter()
jax_internals.cache_only_plain_cpu_programs()
interpreted_registers.prepare_interpreter()
interpreted_mma.prepare_interpreter()
# JAX's caches grow to millions of objects, which each collection would walk.
gc.set_threshold(50_000, 20, 100)
# Where the benchmarks have installed FLA, transformers would give it the CPU tensors of our references.
sys.modules["fla"] = None


@pytest.fixture(autouse=True)
def _quick_cpu_compiles(request):
    """On a CPU, compiling takes far longer than running these small programs."""
    unoptimised = not kernels.on_gpu() and not request.node.get_closest_marker("lowering")
    jax.config.update("jax_disable_most_optimizations", unoptimised)


@pytest.fixture(autouse=True, scope="module")
def _few_memory_maps():
    """Each compiled CPU program holds dozens of maps while JAX caches it, and Linux allows a process 65530."""
    yield
    maps = pathlib.Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 20_000:
        jax.clear_caches()
        gc.collect()


def pytest_addoption(parser):
    parser.addoption("--skip-exhaustive", action="store_true", help="leave out the tests marked exhaustive")
    parser.addoption("--sweep-minutes", type=float, help="run only the exhaustive tests that fit into this time")
    parser.addoption("--changed-since", default="main", help="with --sweep-minutes: the branch to compare with")


def pytest_configure(config):
    if (minutes := config.getoption("--sweep-minutes")) is not None:
        config.pluginmanager.register(budget.Budget(minutes, config.getoption("--changed-since")))


def pytest_collection_modifyitems(config, items):
    if config.getoption("--skip-exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("exhaustive")])
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not kernels.on_gpu():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("cpu") and kernels.on_gpu():
        pytest.skip("runs with JAX_PLATFORMS=cpu")


@pytest.fixture
def mosaic():
    """Makes implementation="mosaic" runnable for the length of a test."""
    with kernels.running_kernels():
        yield "mosaic"


@pytest.fixture(params=["xla", "mosaic"])
def implementation(request):
    if request.param != "xla":
        request.getfixturevalue("mosaic")
    return request.param


@pytest.fixture
def choices():
    """A function that lists the (op, implementation) pairs that dispatch has chosen in this test."""
    with recorded_choices() as recorded:
        yield lambda: [(choice.op, choice.implementation) for choice in recorded]
