"""What one run of either module leaves behind."""

import dataclasses
from typing import Literal, NamedTuple

import torch

from interop.parity.check import Evaluation

type End = Literal["input", "output"]


class Site(NamedTuple):
    """The first floating-point array that enters or leaves one call of a layer. `layer` is Flax's path."""

    layer: str
    end: End
    call: int


@dataclasses.dataclass
class Trace:
    """One run, forward and backward.

    Attributes:
      whole: The outputs, and the gradients of the inputs and parameters.
      values: What each site held. PyTorch's are in the order in which they were computed.
      factors: What a probe multiplied the value by, before the rest of the module saw it.
      gradients: Of each value after that. PyTorch's are in the backward pass's order, among the parameters' by name.
    """

    whole: Evaluation = dataclasses.field(default_factory=lambda: Evaluation({}, {}))
    values: dict[Site, torch.Tensor] = dataclasses.field(default_factory=dict)
    factors: dict[Site, float] = dataclasses.field(default_factory=dict)
    gradients: dict[Site | str, torch.Tensor] = dataclasses.field(default_factory=dict)
