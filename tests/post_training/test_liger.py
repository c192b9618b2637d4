"""Values and gradients against Liger's own formulas, where it is installed. They need no GPU."""

import functools

import pytest
import torch

import pallas_kernels as pk
from tests.post_training.problems import (
    ADVANTAGES,
    LOG_PROBS,
    MASK,
    ROWS,
    as_tensors,
    assert_close,
    grpo_variants,
    in_jax,
    in_torch,
    log_probs,
)

liger = pytest.importorskip("liger_kernel.chunked_loss.functional")

CHOSEN, REJECTED, REF_CHOSEN, REF_REJECTED = 3 * log_probs(5, 4, ROWS)
DPO = functools.partial(pk.dpo_loss, ref_chosen=REF_CHOSEN, ref_rejected=REF_REJECTED)


@pytest.mark.parametrize(
    ("name", "loss", "options"),
    [
        ("DPO", DPO, {}),
        ("DPO", DPO, {"loss_type": "hinge", "beta": 0.4}),
        ("DPO", DPO, {"loss_type": "robust", "label_smoothing": 0.2}),
        ("SimPO", pk.simpo_loss, {"label_smoothing": 0.1}),
        ("CPO", functools.partial(pk.cpo_loss, nll=0.0), {"label_smoothing": 0.1}),
        ("ORPO", functools.partial(pk.orpo_loss, nll=0.0), {}),
    ],
)
def test_pairs(name, loss, options):
    formula = getattr(liger, f"LigerFusedLinear{name}Function").preference_loss_fn
    references = as_tensors({"ref_chosen_logps": REF_CHOSEN, "ref_rejected_logps": REF_REJECTED} if loss is DPO else {})
    theirs = in_torch(lambda *pair: formula(*pair, torch.ones(2 * ROWS), **references, **options)[0], CHOSEN, REJECTED)
    assert_close(in_jax(functools.partial(loss, **options), CHOSEN, REJECTED)[0], theirs)


def test_kto():
    desirable, formula = torch.tensor(MASK[:, 3]), liger.LigerFusedLinearKTOFunction.preference_loss_fn
    theirs = in_torch(lambda sums: formula(sums, desirable, desirable, torch.tensor(REF_CHOSEN), kl=0.7)[0], CHOSEN)
    loss = functools.partial(pk.kto_loss, ref_log_probs=REF_CHOSEN, desirable=MASK[:, 3], kl=0.7)
    assert_close(in_jax(loss, CHOSEN)[0], theirs)


# Liger refuses CISPO by sequence, and corrects KL by the sequence's ratio, where we follow TRL.
@pytest.mark.parametrize("name", ["on policy", "dapo", "grpo", "bnpo", "dr_grpo", "cispo", "gspo"])
def test_grpo(name):
    options, mask = grpo_variants()[name], torch.tensor(MASK).double()
    names = {"old_log_probs": "old_per_token_logps", "ref_log_probs": "ref_per_token_logps"}
    names["sampler_weights"] = "vllm_is_ratio"
    settings = {"beta": 0.0, "epsilon_high": options.get("epsilon_low", 0.2)}
    settings |= {names.get(key, key): value for key, value in as_tensors(options).items()}

    def formula(policy):
        return liger.LigerFusedLinearGRPOFunction.ppo_loss_fn(policy, mask, torch.tensor(ADVANTAGES), mask, **settings)

    ours, metrics = in_jax(functools.partial(pk.grpo_loss, advantages=ADVANTAGES, mask=MASK, **options), LOG_PROBS)
    assert_close(ours, in_torch(lambda policy: formula(policy)[0], LOG_PROBS))
    clipped = metrics["cispo_clip_ratio" if name == "cispo" else "clip_ratio/region_mean"]
    assert_close(clipped, formula(torch.tensor(LOG_PROBS))[1][-1].item())
