"""Rearranges a PyTorch parameter as Flax stores it."""

import dataclasses
import itertools
import operator

import torch
from flax import nnx
from torch import nn

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_TRANSPOSED_CONVOLUTIONS = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d


@dataclasses.dataclass(frozen=True)
class Slot:
    """A Flax variable called `name` in the layer `owner`, with its stored shape."""

    owner: nnx.Module | None
    name: str
    shape: tuple[int, ...]

    @property
    def true_shape(self) -> tuple[int, ...]:
        """Without the padding of `flax_modules.Embedding` and `LMHead`."""
        if self.name not in ("embedding", "kernel") or not hasattr(self.owner, "vocab_size_padded"):
            return self.shape
        table = operator.attrgetter("num_embeddings", "features")(self.owner)
        return (*self.shape[:-2], *(table if self.name == "embedding" else table[::-1]))

    @property
    def one_of_stack(self) -> "Slot":
        return dataclasses.replace(self, shape=self.shape[1:])

    def padded(self, value: torch.Tensor) -> torch.Tensor:
        if self.true_shape == self.shape:
            return value
        widths = [(0, stored - true) for stored, true in zip(self.shape, value.shape, strict=True)]
        return nn.functional.pad(value, [width for pair in reversed(widths) for width in pair])


def rearranged(weight: torch.Tensor, name: str, owner: nn.Module, slot: Slot) -> torch.Tensor:
    """`weight`, which `owner` calls `name`, in Flax's order. The caller checks that its shape then fits."""
    shape = slot.true_shape
    if name == slot.name and weight.shape == shape:
        return weight
    if weight.ndim > 2 and isinstance(owner, _CONVOLUTIONS + _TRANSPOSED_CONVOLUTIONS):
        window = tuple(range(2, weight.ndim))
        if isinstance(owner, _TRANSPOSED_CONVOLUTIONS) and not getattr(slot.owner, "transpose_kernel", False):
            return weight.flip(window).permute(*window, 0, 1)
        return weight.permute(*window, 1, 0)
    is_kernel = slot.name.endswith("kernel") or (isinstance(owner, nn.Linear) and slot.name != "embedding")
    # GPT-2's Conv1D is a linear layer in Flax's order.
    if is_kernel and weight.ndim >= 2 and type(owner).__name__ != "Conv1D":
        weight = weight.mT
    return weight.reshape(shape) if _boundaries(weight.shape) <= _boundaries(shape) and _fits(weight, shape) else weight


def _boundaries(shape: tuple[int, ...]) -> set[int]:
    """A reshape that keeps all of these only splits axes, as into heads."""
    return set(itertools.accumulate(shape, operator.mul, initial=1))


def _fits(weight: torch.Tensor, shape: tuple[int, ...]) -> bool:
    return weight.numel() == torch.Size(shape).numel()
