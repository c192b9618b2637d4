"""Brings arrays to the size that a probe asks for."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import torch

from interop.parity.check import is_varied


def factor(size: float, target: float | None) -> float:
    """A power of two, which rounds nothing, that takes a root mean square of `size` close to `target`."""
    if target is None or not 2**-60 < size < 2**60:
        return 1.0
    return 2.0 ** round(math.log2(target / size))


def root_mean_square(tensor: torch.Tensor) -> float:
    return tensor.detach().abs().double().square().mean().sqrt().item() if tensor.numel() else 0.0


def is_activation(path: Any, leaf: Any, wrt: Collection[int] | None) -> bool:
    """Masks and positions may have a floating-point dtype too, but they hold whole numbers."""
    return is_varied(path, leaf, wrt) and (leaf.is_complex() or bool((leaf != leaf.round()).any()))


def scaled_inputs(inputs: Sequence[Any], wrt: Collection[int] | None, target: float) -> tuple[Any, ...]:
    def scaled(path: Any, leaf: Any) -> Any:
        return leaf.detach() * factor(root_mean_square(leaf), target) if is_activation(path, leaf, wrt) else leaf

    return jax.tree.map_with_path(scaled, tuple(inputs))
