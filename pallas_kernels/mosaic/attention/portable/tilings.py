"""How each kernel uses registers and shared memory, of which a block gets from 99 to 227 KiB."""

from typing import NamedTuple

from pallas_kernels import device
from pallas_kernels.mosaic.attention.problem import AttentionProblem
from pallas_kernels.mosaic.tile import GROUP_ROWS

# Bytes for the vectors that travel with the partners.
_VECTORS = 3072


class PortableTiling(NamedTuple):
    """How a block divides its work.

    Attributes:
      groups: Warpgroups, which share the partners. With one, several blocks run on an SM.
      parts: Of 64 own rows, in each warpgroup. They share each load from shared memory, which is what limits `mma`.
      block: Partner rows in one step.
      stages: Blocks of each partner in shared memory.
      held: How many of the own operands stay in registers.
      eager: As in `Stages`.
    """

    groups: int
    parts: int
    block: int
    stages: int = 2
    held: int = 0
    eager: bool = False

    @property
    def all_parts(self) -> int:
        return self.groups * self.parts


# For each head size, the fastest first.
type Choices = dict[int, list[PortableTiling]]

OUTPUTS: Choices = {
    64: [PortableTiling(1, 2, 64, held=1)],
    128: [PortableTiling(1, 2, 32, stages=3)],
    192: [PortableTiling(1, 2, 32)],
    256: [PortableTiling(1, 1, 32, held=1)],
}
QUERY_GRADIENTS: Choices = {
    64: [PortableTiling(1, 2, 32, held=2)],
    128: [PortableTiling(1, 2, 32)],
    192: [PortableTiling(1, 1, 32, held=1)],
    256: [PortableTiling(2, 1, 32, eager=True), PortableTiling(1, 1, 16)],
}
BOTH_GRADIENTS: Choices = {64: [PortableTiling(1, 1, 64, held=2)], 128: [PortableTiling(1, 1, 32, stages=3, held=1)]}
KEY_GRADIENTS: Choices = {
    192: [PortableTiling(1, 1, 32, held=1)],
    256: [PortableTiling(2, 1, 32, eager=True), PortableTiling(1, 1, 16)],
}
VALUE_GRADIENTS: Choices = {192: [PortableTiling(1, 2, 32)], 256: [PortableTiling(1, 1, 32, held=1)]}


def choose(choices: Choices, problem: AttentionProblem, own: int) -> PortableTiling:
    """The first that fits this GPU, for a kernel with so many own operands."""

    def shared_bytes(tiling: PortableTiling) -> int:
        own_elements = tiling.all_parts * GROUP_ROWS * sum(problem.widths[:own])
        return 2 * (own_elements + tiling.stages * tiling.block * sum(problem.widths)) + _VECTORS

    return next(each for each in choices[problem.width] if shared_bytes(each) <= device.target_gpu().shared_bytes)
