"""Moves arrays between PyTorch and JAX through DLPack, sharing memory where the layout allows."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from interop.bridge import lifetime

# XLA assumes aligned arguments. On a GPU it accepts a misaligned one and fails in the first computation.
_ALIGNMENT = 64
_DLPACK_DEVICE_TYPES = {"cpu": 1, "cuda": 2}
_DLPACK_DEFAULT_STREAM = 1

_DTYPE_NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
)
JAX_DTYPES = {getattr(torch, name): jnp.dtype(name) for name in _DTYPE_NAMES if hasattr(torch, name)}
_TORCH_DTYPES = {theirs: ours for ours, theirs in JAX_DTYPES.items()}
_NARROWED = {torch.int64: torch.int32, torch.uint64: torch.uint32}


def to_jax(tensor: Any, *, copy: bool | None = None) -> Any:
    """A tensor, or every tensor in a pytree, as a JAX array on the same device. Other leaves are left as they are.

    JAX's work on the result waits for what is queued on PyTorch's current stream. No gradient flows back; for that,
    see `torch_function`.

    Args:
      tensor: A CPU or CUDA tensor, or a pytree that holds some.
      copy: None shares memory where the layout allows and copies otherwise. False raises instead of copying. True
        always copies: use it if the tensor will be written to while JAX needs the array, or to donate the array.

    Raises:
      ValueError: `copy=False` cannot be met, or 64-bit integers do not fit in the 32 bits that JAX is set to use.
    """
    _check_copy(copy)

    def convert(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        shared = shareable(leaf, f"tensor{jax.tree_util.keystr(path)}", copy)
        stream = current_stream(shared.device)
        (array,) = import_tensors([shared], stream)
        if stream is not None and array.size:
            # XLA will not write to a buffer that is exported, so donating the array cannot overwrite the tensor.
            guard = _capsule(array, stream) if shared.data_ptr() == leaf.data_ptr() else None
            lifetime.lend_to_jax((shared, guard), array, jax_device(shared.device))
        return array

    return jax.tree.map_with_path(convert, tensor)


def to_torch(array: Any, *, copy: bool | None = None) -> Any:
    """A JAX array, or every one in a pytree, as a tensor on the same device. Other leaves are left as they are.

    PyTorch's current stream waits for the array. A sharded array is gathered on the first of its devices.

    Args:
      array: A JAX array, or a pytree that holds some.
      copy: None shares memory unless the array must be gathered. False raises instead of copying. True always
        copies: use it if the tensor will be written to while JAX needs the array.
    """
    _check_copy(copy)

    def convert(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array):
            return leaf
        whole = _on_one_device(leaf, f"array{jax.tree_util.keystr(path)}", copy)
        (device,) = whole.devices()
        target = torch.device("cpu") if device.platform == "cpu" else torch.device("cuda", device.local_hardware_id)
        tensor = export_array(whole, target, current_stream(target))
        return tensor.clone() if copy else tensor

    return jax.tree.map_with_path(convert, array)


def current_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


@functools.cache
def jax_device(device: torch.device) -> jax.Device:
    try:
        candidates = jax.local_devices(backend=device.type)
    except RuntimeError:
        candidates = []
    for candidate in candidates:
        if device.type == "cpu" or candidate.local_hardware_id == device.index:
            return candidate
    install = "Install the `cuda` extra, and leave" if device.type == "cuda" else "Leave"
    raise ValueError(f"JAX cannot use the tensor's device, {device}. {install} JAX_PLATFORMS unset.")


def shareable(tensor: torch.Tensor, name: str, copy: bool | None = None) -> torch.Tensor:
    """The values of `tensor` in memory that JAX can use as it is: the same memory if possible."""
    _check_tensor(tensor, name)
    tensor = tensor.detach()
    narrow = tensor.dtype in _NARROWED and not jax.config.jax_enable_x64
    obstacle = f"JAX is in 32-bit mode and the dtype is {tensor.dtype}" if narrow else _layout_obstacle(tensor)
    if obstacle and copy is False and tensor.numel():
        raise ValueError(f"{name} cannot be shared with JAX, because {obstacle}. Pass copy=None to allow a copy.")
    if narrow:
        _check_range(tensor, name)
    if obstacle or copy:
        dtype = _NARROWED[tensor.dtype] if narrow else tensor.dtype
        return torch.empty(tensor.shape, dtype=dtype, device=tensor.device).copy_(tensor)
    # An axis of length 1 may carry any stride, which JAX would take for another layout and compile for again.
    return tensor.view(-1).view(tensor.shape) if 1 in tensor.shape and tensor.is_contiguous() else tensor


def import_tensors(tensors: Sequence[torch.Tensor], stream: torch.cuda.Stream | None) -> list[jax.Array]:
    """Views of `shareable` tensors on one device, which become ready when `stream` reaches this point."""
    device = jax_device(tensors[0].device)
    ready = None if stream is None else stream.record_event()
    return [
        jax.dlpack.from_dlpack(_Offer(tensor, ready), copy=False)
        if tensor.numel()
        else jax.device_put(np.empty(tensor.shape, JAX_DTYPES[tensor.dtype]), device)
        for tensor in tensors
    ]


def export_array(array: jax.Array, device: torch.device, stream: torch.cuda.Stream | None) -> torch.Tensor:
    """A view of an array that lies on `device`. `stream` waits for it; on the CPU, the caller does."""
    if not array.size:
        return torch.empty(array.shape, dtype=_TORCH_DTYPES[array.dtype], device=device)
    if stream is None:
        return torch.from_dlpack(array.block_until_ready().__dlpack__())
    tensor = torch.from_dlpack(_capsule(array, stream))
    lifetime.lend_to_torch(array, tensor, stream)
    return tensor


def _capsule(array: jax.Array, stream: torch.cuda.Stream) -> Any:
    return array.__dlpack__(stream=stream.cuda_stream or _DLPACK_DEFAULT_STREAM)  # type: ignore[call-arg]


def check_exportable(array: jax.Array, name: str) -> None:
    if array.dtype not in _TORCH_DTYPES:
        is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
        remedy = "pass it through jax.random.key_data" if is_key else "cast it to a wider dtype"
        raise TypeError(f"{name} has dtype {array.dtype}, which PyTorch cannot hold; {remedy}.")


@dataclasses.dataclass
class _Offer:
    """Stands in for `Tensor.__dlpack__`, which refuses any GPU but the current one and calls pinned memory CUDA's."""

    tensor: torch.Tensor
    ready: torch.cuda.Event | None

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_DEVICE_TYPES[self.tensor.device.type], self.tensor.device.index or 0

    def __dlpack__(self, *, stream: int | None = None, **_: Any) -> Any:
        if self.ready is not None:
            if stream is None:
                self.ready.synchronize()
            else:
                self.ready.wait(_external_stream(stream, self.tensor.device))
        return lifetime.capsule_for_jax(self.tensor)


_external_stream = functools.cache(torch.cuda.ExternalStream)


def _check_copy(copy: object) -> None:
    if copy is not None and not isinstance(copy, bool):
        raise TypeError(f"copy={copy!r} is unknown; pass True, False or None.")


def holds_own_values(tensor: torch.Tensor) -> bool:
    """False for subclasses such as DTensor and quantised weights, whose memory is not their values."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _check_tensor(tensor: torch.Tensor, name: str) -> None:
    if not holds_own_values(tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; pass a plain tensor, such as DTensor.full_tensor().")
    if tensor.is_nested:
        raise TypeError(f"{name} is a nested tensor; call to_padded_tensor() first.")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} has layout {tensor.layout}; call to_dense() first.")
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ValueError(f"{name} is on the device {tensor.device}; move it to the CPU or a CUDA device.")
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError(f"The memory of {name} has been freed, as FSDP does between uses; gather it first.")
    if tensor.dtype not in JAX_DTYPES:
        raise TypeError(f"{name} has dtype {tensor.dtype}, which JAX cannot hold; cast it, or view it as uint8.")
    if tensor.dtype in (torch.float64, torch.complex128) and not jax.config.jax_enable_x64:
        raise TypeError(
            f"{name} has dtype {tensor.dtype}, which JAX would round to single precision; "
            "cast it yourself, or turn on jax_enable_x64."
        )


def _layout_obstacle(tensor: torch.Tensor) -> str | None:
    # Autograd gives zeros at the null address as the gradient of some ops, such as `torch.sgn`.
    if tensor.numel() and tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize:
        return "its zeros are not stored"
    if tensor.is_neg() or tensor.is_conj():
        return "it is a negated or conjugated view"
    if tensor.data_ptr() % _ALIGNMENT:
        return f"its address is not a multiple of {_ALIGNMENT} bytes"
    if not tensor.is_contiguous():
        outermost_first = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        if not tensor.permute(outermost_first).is_contiguous():
            return f"its strides {tensor.stride()} skip or repeat elements of the shape {tuple(tensor.shape)}"
    return None


def _check_range(tensor: torch.Tensor, name: str) -> None:
    if not tensor.numel():
        return
    limits = torch.iinfo(_NARROWED[tensor.dtype])
    # PyTorch cannot reduce uint64. Viewed as int64, its upper half is negative, and so out of range as well.
    for value in torch.stack(tensor.resolve_neg().view(torch.int64).aminmax()).tolist():
        if not limits.min <= value <= limits.max:
            shown = value % 2**64 if tensor.dtype == torch.uint64 else value
            raise ValueError(f"{name} holds {shown}, which does not fit in {limits.dtype}; turn on jax_enable_x64.")


def _on_one_device(array: jax.Array, name: str, copy: bool | None) -> jax.Array:
    """The whole of `array` in the memory of one CPU or CUDA device."""
    if isinstance(array, jax.core.Tracer):
        raise TypeError(f"{name} is being traced and has no values yet; call to_torch outside jit, grad and vmap.")
    check_exportable(array, name)
    if array.is_fully_replicated:
        array = array.addressable_data(0)
    elif not array.is_fully_addressable:
        raise ValueError(
            f"{name} is sharded over several processes; replicate it first, with "
            "jax.device_put(array, NamedSharding(mesh, PartitionSpec())), or convert its addressable_shards."
        )
    first = min(array.devices(), key=lambda device: device.id)
    reachable = first.platform == "cpu" or (first.platform == "gpu" and array.sharding.memory_kind == "device")
    if reachable and len(array.devices()) == 1:
        return array
    if copy is False:
        place = f"sharded over {len(array.devices())} devices" if reachable else "in memory that PyTorch cannot use"
        raise ValueError(f"{name} is {place}. Pass copy=None to allow a copy.")
    if reachable:
        return jax.device_put(array, first)
    return jax.device_put(np.array(array), jax_device(torch.device("cpu")))
