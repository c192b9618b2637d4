"""Values, gradients and metrics against TRL's own code. Its trainers get a stand-in for the model and for `self`."""

import collections
import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import pallas_kernels as pk
from tests.post_training.problems import (
    ADVANTAGES,
    LENGTH,
    LOG_PROBS,
    MASK,
    ROWS,
    as_tensors,
    assert_close,
    draw,
    grpo_variants,
    in_jax,
    in_torch,
    log_probs,
)

pytestmark = [pytest.mark.cpu, pytest.mark.ecosystem]

CHOSEN, REJECTED, REF_CHOSEN, REF_REJECTED = 3 * log_probs(5, 4, ROWS)
KEPT = torch.tensor(MASK).long()


class Trainer(SimpleNamespace):
    """One process in evaluation mode. Every feature that is not given is off."""

    def __init__(self, **settings):
        def same(value, **_):
            return value

        one = SimpleNamespace(device="cpu", num_processes=1, gather=same, gather_for_metrics=same, reduce=same)
        super().__init__(accelerator=one, model=SimpleNamespace(training=False), _total_train_tokens=0, **settings)
        self._metrics = {"eval": collections.defaultdict(list)}

    def __getattr__(self, name):
        return None

    def assert_logged(self, metrics):
        assert_close(metrics, {name: self._metrics["eval"][name][0] for name in metrics})


def model_with_sums(sums):
    """Gives each row's first token all of its log-probability."""
    per_token = torch.nn.functional.pad(sums[:, None], (0, LENGTH - 1))
    zeros = torch.zeros_like(per_token)
    return lambda **_: SimpleNamespace(log_probs=per_token, entropy=zeros, mean_logits=zeros, is_top1=zeros.bool())


def batch_of(kept):
    mask = torch.nn.functional.pad(kept, (1, 0))
    return {"input_ids": mask, "attention_mask": mask, "completion_mask": mask}


@pytest.mark.parametrize(("loss_type", "smoothing"), [("sigmoid", 0), ("hinge", 0), ("ipo", 0), ("robust", 0.2)])
def test_dpo(loss_type, smoothing):
    from trl import DPOTrainer

    options = {"beta": 0.4, "label_smoothing": smoothing}
    trainer = Trainer(
        loss_types=[loss_type], loss_weights=[1], f_divergence_type="reverse_kl", precompute_ref_logps=True, **options
    )
    batch = batch_of(torch.cat([KEPT, KEPT.flip(0)]))
    batch |= as_tensors({"ref_chosen_logps": REF_CHOSEN, "ref_rejected_logps": REF_REJECTED})
    theirs = in_torch(
        lambda *sums: DPOTrainer._compute_loss(trainer, model_with_sums(torch.cat(sums)), batch, False),
        CHOSEN,
        REJECTED,
    )
    options |= {"chosen_lengths": MASK.sum(-1), "rejected_lengths": MASK.sum(-1)[::-1], "loss_type": loss_type}
    loss = functools.partial(pk.dpo_loss, ref_chosen=REF_CHOSEN, ref_rejected=REF_REJECTED, **options)
    ours, metrics = in_jax(loss, CHOSEN, REJECTED)
    assert_close(ours, theirs)
    trainer.assert_logged(metrics)


@pytest.mark.parametrize(("loss_type", "smoothing"), [("simpo", 0.1), ("sigmoid", 0.1), ("hinge", 0), ("ipo", 0)])
def test_simpo_and_cpo(loss_type, smoothing):
    from trl.experimental.cpo import CPOTrainer

    options = {"beta": 0.4, "label_smoothing": smoothing}
    trainer = Trainer(loss_type=loss_type, simpo_gamma=0.5, alpha=0.0, **options)
    theirs = in_torch(lambda *pair: CPOTrainer.cpo_loss(trainer, *pair)[0].mean(), CHOSEN, REJECTED)
    loss = pk.simpo_loss if loss_type == "simpo" else functools.partial(pk.cpo_loss, nll=0.0, loss_type=loss_type)
    ours, metrics = in_jax(functools.partial(loss, **options), CHOSEN, REJECTED)
    assert_close(ours, theirs)
    rewards = CPOTrainer.cpo_loss(trainer, torch.tensor(CHOSEN), torch.tensor(REJECTED))[1:]
    assert_close([metrics["rewards/chosen"], metrics["rewards/rejected"]], [side.mean().item() for side in rewards])


def test_orpo_from_nearly_certain_to_very_unlikely():
    from trl.experimental.orpo import ORPOTrainer

    pair = np.float32([[-1e-5, -0.5, -0.9, -30, -2], [-3, -1e-4, -0.2, -25, -100]])
    odds_ratio_loss = functools.partial(ORPOTrainer.odds_ratio_loss, Trainer(beta=0.3))
    theirs = in_torch(lambda *arrays: arrays[2] - odds_ratio_loss(*arrays[:2])[0].mean(), *pair, np.float32(2))
    ours, metrics = in_jax(functools.partial(pk.orpo_loss, beta=0.3), *pair, np.float32(2))
    assert_close(ours, theirs)
    logged = [value.item() for value in odds_ratio_loss(*torch.tensor(pair))[3:]]
    assert_close([metrics["log_odds_ratio"], metrics["log_odds_chosen"]], logged)


@pytest.mark.parametrize("shift", [2, -2], ids=["a positive KL", "a negative estimate"])
def test_kto(shift):
    from trl import KTOTrainer

    desirable, mismatched = [True, False, False, True, False, False], draw(6, ROWS) + shift
    options = {"beta": 0.4, "desirable_weight": 1.5, "undesirable_weight": 0.7}
    trainer = Trainer(loss_type="kto", calculate_KL=True, precompute_ref_logps=True, **options)
    trainer._compute_kl_logps = lambda *_: torch.tensor(mismatched)
    batch = batch_of(KEPT) | as_tensors({"ref_logps": REF_CHOSEN, "ref_KL_logps": np.zeros(ROWS)})
    batch["label"] = torch.tensor(desirable)
    theirs = in_torch(lambda sums: KTOTrainer._compute_loss(trainer, model_with_sums(sums), batch, False), CHOSEN)
    loss = functools.partial(pk.kto_loss, ref_log_probs=REF_CHOSEN, desirable=desirable, kl=mismatched, **options)
    ours, metrics = in_jax(loss, CHOSEN)
    assert_close(ours, theirs)
    trainer.assert_logged(metrics)


@pytest.mark.parametrize("name", grpo_variants())
def test_grpo(name):
    from trl import GRPOTrainer

    options = grpo_variants()[name]
    given = as_tensors(options)
    settings = {"beta": 0.0, "epsilon_low": 0.2, "loss_type": "dapo", "importance_sampling_level": "token"} | given
    settings.setdefault("epsilon_high", 5.0 if settings["loss_type"] == "cispo" else settings["epsilon_low"])
    trainer = Trainer(top_entropy_quantile=1.0, args=Trainer(**given), **settings)
    batch = {"prompt_ids": KEPT, "prompt_mask": KEPT, "completion_ids": KEPT, "completion_mask": KEPT}
    batch |= {"advantages": torch.tensor(ADVANTAGES), "num_items_in_batch": given.get("num_items_in_batch", KEPT.sum())}
    batch |= {f"{side}_per_token_logps": given.get(f"{side}_log_probs") for side in ("old", "ref")}
    if (weights := given.get("sampler_weights")) is not None:
        trainer.use_vllm = trainer.vllm_importance_sampling_correction = True
        trainer.vllm_importance_sampling_mode = "token_mask"
        batch["sampling_per_token_logps"] = given.get("old_log_probs", torch.tensor(LOG_PROBS)) - weights.log()

    def compute_loss(policy):
        trainer._get_per_token_logps_and_entropies = lambda *_, **__: (policy, policy.detach(), None)
        return GRPOTrainer._compute_loss(trainer, None, batch)

    theirs = in_torch(compute_loss, LOG_PROBS)
    ours, metrics = in_jax(functools.partial(pk.grpo_loss, advantages=ADVANTAGES, mask=MASK, **options), LOG_PROBS)
    assert_close(ours, theirs)
    if "old_log_probs" in options:
        assert all(metrics.values())
    # For sequence-level ratios TRL counts the clipped sequences, and we their tokens.
    by_token = settings["importance_sampling_level"] == "token"
    trainer.assert_logged({key: value for key, value in metrics.items() if by_token or key == "kl"})
