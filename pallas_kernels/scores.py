"""How attention's scores are made and which of them count, for the kernels and the XLA path alike."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@dataclasses.dataclass(frozen=True)
class Scores:
    """A score is `scale * (query . key)`, which `softcap` then turns into `softcap * tanh(score / softcap)`.

    Key j is visible to query i if `i - left <= j <= i + right`, and their segment ids are equal and not negative.
    Neither bound is negative, and None leaves its side open. Causal attention has `right=0`.
    """

    scale: float
    left: int | None
    right: int | None
    softcap: float | None

    def transposed(self) -> "Scores":
        """The same window, as a key sees it."""
        return dataclasses.replace(self, left=self.right, right=self.left)

    def within_window(self, rows: jax.Array, columns: jax.Array, longest: int) -> list[jax.Array]:
        """A condition for each closed side, on positions in sequences of at most `longest`."""
        conditions = [] if self.left is None else [columns >= rows - min(self.left, longest)]
        return conditions + ([] if self.right is None else [columns <= rows + min(self.right, longest)])


class Blocks:
    """A length, cut into blocks."""

    def __init__(self, length: int, block: int) -> None:
        self.length, self.block, self.count = length, block, -(-length // block)

    def pad(self, array: jax.Array, axis: int = 1, fill: float = 0) -> jax.Array:
        padding = [(0, -self.length % self.block if i == axis else 0) for i in range(array.ndim)]
        return jnp.pad(array, padding, constant_values=fill)

    def read(self, padded: jax.Array, index: jax.Array, axis: int = 1) -> jax.Array:
        return lax.dynamic_slice_in_dim(padded, index * self.block, self.block, axis, allow_negative_indices=False)

    def write(self, padded: jax.Array, block: jax.Array, index: jax.Array, axis: int = 1) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(padded, block, index * self.block, axis, allow_negative_indices=False)

    def positions(self, index: jax.Array) -> jax.Array:
        return index * self.block + jnp.arange(self.block, dtype=jnp.int32)


def output_sums(output: jax.Array, cotangent: jax.Array) -> jax.Array:
    """The row sums of `output * cotangent`, as `[batch, heads, length]`. They centre the gradient of a softmax."""
    return (output.astype(jnp.float32) * cotangent.astype(jnp.float32)).sum(-1).swapaxes(1, 2)


def block_ranges(
    scores: Scores,
    segment_ids: jax.Array | None,
    own_length: int,
    partner_length: int,
    own_block: int,
    partner_block: int,
    *,
    own_is_key: bool,
) -> jax.Array | np.ndarray:
    """For each block of queries, the blocks of keys that it must visit; with `own_is_key`, the reverse.

    Returns:
      int32 `[batch or 1, own blocks, 4]`: start <= full_start <= full_stop <= stop, in partner blocks. No pair is
      visible outside `[start, stop)`. In `[full_start, full_stop)` every pair is visible and lies within both
      lengths, so needs no mask. Without ids it is a NumPy array.
    """
    window = scores.transposed() if own_is_key else scores
    ranges = _window_ranges(window.left, window.right, own_length, partner_length, own_block, partner_block)
    if segment_ids is None:
        return ranges[None]
    return _narrow_to_segments(ranges, segment_ids, own_block, partner_block)


def _window_ranges(
    before: int | None, after: int | None, own_length: int, partner_length: int, own_block: int, partner_block: int
) -> np.ndarray:
    """The ranges where position i sees its partners from `i - before` to `i + after`."""
    longest = max(own_length, partner_length)
    before, after = (longest if reach is None else min(reach, longest) for reach in (before, after))
    first = np.arange(0, own_length, own_block)
    last = np.minimum(first + own_block, own_length) - 1

    seen_from, seen_to = np.maximum(first - before, 0), np.minimum(last + after + 1, partner_length)
    start, stop = seen_from // partner_block, -(-seen_to // partner_block)
    start, stop = np.where(seen_from < seen_to, [start, stop], 0)

    full_start = -(-np.maximum(last - before, 0) // partner_block)
    full_stop = np.minimum(first + after + 1, partner_length) // partner_block
    has_full = (full_start < full_stop) & (first + own_block <= own_length)
    full_start, full_stop = np.where(has_full, [full_start, full_stop], start)
    return np.stack([start, full_start, full_stop, stop], axis=-1).astype(np.int32)


def _narrow_to_segments(ranges: np.ndarray, segment_ids: jax.Array, own_block: int, partner_block: int) -> jax.Array:
    """Two blocks can share an id only if their spans of ids overlap. For sorted ids they then do."""
    own_low, own_high, own_is_uniform = (x[:, :, None] for x in _id_spans(segment_ids, own_block))
    low, high, is_uniform = (x[:, None, :] for x in _id_spans(segment_ids, partner_block))
    count = low.shape[-1]
    index = jnp.arange(count, dtype=jnp.int32)[None, None]
    start, full_start, full_stop, stop = ranges.T[:, None, :, None]

    def span(chosen: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.where(chosen, index, count).min(-1), jnp.where(chosen, index + 1, 0).max(-1)

    overlaps = (own_low <= high) & (low <= own_high)
    is_full = overlaps & own_is_uniform & is_uniform & (index >= full_start) & (index < full_stop)
    start, stop = span(overlaps & (index >= start) & (index < stop))
    start = jnp.minimum(start, stop)
    full_start, full_stop = span(is_full)
    # An id that comes back leaves gaps between the full blocks.
    is_unbroken = is_full.sum(-1, dtype=jnp.int32) == full_stop - full_start
    return jnp.stack([start, *(jnp.where(is_unbroken, end, start) for end in (full_start, full_stop)), stop], axis=-1)


def _id_spans(segment_ids: jax.Array, block: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each block's smallest and largest id, padding aside, and whether all its positions have the same id."""
    batch, length = segment_ids.shape
    ids = jnp.pad(segment_ids, ((0, 0), (0, -length % block)), constant_values=-1).reshape(batch, -1, block)
    high = ids.max(-1)
    return jnp.where(ids < 0, np.iinfo(np.int32).max, ids).min(-1), high, ids.min(-1) == high
