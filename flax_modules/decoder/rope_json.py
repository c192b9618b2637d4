"""The RoPE entries of `config.json`, which transformers gathers from several places."""

import numbers
from collections.abc import Mapping
from typing import Any

from flax_modules.decoder.config import FULL, SLIDING, DecoderConfig, require_full_rotation
from pallas_kernels.internal import rope_scaling_keys

_CONTEXT, _LONGEST, _SHARE = "original_max_position_embeddings", "max_position_embeddings", "partial_rotary_factor"


def read(entries: Mapping[str, Any]) -> tuple[Any, dict[str, Any] | None, dict[str, Any]]:
    """The base, the `scaling` of `rope_tables`, and the keys that transformers ignores, with their scheme."""
    given = entries.get("rope_scaling") or entries.get("rope_parameters") or {}
    if not isinstance(given, Mapping) or FULL in given or SLIDING in given:
        raise ValueError(f"The RoPE settings {given!r} must be one object for all layers, with a 'rope_type'.")
    scaling = dict(given)
    theta = scaling.pop("rope_theta", entries.get("rope_theta", DecoderConfig.rope_theta))
    scheme = scaling.pop("rope_type", scaling.pop("type", "default"))
    known = rope_scaling_keys(scheme)
    unused = {key: scaling.pop(key) for key in list(scaling) if key not in known}
    if (share := scaling.pop(_SHARE, entries.get(_SHARE))) not in (None, 1):
        (unused if scheme == "default" else scaling)[_SHARE] = share
    if scheme == "dynamic":
        scaling[_LONGEST] = entries[_LONGEST]
    if scheme in ("llama3", "yarn", "longrope"):
        scaling[_CONTEXT] = entries.get(_CONTEXT) or scaling.get(_CONTEXT) or entries[_LONGEST]
    if scheme in ("yarn", "longrope") and scaling.get("factor") is None:
        lengths = entries[_LONGEST], scaling[_CONTEXT]
        is_known = all(isinstance(length, numbers.Real) and length for length in lengths)
        scaling["factor"] = lengths[0] / lengths[1] if is_known else None
    named = {"rope_type": scheme}
    require_full_rotation(named | scaling)
    return theta, None if scheme == "default" and not scaling else named | scaling, named | unused if unused else {}


def written(scaling: Mapping[str, Any] | None, extras: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that `read` would turn into `scaling`. Ignored keys return too, since vLLM reads some."""
    ours, unused = dict(scaling or {}), extras.get("rope_scaling") or {}
    scheme = ours.get("rope_type", ours.get("type", "default"))
    if unused.get("rope_type") == scheme:
        known = set(rope_scaling_keys(scheme)) - {"rope_type"} - ({_SHARE} if scheme == "default" else set())
        ours = {key: value for key, value in unused.items() if key not in known} | ours
    # transformers prefers the outer entries.
    entries = {_CONTEXT: ours[_CONTEXT]} if _CONTEXT in extras and _CONTEXT in ours else {}
    if _SHARE in extras and scheme != "default":
        entries[_SHARE] = ours.get(_SHARE, 1.0)
    if scheme == "dynamic":
        entries[_LONGEST] = ours.pop(_LONGEST)
    return entries | {"rope_scaling": ours or None}
