"""Matmuls on `mma`. A warpgroup holds some parts of 64 rows, which share each load of the right operand."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.portable import fragments
from pallas_kernels.mosaic.tile import GROUP_ROWS, STRIP, Ref


def zeros(parts: int, columns: int) -> list[jax.Array]:
    """Sums lie in registers as wgmma's do, so that masks and epilogues serve both."""
    return [plgpu.layout_cast(jnp.zeros((GROUP_ROWS, columns), jnp.float32), plgpu.Layout.WGMMA)] * parts


def add_products(
    sums: Sequence[jax.Array], lefts: Sequence[Any], right: Ref, *, transposed: bool = False
) -> list[jax.Array]:
    """Each sum plus its `left @ right`, or `left @ right.T`. A left operand is in registers or in shared memory."""
    sums, depth = list(sums), right.shape[transposed]
    for start in range(0, depth, STRIP):
        span = slice(start, min(start + STRIP, depth))
        pieces = [
            left[:, span] if isinstance(left, jax.Array) else fragments.load(left.at[:, span], is_left=True)
            for left in lefts
        ]
        shared = fragments.load(
            right.at[:, span] if transposed else right.at[span], is_left=False, transposed=transposed
        )
        sums = [plgpu.mma(total, piece, shared) for total, piece in zip(sums, pieces, strict=True)]
    return sums
