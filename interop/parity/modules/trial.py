"""The comparisons on one set of inputs."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from interop.parity.check import Difference
from interop.parity.modules import scales
from interop.parity.modules.alignment import Alignment, distance
from interop.parity.modules.rounding import Jitter, Precision
from interop.parity.modules.torch_side import TorchSide
from interop.parity.modules.trace import Site, Trace

# A site, or the name of an output or gradient of the whole module.
type Key = Site | str
type Findings = dict[Key, Difference]


@dataclasses.dataclass(frozen=True)
class Trial:
    """Compares Flax's run, `ours`, with PyTorch's on the same inputs.

    Attributes:
      scale: The size of the activations in a probe; None for the inputs as they were given.
      frozen: The gradients that PyTorch's module does not ask for, and that the port may therefore stop.
    """

    torch_side: TorchSide
    inputs: Sequence[Any]
    ours: Trace
    precision: Precision
    frozen: Collection[str]
    scale: float | None = None

    def end_to_end(self, theirs: Trace) -> Findings:
        """The outputs and gradients, with each module left to itself."""

        def again(jitter: Jitter) -> dict[Key, torch.Tensor]:
            return self._whole(self.torch_side.run(self.inputs, self.ours.whole.outputs, jitter=jitter))

        return self.precision.judge(self._our_whole(), self._whole(theirs), again, self._name)

    def settle(self, alignment: Alignment) -> int:
        """Lets `alignment` decide every site. Counts the sites and outputs that are far apart."""
        theirs = self._following(alignment, False, None).whole.outputs.values()
        pairs = zip(self.ours.whole.outputs.values(), theirs, strict=True)
        return len(alignment.distant) + sum(distance(*pair) > alignment.far for pair in pairs)

    def forward(self, alignment: Alignment, with_gradients: bool) -> Findings:
        """Each layer, in the order in which they ran, while PyTorch goes on from Flax's value after each.

        Then the outputs and, if asked for, the gradients.
        """

        def results(trace: Trace) -> dict[Key, torch.Tensor]:
            return {**{site: alignment.live(site, value) for site, value in trace.values.items()}, **self._whole(trace)}

        run = functools.partial(self._following, alignment, False)
        theirs = run(None)
        ours: dict[Key, torch.Tensor] = {
            site: alignment.live(site, value)
            for site, their_value in theirs.values.items()
            if (value := alignment.arranged(site, self.ours.values.get(site), their_value)) is not None
        }
        ours.update(self._our_whole().items() if with_gradients else self.ours.whole.outputs.items())
        expected = results(theirs)
        floors = self._floors(theirs.whole.gradients)
        return self.precision.judge(
            self._in_range(ours, expected), expected, lambda jitter: results(run(jitter)), self._name, floors
        )

    def backward(self, alignment: Alignment) -> Findings:
        """The same for the backward pass, in its order: PyTorch also goes on from Flax's gradient at each layer."""

        def results(trace: Trace) -> dict[Key, torch.Tensor]:
            return {**trace.gradients, **self._whole(trace)}

        run = functools.partial(self._following, alignment, True)
        theirs = run(None)
        expected, whole = results(theirs), self._our_whole()
        ours: dict[Key, torch.Tensor] = {}
        for key, gradient in expected.items():
            if isinstance(key, Site):
                if (arranged := alignment.arranged(key, self.ours.gradients.get(key), gradient)) is not None:
                    ours[key] = arranged
            elif key in whole and key not in self.ours.whole.outputs:
                ours[key] = whole[key]

        def name(key: Key) -> str:
            return f"gradient of the {self._name(key)}" if isinstance(key, Site) else self._name(key)

        floors = self._floors(theirs.whole.gradients)
        return self.precision.judge(
            self._in_range(ours, expected), expected, lambda jitter: results(run(jitter)), name, floors
        )

    def _following(self, alignment: Alignment, backward_too: bool, jitter: Jitter | None) -> Trace:
        def value(site: Site, theirs: torch.Tensor) -> tuple[torch.Tensor, float]:
            if (ours := self.ours.values.get(site)) is not None:
                alignment.decide(site, ours, theirs)
            ours = alignment.arranged(site, ours, theirs)
            return theirs if ours is None else ours.to(theirs.dtype), self.ours.factors.get(site, 1.0)

        def gradient(site: Site, theirs: torch.Tensor) -> torch.Tensor:
            ours = alignment.arranged(site, self.ours.gradients.get(site), theirs)
            return theirs if ours is None else ours.to(theirs.dtype)

        order = self.ours.whole.outputs
        try:
            return self.torch_side.run(self.inputs, order, value, gradient if backward_too else None, jitter)
        except Exception as error:
            if self.scale is not None:
                error.add_note(
                    f"This was the probe at scale {self.scale:g}. Leave it out of `scales`, or narrow `wrt`."
                )
            raise

    def _our_whole(self) -> dict[Key, torch.Tensor]:
        return {key: value for key, value in self._whole(self.ours).items() if key not in self.frozen or value.any()}

    def _whole(self, trace: Trace) -> dict[Key, torch.Tensor]:
        """Outputs go by their order, under Flax's names."""
        whole: dict[Key, torch.Tensor] = dict(zip(self.ours.whole.outputs, trace.whole.outputs.values(), strict=True))
        whole.update(trace.whole.gradients.items())
        return whole

    def _in_range(self, ours: dict[Key, torch.Tensor], theirs: Mapping[Key, torch.Tensor]) -> dict[Key, torch.Tensor]:
        """A probe may leave a function's domain or a dtype's range. Where PyTorch has no answer, Flax needs none."""
        if self.scale is None:
            return ours
        return {key: value for key, value in ours.items() if not _has_no_answer(theirs[key], value)}

    def _floors(self, gradients: Mapping[str, torch.Tensor]) -> dict[Key, float]:
        """A probe can saturate a softmax. The gradients behind it are then no larger than the others' rounding."""
        if self.scale is None:
            return {}
        sizes = {name: size for name, value in gradients.items() if (size := scales.root_mean_square(value)) < math.inf}
        rounding = 4 * self.precision.epsilon * max(sizes.values(), default=0.0)
        return {name: rounding / (size or 1.0) for name, size in sizes.items()}

    def _name(self, key: Key) -> str:
        if isinstance(key, Site):
            is_repeated = key._replace(call=1) in self.ours.values
            key = f"{key.end} of {key.layer}" + (f", call {key.call}" if is_repeated else "")
        return key if self.scale is None else f"{key} at scale {self.scale:g}"


def _has_no_answer(theirs: torch.Tensor, ours: torch.Tensor) -> bool:
    return theirs.shape == ours.shape and bool((~theirs.isfinite() & (theirs != ours.to(theirs.device))).any())
