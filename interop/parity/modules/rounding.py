"""Tells faults from rounding, by measuring how far rounding moves PyTorch's own results."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping

import torch

from interop.parity.check import ELEMENT_SLACK, Difference, difference_of, is_inexact

# A kink or a choice of expert that JAX's rounding tips over is not tipped by every draw.
_DRAWS = 8
_MARGIN = 4
# A result that moves by this share of itself is nothing but rounding, as is the gradient of a key's bias. How large it
# is then depends on the order of the sums.
_PURE_NOISE, _PURE_NOISE_MARGIN = 0.5, 64


class Jitter:
    """Changes each element by about one rounding."""

    def __init__(self, epsilon: float, seed: int) -> None:
        self._epsilon, self._generator = epsilon, torch.Generator().manual_seed(seed)

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        steps = torch.empty(tensor.shape).uniform_(-self._epsilon, self._epsilon, generator=self._generator)
        tensor = tensor.detach()
        moved = (tensor + tensor * steps.to(tensor.device)).to(tensor.dtype)
        return torch.where(moved.isfinite(), moved, tensor)


@dataclasses.dataclass(frozen=True)
class Precision:
    """The least tolerance, and the spacing of the coarsest dtype."""

    tolerance: float
    epsilon: float

    def judge[Key: Hashable](
        self,
        ours: Mapping[Key, torch.Tensor],
        theirs: Mapping[Key, torch.Tensor],
        again: Callable[[Jitter], Mapping[Key, torch.Tensor]],
        name: Callable[[Key], str],
        floors: Mapping[Key, float] | None = None,
    ) -> dict[Key, Difference]:
        """Compares what `ours` has. `again` repeats `theirs` under jitter, and `floors` raise some tolerances."""
        found = {
            key: difference_of(name(key), ours[key], theirs[key], max(self.tolerance, (floors or {}).get(key, 0.0)))
            for key in ours
        }
        for draw in range(_DRAWS):
            doubted = [key for key, each in found.items() if each.fault and each.error < math.inf]
            if not (doubted := [key for key in doubted if is_inexact(theirs[key])]):
                break
            jittered = again(Jitter(self.epsilon, draw))
            for key in doubted:
                allowed = _allowance(ours[key], theirs[key], jittered.get(key, theirs[key]))
                if allowed > found[key].tolerance:
                    found[key] = difference_of(name(key), ours[key], theirs[key], allowed)
        return found


def _allowance(ours: torch.Tensor, exact: torch.Tensor, jittered: torch.Tensor) -> float:
    """The tolerance under which a few times this change would pass, in the norm and in each element."""
    change = difference_of("", jittered, exact, math.inf).error
    if change == math.inf:
        return 0.0
    gaps, largest = (jittered - exact).abs().nan_to_num(0.0, 0.0), exact.abs().nan_to_num(0.0, 0.0).max().item()
    worst = gaps.max().item() / (largest or 1.0) / ELEMENT_SLACK
    if change >= _PURE_NOISE and largest > 0:
        return _PURE_NOISE_MARGIN * max(change, worst)
    # However noisy a gradient is, rounding does not stop it.
    return _MARGIN * max(change, worst) if ours.any() else 0.0
