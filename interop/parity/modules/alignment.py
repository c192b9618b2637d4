"""Decides which of Flax's arrays stand for which of PyTorch's, and in what order of axes."""

import collections
import math
from collections.abc import Callable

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
      far: Arrays that differ by more are not the same quantity. Two ports may pass a layer different arguments.
      whole_agrees: The same then goes for outputs: the two draw this layer's boundary in different places.

    Attributes:
      foreign: The sites that were too far apart.
    """

    def __init__(self, ours: Trace, theirs: Trace, far: float, whole_agrees: bool) -> None:
        self._far = {"input": far, "output": far if whole_agrees else math.inf}
        self._our_calls, self._their_calls = (
            collections.Counter((site.layer, site.end) for site in trace.values) for trace in (ours, theirs)
        )
        self._live = {
            site: rows for site in theirs.values if (rows := _live_rows(theirs.gradients.get(site))) is not None
        }
        self._decided: dict[Site, _Reordering | None] = {}
        self.foreign: list[Site] = []

    def __contains__(self, site: object) -> bool:
        return isinstance(site, Site) and self._decided.get(site) is not None

    def decide(self, site: Site, ours: torch.Tensor, theirs: torch.Tensor) -> None:
        if site in self._decided:
            return
        self._decided[site] = None
        if self._our_calls[site[:2]] != self._their_calls[site[:2]] or ours.numel() != theirs.numel():
            return
        candidates = [each for each in _REORDERINGS if ours.ndim > 2 and each(ours).shape == theirs.shape]

        def error(reorder: _Reordering) -> float:
            arranged = reorder(ours).reshape(theirs.shape).to(theirs.device)
            return difference_of("", self.live(site, arranged), self.live(site, theirs), math.inf).error

        best = min([torch.detach, *candidates], key=error)
        if error(best) > self._far[site.end]:
            self.foreign.append(site)
        else:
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

    def scalable_layers(self) -> list[str]:
        """Those whose every output is compared, so that scaling it is the same change to both modules."""
        outputs = [site for site in self._decided if site.end == "output"]
        return sorted({site.layer for site in outputs} - {site.layer for site in outputs if site not in self})


def _live_rows(gradient: torch.Tensor | None) -> torch.Tensor | None:
    if gradient is None or gradient.ndim < 2 or not gradient.any():
        return None
    return gradient.ne(0).any(-1, keepdim=True)
