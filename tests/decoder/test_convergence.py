"""The convergence benchmark's two training loops are the same one, so that its curves differ by rounding alone."""

import numpy as np
import pytest

from benchmarks.model import convergence, steps

pytestmark = [pytest.mark.cpu, pytest.mark.exhaustive]


# At the higher rate some seeds, such as 4, amplify rounding past the tolerance.
@pytest.mark.parametrize(("peak_rate", "seeds"), [(1e-2, (3,)), (5e-3, (3, 4))], ids=str)
def test_both_loops_give_the_same_losses_in_float32(peak_rate, seeds):
    run = convergence.Run(steps.TINY, steps=30, batch=2, sequence=16, peak_rate=peak_rate, seeds=seeds)
    batches = np.random.default_rng(0).zipf(1.5, (run.steps, run.batch, run.sequence)) % run.config.vocab_size
    batches = np.stack([batches] * len(seeds))
    ours = convergence.in_our_decoder(run, batches.astype(np.int32), "float32")["losses"]
    theirs = convergence.in_transformers(run, batches, "float32")["losses"]
    assert all(curve[-1] < curve[0] - 2 for curve in ours)
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)


def test_a_run_leaves_fp8_after_its_share_of_the_steps():
    run = convergence.Run(steps.TINY, steps=10, batch=2, sequence=16, fp8=True, seeds=(0,))
    batches = np.random.default_rng(0).integers(0, run.config.vocab_size, (1, run.steps, run.batch, run.sequence))
    found = convergence.in_our_decoder(run, batches, "float32", **convergence.FP8_OPTIONS[convergence.FP8_FIRST])
    is_rounded = np.abs(np.subtract(found["losses"], found["without_fp8"])) > 2e-6
    assert is_rounded.tolist() == [[True] * 9 + [False]]
