"""Describes the GPU that the program being traced will run on."""

import dataclasses

import jax
from jax.extend import backend


@dataclasses.dataclass(frozen=True)
class Gpu:
    capability: tuple[int, int]
    sm_count: int

    @property
    def shared_bytes(self) -> int:
        """The shared memory that one block may have. Every GPU from Ampere on offers the smallest of these."""
        return 1024 * {(8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}.get(self.capability, 99)


# What Mosaic GPU assumes when it lowers without a card.
_H100 = Gpu(capability=(9, 0), sm_count=132)


def current_gpu(*operands: object) -> Gpu | None:
    """The NVIDIA GPU that holds `operands`, or else that of the context mesh or the default device."""
    for operand in operands:
        if isinstance(operand, jax.Array) and not isinstance(operand, jax.core.Tracer):
            return _describe(next(iter(operand.devices())))
    default = _describe(backend.get_default_device())
    meshed = jax.sharding.get_abstract_mesh().abstract_device
    if meshed is None:
        return default
    if meshed.platform != "gpu":
        return None
    if default is None and "NVIDIA" not in meshed.device_kind and meshed.device_kind:
        return None
    return default or dataclasses.replace(_H100, sm_count=meshed.num_cores or _H100.sm_count)


def target_gpu() -> Gpu:
    """The GPU to build a kernel for. Without one, kernels are interpreted or lowered as for an H100."""
    return current_gpu() or _H100


def is_cpu(*operands: jax.Array) -> bool:
    """Whether the context mesh, or else that of `operands` or the default device, is a CPU's."""
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(operand).sharding.mesh for operand in operands)
    meshed = next((mesh.abstract_device for mesh in meshes if mesh.abstract_device), None)
    return (meshed or backend.get_default_device()).platform == "cpu"


def _describe(device: jax.Device) -> Gpu | None:
    # AMD cards report an architecture name such as "gfx942" here.
    major, _, minor = str(getattr(device, "compute_capability", "")).partition(".")
    if device.platform != "gpu" or not major.isdigit():
        return None
    return Gpu(capability=(int(major), int(minor)), sm_count=device.core_count)
