"""The ranges of blocks that every path visits, against the mask written out in full."""

import jax
import numpy as np
import pytest

from pallas_kernels.scores import Scores, block_ranges

pytestmark = pytest.mark.cpu

WINDOWS = [(None, None), (None, 0), (0, 0), (5, 0), (8, 3), (0, None), (10**12, 17)]


def visible_pairs(scores, ids, own_length, partner_length, own_is_key):
    own, partner = np.ogrid[:own_length, :partner_length]
    ahead = own - partner if own_is_key else partner - own
    visible = np.ones_like(ahead, bool)
    if scores.left is not None:
        visible &= ahead >= -scores.left
    if scores.right is not None:
        visible &= ahead <= scores.right
    return visible if ids is None else visible & (ids[:, None] == ids[None]) & (ids[:, None] >= 0)


def check(ranges, visible, own_block, partner_block, tight):
    padded = np.pad(visible, [(0, -visible.shape[0] % own_block), (0, -visible.shape[1] % partner_block)])
    blocks = padded.reshape(-1, own_block, padded.shape[1] // partner_block, partner_block)
    assert ranges.dtype == np.int32
    assert ranges.shape == (len(blocks), 4)
    assert (np.diff(ranges) >= 0).all()
    assert ranges.min() >= 0
    assert ranges.max() <= blocks.shape[2]
    index, (start, full_start, full_stop, stop) = np.arange(blocks.shape[2]), ranges.T[:, :, None]
    visited, unmasked = (start <= index) & (index < stop), (full_start <= index) & (index < full_stop)
    some, every = blocks.any((1, 3)), blocks.all((1, 3))
    assert (visited >= some).all()
    assert (unmasked <= every).all()
    if tight:
        assert (visited == some).all()
        assert (unmasked == every).all()


@pytest.mark.parametrize("own_is_key", [False, True])
def test_ranges_of_a_window_are_exact(own_is_key):
    rng = np.random.default_rng(0)
    for _ in range(300):
        scores = Scores(1.0, *WINDOWS[rng.integers(len(WINDOWS))], None)
        lengths, blocks = rng.integers(1, 50, 2).tolist(), rng.choice([4, 6, 8], 2).tolist()
        (ranges,) = np.asarray(block_ranges(scores, None, *lengths, *blocks, own_is_key=own_is_key))
        check(ranges, visible_pairs(scores, None, *lengths, own_is_key), *blocks, tight=True)


@pytest.mark.parametrize(
    ("window", "length", "blocks", "own_is_key"),
    [((None, 0), 61, (8, 4), False), ((19, 0), 64, (4, 6), True), ((None, None), 57, (4, 4), False)],
)
def test_ranges_are_exact_for_packed_ids_and_safe_for_any(window, length, blocks, own_is_key):
    rng, scores = np.random.default_rng(1), Scores(1.0, *window, None)
    packed = np.cumsum(rng.random((200, length)) < 0.06, axis=1, dtype=np.int32)
    # The same documents under names that are unsorted, come back, or mean padding.
    renamed = np.take_along_axis(rng.choice([-7, -1, 0, 1, 5, 2**31 - 1], packed.shape), packed, axis=1)
    position, (left, right) = np.arange(length), rng.integers(-20, 40, (2, 200, 1))
    padded = np.where((position < left) | (position >= length - right), -1, packed)
    find = jax.jit(lambda ids: block_ranges(scores, ids, length, length, *blocks, own_is_key=own_is_key))
    for batch, tight in ((padded, True), (renamed.astype(np.int32), False)):
        for ids, ranges in zip(batch, np.asarray(find(batch)), strict=True):
            check(ranges, visible_pairs(scores, ids, length, length, own_is_key), *blocks, tight)
