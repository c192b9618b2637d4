"""Compiles programs for a GPU that is not there, and reads what ptxas says of their kernels."""

import ctypes
import dataclasses
import importlib.util
import os
import pathlib
import re
import tempfile
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

from tests.support import jax_internals

HOPPER = (9, 0)

_TARGET = """platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} runtime_version {{ major: 13 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 2
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  l2_cache_size: 50000000 memory_bandwidth: 3000000000000 device_memory_size: 80000000000 }}"""


@dataclasses.dataclass(frozen=True)
class Build:
    executable: jax.stages.Compiled
    ptxas_reports: list[str]

    @property
    def scratch_mib(self):
        return self.executable.memory_analysis().temp_size_in_bytes / 2**20

    def assert_kernels_are_healthy(self, spill_bytes=64):
        assert self.ptxas_reports, "no kernel was compiled"
        for report in self.ptxas_reports:
            assert "serialized" not in report, report
            assert all(int(size) <= spill_bytes for size in re.findall(r"(\d+) bytes spill stores", report)), report


def absent_gpus(count=1, capability=HOPPER):
    major, minor = capability
    extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    target = _TARGET.format(major=major, minor=minor, extension=extension)
    return np.array(
        topologies.get_topology_desc(platform="cuda", target_config=target, topology=f"1x1x{count}").devices
    )


def compile_offline(fn, *shapes, capability=HOPPER, dump_to=None, **jit_options):
    """Compiles `fn` for one absent GPU, or for the mesh of `absent_gpus` that the shapes are sharded over.

    `dump_to` names a folder in which to keep the PTX and SASS, which takes half as long again.
    """
    jax_internals.cache_only_plain_cpu_programs()
    single = jax.NamedSharding(jax.sharding.Mesh(absent_gpus(1, capability), ("device",)), jax.P())
    shapes = jax.tree.map(lambda shape: shape if shape.sharding else shape.update(sharding=single), shapes)
    dump = {"MOSAIC_GPU_DUMP_TO": str(dump_to)} if dump_to else {"MOSAIC_GPU_DUMP_PTXAS": "1"}
    with mock.patch.dict(os.environ, dump | _wheel_toolkit()), jax_internals.lowering_for(capability):
        # A fresh function, since JAX's caches do not know the capability.
        executable, printed = _with_stdout(jax.jit(lambda *args: fn(*args), **jit_options).lower(*shapes).compile)
    reports = [path.read_text() for path in pathlib.Path(dump_to).glob("*.ptxas")] if dump_to else printed.split("\n\n")
    return Build(executable, [report for report in reports if "ptxas" in report])


def _with_stdout(call):
    """The result of `call`, and what it printed, from C++ too."""
    with tempfile.TemporaryFile("w+") as capture:
        original = os.dup(1)
        os.dup2(capture.fileno(), 1)
        try:
            result = call()
            ctypes.CDLL(None).fflush(None)
        finally:
            os.dup2(original, 1)
            os.close(original)
        capture.seek(0)
        return result, capture.read()


def _wheel_toolkit():
    """Makes the ptxas of the nvidia-cuda-nvcc wheel win over a system one."""
    (root,) = importlib.util.find_spec("nvidia.cu13").submodule_search_locations
    return {"CUDA_ROOT": root, "CUDA_HOME": root, "PATH": f"{root}/bin{os.pathsep}{os.environ['PATH']}"}
