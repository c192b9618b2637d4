"""The output of a model whose loss was fused. This module needs transformers, so it is imported late."""

import inspect
import warnings
from typing import Any

from transformers.modeling_outputs import CausalLMOutputWithPast, ModelOutput, MoeCausalLMOutputWithPast

_ADVICE = "The logits were never computed, because the loss was fused. Pass skip_logits=False to the model to get them."
# These visit every field of an output, to copy, print or hook it.
_FIELD_WALKERS = ("dataclasses", "torch.", "transformers.modeling_outputs", "transformers.utils.")


class _WithoutLogits(ModelOutput):
    """`logits` is None, as on any output that lacks a field, and whoever reads it is told how to get them."""

    @property
    def logits(self) -> Any:
        logits, frame = vars(self).get("logits"), inspect.currentframe()
        reader = frame.f_back.f_globals.get("__name__", "") if frame and frame.f_back else ""
        if logits is None and not reader.startswith(_FIELD_WALKERS):
            warnings.warn(_ADVICE, stacklevel=2)
        return logits

    @logits.setter
    def logits(self, value: Any) -> None:
        self.__dict__["logits"] = value

    def __getitem__(self, key: Any) -> Any:
        if key == "logits" and key not in self:
            raise KeyError(_ADVICE)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        if key == "logits" and key not in self:
            warnings.warn(_ADVICE, stacklevel=2)
        return super().get(key, default)


class OutputWithoutLogits(_WithoutLogits, CausalLMOutputWithPast):
    pass


class MoeOutputWithoutLogits(_WithoutLogits, MoeCausalLMOutputWithPast):
    pass
