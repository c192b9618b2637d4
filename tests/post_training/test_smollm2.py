"""DPO steps on a real checkpoint, against TRL's trainer in float32. The first run downloads it (270 MB)."""

import jax
import numpy as np
import optax
import pytest
import torch
import transformers

import pallas_kernels as pk
from flax_modules import Decoder
from tests.decoder import families
from tests.decoder.test_smollm2 import NAME
from tests.support.accuracy import relative_error

pytestmark = [pytest.mark.cpu, pytest.mark.ecosystem, pytest.mark.exhaustive]

STEPS, BETA, LEARNING_RATE = 3, 0.1, 1e-2
PAIRS = {
    "prompt": ["The capital of France is", "Two and two make"],
    "chosen": [" Paris, on the Seine.", " four."],
    "rejected": [" Lyon.", " five, or maybe six."],
}


@pytest.fixture(autouse=True)
def _one_torch_thread():
    """Beside other test processes, its threads spend their time waiting for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def train_in_trl(folder):
    """Its batch, what it logged at each step, and its weights before and after."""
    import datasets
    import trl

    model = families.load_in_transformers(NAME)
    before = {name: weight.detach().numpy().copy() for name, weight in model.named_parameters()}
    # Adam would hide a constant factor in the gradients.
    optimiser = {"optim": "sgd", "learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant", "max_grad_norm": 1.0}
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_steps": 1}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "per_device_train_batch_size": 2}
    trainer = trl.DPOTrainer(
        model,
        families.load_in_transformers(NAME),
        args=trl.DPOConfig(str(folder), beta=BETA, max_steps=STEPS, **optimiser, **quiet, **plain),
        train_dataset=datasets.Dataset.from_dict(PAIRS),
        processing_class=transformers.AutoTokenizer.from_pretrained(NAME),
    )
    batch = {name: tensor.numpy() for name, tensor in next(iter(trainer.get_train_dataloader())).items()}
    trainer.train()
    after = {name: weight.detach().numpy() for name, weight in model.named_parameters()}
    return batch, trainer.state.log_history[:STEPS], before, after


def train(batch):
    ids, mask = batch["input_ids"], batch["attention_mask"]
    labels = np.where(batch["completion_mask"], ids, -100)

    def sums(model):
        return model.token_statistics(ids, labels, mask).log_prob.sum(axis=1).reshape(2, -1)

    def objective(model, reference):
        log_probs = sums(model)
        losses, metrics = pk.dpo_loss(*log_probs, *reference, beta=BETA, return_metrics=True)
        return losses.mean(), (metrics, log_probs)

    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(LEARNING_RATE))

    @jax.jit
    def step(model, reference):
        (loss, (metrics, log_probs)), gradients = jax.value_and_grad(objective, has_aux=True)(model, reference)
        updates, _ = optimiser.update(gradients, optimiser.init(model))
        logged = metrics | {"loss": loss, "grad_norm": optax.tree.norm(gradients)}
        return optax.apply_updates(model, updates), logged, log_probs

    model, history = Decoder.from_pretrained(NAME), []
    # The reference is the model before any step. Taking it from this program spares compiling another.
    reference = step(model, np.zeros((2, len(ids) // 2), np.float32))[2]
    for _ in range(STEPS):
        model, logged, _ = step(model, np.asarray(reference))
        history.append(logged)
    return history, model.export_weights()


def test_dpo_steps_match_trl(tmp_path):
    batch, their_history, before, theirs = train_in_trl(tmp_path)
    history, ours = train(batch)

    def worst(name):
        return max(abs(float(a[name]) - b[name]) for a, b in zip(history, their_history, strict=True))

    def update(weights):
        return np.concatenate([(weights[name] - before[name]).ravel() for name in before])

    errors = {name: worst(name) for name in ("loss", "rewards/chosen", "rewards/rejected", "logps/chosen")}
    errors |= {"grad_norm": worst("grad_norm") / their_history[0]["grad_norm"]}
    errors |= {"update": relative_error(update(ours), update(theirs))}
    print([logged["loss"] for logged in their_history], errors)
    assert their_history[-1]["loss"] < 0.9 * their_history[0]["loss"]
    limits = {"logps/chosen": 1e-3, "grad_norm": 1e-3, "update": 1e-3}
    assert all(error < limits.get(name, 1e-4) for name, error in errors.items()), errors
