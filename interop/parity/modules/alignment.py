"""Decides which of Flax's arrays stand for which of PyTorch's, and in what order of axes."""

import collections
import math
from collections.abc import Callable, Collection

import torch

from interop.parity.check import difference_of
from interop.parity.modules.trace import Site, Trace

type _Reordering = Callable[[torch.Tensor], torch.Tensor]

_REORDERINGS: tuple[_Reordering, ...] = (
    lambda x: x.movedim(-1, 1),  # channels
    lambda x: x.transpose(1, 2),  # heads
    lambda x: x.transpose(0, 1),  # time before the batch
)


class Alignment:
    """Each site is decided when PyTorch first reaches it, and so on a value that no earlier fault has touched.

    Args:
      ours: Flax's run on the given inputs.
      theirs: PyTorch's, left to itself.
      far: The relative error beyond which two arrays may be different quantities. Such inputs are not compared, since
        two ports may pass a layer different arguments.
      excused: The layers whose outputs are not compared either then, as the two may end them in different places.

    Attributes:
      distant: The sites that were further apart than `far`.
      proportional: Those of them that differ only by a factor, as when one side scales its embeddings inside the layer.
    """

    def __init__(self, ours: Trace, theirs: Trace, far: float, excused: Collection[str]) -> None:
        self.far, self.excused = far, excused
        self.distant: list[Site] = []
        self.proportional: set[Site] = set()
        self._our_calls, self._their_calls = (
            collections.Counter((site.layer, site.end) for site in trace.values) for trace in (ours, theirs)
        )
        self._live = {site: _live_rows(theirs.gradients.get(site)) for site in theirs.values}
        self._decided: dict[Site, _Reordering | None] = {}

    def decide(self, site: Site, ours: torch.Tensor, theirs: torch.Tensor) -> None:
        if site in self._decided:
            return
        self._decided[site] = None
        if self._our_calls[site[:2]] != self._their_calls[site[:2]] or ours.numel() != theirs.numel():
            return
        orders = [torch.detach, *(each for each in _REORDERINGS if ours.ndim > 2 and each(ours).shape == theirs.shape)]
        candidates = {each: self.live(site, each(ours).reshape(theirs.shape).to(theirs.device)) for each in orders}
        theirs = self.live(site, theirs)
        best = min(candidates, key=lambda each: distance(candidates[each], theirs))
        if distance(candidates[best], theirs) > self.far:
            self.distant.append(site)
            if any(distance(_direction(each), _direction(theirs)) <= self.far for each in candidates.values()):
                self.proportional.add(site)
            if site.end == "input" or site.layer in self.excused:
                return
        self._decided[site] = best

    def arranged(self, site: Site, ours: torch.Tensor | None, theirs: torch.Tensor) -> torch.Tensor | None:
        """`ours` in the shape of `theirs` and on its device, or None if they are not to be compared."""
        reorder = self._decided.get(site)
        if reorder is None or ours is None or ours.numel() != theirs.numel():
            return None
        return reorder(ours).reshape(theirs.shape).to(theirs.device)

    def live(self, site: Site, value: torch.Tensor) -> torch.Tensor:
        """`value` with zeros in the rows on which no result depends, such as those of padding."""
        rows = self._live.get(site)
        return value if rows is None or rows.shape[:-1] != value.shape[:-1] else value.where(rows, 0)

    def scalable_layers(self) -> set[str]:
        """Those for which scaling every output is the same change to both modules."""
        outputs = {site: order for site, order in self._decided.items() if site.end == "output"}
        unlike = {site.layer for site, order in outputs.items() if order is None and site not in self.proportional}
        return {site.layer for site in outputs} - unlike


def distance(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return difference_of("", ours, theirs, math.inf).error


def _direction(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() / tensor.double().norm()


def _live_rows(gradient: torch.Tensor | None) -> torch.Tensor | None:
    if gradient is None or gradient.ndim < 2 or not gradient.any():
        return None
    return gradient.ne(0).any(-1, keepdim=True)
