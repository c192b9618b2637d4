"""The cosine and sine tables of rotary embedding, with the context-extension schemes of transformers."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels import dispatch
from pallas_kernels.dispatch import Implementation
from pallas_kernels.ops import checks

_CONTEXT, _LONGEST = "original_max_position_embeddings", "max_position_embeddings"
_REQUIRED_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _CONTEXT),
    "yarn": ("factor", _CONTEXT),
    "dynamic": ("factor", _LONGEST),
    "longrope": ("factor", _CONTEXT),
    "proportional": (),
}
_FURTHER_KEYS = {
    "yarn": ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    "longrope": ("short_factor", "long_factor", "attention_factor"),
    "proportional": ("factor",),
}
# Configurations carry these whatever their scheme.
_OTHER_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor", _LONGEST, _CONTEXT)


@jax.named_scope("rope_tables")
def rope_tables(
    positions: ArrayLike,
    rotary_dim: int,
    *,
    theta: float = 10000.0,
    scaling: Mapping[str, Any] | None = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Float32 `(cos, sin)` of shape `[*positions.shape, rotary_dim]`, holding each angle twice as transformers does.

    Args:
      positions: Integer or float32 positions in any order, such as `[sequence]` or, for packed sequences,
        `[batch, sequence]`.
      rotary_dim: How many features of each head rotate.
      theta: The base of the frequencies.
      scaling: A transformers `rope_scaling` or `rope_parameters` dict whose "rope_type" is "default", "linear",
        "llama3", "yarn", "proportional", "dynamic" or "longrope". The last two depend on the largest position.
      implementation: None or "xla". The tables are small, and have no kernel.
    """
    positions = jnp.asarray(positions)
    if not jnp.issubdtype(positions.dtype, jnp.integer) and positions.dtype not in (jnp.float32, jnp.float64):
        raise TypeError(f"positions has dtype {positions.dtype}, too coarse to count in; pass integers or float32.")
    if not isinstance(rotary_dim, numbers.Integral) or rotary_dim < 0 or rotary_dim % 2:
        raise ValueError(f"rotary_dim={rotary_dim!r} must be an even integer, 0 or more.")
    _require_positive("theta", theta)
    reason = "the tables are too small to gain from a kernel"
    dispatch.choose("rope_tables", implementation, positions, obstacle=reason, xla_wins=reason)
    positions = positions.astype(jnp.float32)
    frequencies, magnitude = _scaled_frequencies(int(rotary_dim), float(theta), scaling, positions)
    twice = jnp.asarray(np.tile(frequencies, 2)) if isinstance(frequencies, np.ndarray) else jnp.tile(frequencies, 2)
    angles = positions[..., None] * lax.broadcast_to_rank(twice.astype(jnp.float32), positions.ndim + 1)
    return jnp.cos(angles) * magnitude, jnp.sin(angles) * magnitude


def scaling_keys(scheme: Any) -> tuple[str, ...]:
    """The keys that `scaling` may hold under this scheme."""
    checks.require_choice("scaling['rope_type']", scheme, _REQUIRED_KEYS)
    return tuple(dict.fromkeys((*_REQUIRED_KEYS[scheme], *_FURTHER_KEYS.get(scheme, ()), *_OTHER_KEYS)))


def _scaled_frequencies(
    rotary_dim: int, theta: float, scaling: Mapping[str, Any] | None, positions: jax.Array
) -> tuple[np.ndarray | jax.Array, float]:
    """Radians per position for each pair, and the factor on both tables."""
    pairs = np.arange(rotary_dim // 2)
    frequencies = theta ** -(2 * pairs / max(rotary_dim, 1))
    scheme = "default" if scaling is None else _checked_scheme(scaling, theta)
    if scaling is None or scheme == "default":
        return frequencies, 1.0
    if scheme == "proportional":
        share, factor = scaling.get("partial_rotary_factor", 1), scaling.get("factor", 1)
        _require_positive("scaling['factor']", factor)
        if not isinstance(share, numbers.Real) or not 0 <= float(share) <= 1:
            raise ValueError(f"scaling['partial_rotary_factor']={share!r} must be a number from 0 to 1.")
        return frequencies * (pairs < float(share) * rotary_dim // 2) / factor, 1.0
    if scheme == "dynamic":
        # Past the trained length the base grows, so that the slowest pair is slowed by `stretch`.
        stretch = 1 + scaling["factor"] * jnp.maximum(_length(positions) / scaling[_LONGEST] - 1, 0)
        exponents = -pairs / max(len(pairs) - 1, 1)
        return frequencies.astype(np.float32) * stretch[None] ** exponents.astype(np.float32), 1.0
    if scheme == "longrope":
        short, long = (frequencies / _per_pair(scaling, key, len(pairs)) for key in ("short_factor", "long_factor"))
        is_long = _length(positions)[None] > scaling[_CONTEXT]
        return jnp.where(is_long, long.astype(np.float32), short.astype(np.float32)), _longrope_magnitude(scaling)
    # Each of the others slows some share of every frequency down by the factor.
    slowed, magnitude = np.ones_like(frequencies), 1.0
    if scheme == "llama3":
        turns = frequencies * scaling[_CONTEXT] / (2 * math.pi)
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        slowed = np.clip((high - turns) / (high - low), 0, 1) if high > low else (turns < low).astype(float)
    elif scheme == "yarn":
        slowed, magnitude = _yarn_ramp(rotary_dim, theta, scaling), _yarn_magnitude(scaling)
    return frequencies * (1 - slowed + slowed / scaling["factor"]), magnitude


def _length(positions: jax.Array) -> jax.Array:
    return lax.stop_gradient(positions).max(initial=0) + 1


def _per_pair(scaling: Mapping[str, Any], key: str, count: int) -> np.ndarray:
    factors: Any = scaling.get(key)
    if np.shape(factors) != (count,):
        raise ValueError(f"scaling[{key!r}]={factors!r} must be a list of {count} numbers, one for each pair.")
    for index, factor in enumerate(factors):
        _require_positive(f"scaling[{key!r}][{index}]", factor)
    return np.array(factors, float)


def _longrope_magnitude(scaling: Mapping[str, Any]) -> float:
    if scaling.get("attention_factor") is not None:
        return float(scaling["attention_factor"])
    return math.sqrt(1 + math.log(max(scaling["factor"], 1), max(scaling[_CONTEXT], 2)))


def _yarn_ramp(rotary_dim: int, theta: float, scaling: Mapping[str, Any]) -> np.ndarray:
    def pair_that_makes(turns: float) -> float:
        return rotary_dim / 2 * math.log(scaling[_CONTEXT] / (2 * math.pi * turns), theta)

    start, end = pair_that_makes(scaling.get("beta_fast") or 32), pair_that_makes(scaling.get("beta_slow") or 1)
    if scaling.get("truncate", True):
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, rotary_dim - 1)
    return np.clip((np.arange(rotary_dim // 2) - start) / (end - start or 1e-3), 0, 1)


def _yarn_magnitude(scaling: Mapping[str, Any]) -> float:
    if scaling.get("attention_factor") is not None:
        return float(scaling["attention_factor"])
    growth = 0.1 * math.log(max(scaling["factor"], 1))
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        return (1 + growth * scaling["mscale"]) / (1 + growth * scaling["mscale_all_dim"])
    return 1 + growth


def _checked_scheme(scaling: Mapping[str, Any], theta: float) -> str:
    if not isinstance(scaling, Mapping):
        raise TypeError(f"scaling={scaling!r} must be a dict such as {{'rope_type': 'linear', 'factor': 2.0}}.")
    scheme = scaling.get("rope_type", scaling.get("type"))
    known = scaling_keys(scheme)
    for key in _REQUIRED_KEYS[scheme]:
        _require_positive(f"scaling[{key!r}]", scaling.get(key))
    if unknown := [key for key in scaling if key not in known]:
        raise ValueError(f"scaling holds {unknown}, which {scheme!r} scaling does not use; it takes {list(known)}.")
    if scaling.get("rope_theta") not in (None, theta):
        raise ValueError(f"scaling['rope_theta']={scaling['rope_theta']!r} but {theta=}; pass that value as theta.")
    if scheme == "llama3" and scaling["high_freq_factor"] < scaling["low_freq_factor"]:
        raise ValueError(f"scaling={scaling!r} has high_freq_factor below low_freq_factor; swap them.")
    if scheme == "yarn" and theta == 1:
        raise ValueError("theta=1 gives every pair one frequency, which 'yarn' cannot rank; pass the model's base.")
    return scheme


def _require_positive(name: str, value: object) -> None:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name}={value!r} must be a positive Python number.")
