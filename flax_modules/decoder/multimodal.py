"""Finds the language model in a checkpoint that also has a vision tower."""

import contextlib
import pathlib
import re
from collections.abc import Mapping
from typing import Any

from flax_modules.checkpoints.files import CONFIG, read_json
from flax_modules.checkpoints.model_folder import Tensor
from flax_modules.decoder.families import FAMILIES, Family

TEXT_TYPES = {family.multimodal_type: kind for kind, family in FAMILIES.items() if family.multimodal_type}
# The outer value of these holds for the whole model.
_OUTER = ("bos_token_id", "eos_token_id", "quantization_config", "transformers_weights")
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_LANGUAGE = re.compile(r"^(model\.)?language_model\.(model\.)?(?P<head>(?=lm_head))?")


def is_multimodal(entries: Mapping[str, Any]) -> bool:
    return entries.get("model_type") in tuple(TEXT_TYPES)


def text_entries(entries: Mapping[str, Any]) -> dict[str, Any]:
    """The `config.json` of the language model alone."""
    kind, text = TEXT_TYPES[entries["model_type"]], entries.get("text_config") or {}
    if not isinstance(text, Mapping):
        raise ValueError(f"text_config={text!r} must be an object.")
    known = f"{FAMILIES[kind].name}ForConditionalGeneration"
    if known not in (architectures := entries.get("architectures") or [known]):
        raise ValueError(f"architectures={architectures!r} is not supported; the decoder reads the text of a {known}.")
    outer = {name: entries[name] for name in _OUTER if entries.get(name) is not None}
    # transformers ties by the outer entry, and this class of it caps no logits.
    outer |= {"tie_word_embeddings": entries.get("tie_word_embeddings", True), "final_logit_softcapping": None}
    return {**text, **outer, "model_type": kind, "architectures": None}


def text_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    def renamed(name: str) -> str:
        return _LANGUAGE.sub(lambda match: "model." if match["head"] is None else "", name)

    return {renamed(name): tensor for name, tensor in tensors.items() if not _VISION.match(name)}


def require_no_vision_tower(folder: pathlib.Path, family: Family) -> None:
    entries = {}
    with contextlib.suppress(OSError, ValueError):  # a new folder, or one that saving reports on
        entries = read_json(folder / CONFIG)
    if entries.get("model_type") == family.multimodal_type:
        raise ValueError(f"{folder} holds a model with a vision tower, which would be lost; save to another folder.")
