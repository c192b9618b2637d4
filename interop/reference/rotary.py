"""Rotary embedding, as multiplication by complex numbers."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from interop.reference.precision import widened


def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    head_axis: int = -2,
    rotary_dim: int | None = None,
    interleaved: bool = False,
) -> Tensor:
    width = min(cos.shape[-1], x.shape[-1]) if rotary_dim is None else rotary_dim
    values = widened(x).movedim(head_axis, -2)
    turns = torch.complex(cos.detach().to(values.dtype), sin.detach().to(values.dtype))
    turns = turns.movedim(head_axis, -2) if turns.ndim == x.ndim else turns.unsqueeze(-2)
    turns = turns[..., : values.shape[-3], :, : width // 2]
    if interleaved:
        pairs = torch.complex(values[..., 0:width:2], values[..., 1:width:2])
        rotated = torch.view_as_real(pairs * turns).flatten(-2)
    else:
        pairs = torch.complex(values[..., : width // 2], values[..., width // 2 : width])
        rotated = torch.view_as_real(pairs * turns).transpose(-1, -2).flatten(-2)
    return torch.cat([rotated, values[..., width:]], -1).movedim(-2, head_axis).to(x.dtype)


def apply_rotary_pos_emb(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, unsqueeze_dim: int = 1, **options: Any
) -> tuple[Tensor, Tensor]:
    return rope(q, cos, sin, head_axis=unsqueeze_dim, **options), rope(k, cos, sin, head_axis=unsqueeze_dim, **options)


def rope_tables(
    positions: Tensor, rotary_dim: int, *, theta: float = 10000.0, scaling: Mapping[str, Any] | None = None
) -> tuple[Tensor, Tensor]:
    scaling = scaling or {"rope_type": "default"}
    scheme = _SCHEMES[scaling.get("rope_type", scaling.get("type"))]
    frequencies = torch.tensor([theta ** (-i / rotary_dim) for i in range(0, rotary_dim, 2)], dtype=torch.float64)
    length = int(positions.max()) + 1 if positions.numel() else 0
    frequencies, magnitude = scheme(frequencies, theta, {**scaling, "length": length})
    angles = positions.double().unsqueeze(-1) * frequencies.repeat(2).to(positions.device)
    return (magnitude * angles.cos()).float(), (magnitude * angles.sin()).float()


def _llama3(frequencies: Tensor, theta: float, scaling: Mapping[str, Any]) -> tuple[Tensor, float]:
    cycles = scaling["original_max_position_embeddings"] * frequencies / math.tau
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    return torch.lerp(frequencies / scaling["factor"], frequencies, ((cycles - low) / (high - low)).clamp(0, 1)), 1.0


def _yarn(frequencies: Tensor, theta: float, scaling: Mapping[str, Any]) -> tuple[Tensor, float]:
    count, factor = len(frequencies), scaling["factor"]
    first, last = (
        count * math.log(scaling["original_max_position_embeddings"] / (math.tau * cycles)) / math.log(theta)
        for cycles in (scaling.get("beta_fast") or 32, scaling.get("beta_slow") or 1)
    )
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * count - 1)
    ramp = ((torch.arange(count, dtype=torch.float64) - first) / (last - first or 1e-3)).clamp(0, 1)
    weights = scaling.get("mscale"), scaling.get("mscale_all_dim")
    above, below = (1 + 0.1 * (w or 0) * math.log(max(factor, 1)) for w in (weights if all(weights) else (1, 0)))
    return torch.lerp(frequencies, frequencies / factor, ramp), scaling.get("attention_factor") or above / below


def _dynamic(frequencies: Tensor, theta: float, scaling: Mapping[str, Any]) -> tuple[Tensor, float]:
    width, factor = 2 * len(frequencies), scaling["factor"]
    stretch = factor * max(scaling["length"] / scaling["max_position_embeddings"], 1) - (factor - 1)
    base = theta * stretch ** (width / max(width - 2, 1))
    return base ** -(torch.arange(0, width, 2, dtype=torch.float64) / width), 1.0


def _longrope(frequencies: Tensor, theta: float, scaling: Mapping[str, Any]) -> tuple[Tensor, float]:
    context = scaling["original_max_position_embeddings"]
    factors = frequencies.new_tensor(scaling["long_factor" if scaling["length"] > context else "short_factor"])
    magnitude = scaling.get("attention_factor") or math.sqrt(1 + math.log(max(scaling["factor"], 1), context))
    return frequencies / factors, magnitude


def _proportional(frequencies: Tensor, theta: float, scaling: Mapping[str, Any]) -> tuple[Tensor, float]:
    turning = torch.arange(len(frequencies)) < int(scaling.get("partial_rotary_factor", 1) * len(frequencies))
    return frequencies * turning / scaling.get("factor", 1), 1.0


_SCHEMES: dict[str, Any] = {
    "default": lambda frequencies, theta, scaling: (frequencies, 1.0),
    "linear": lambda frequencies, theta, scaling: (frequencies / scaling["factor"], 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
    "dynamic": _dynamic,
    "longrope": _longrope,
    "proportional": _proportional,
}
