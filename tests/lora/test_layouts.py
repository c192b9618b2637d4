"""PEFT's folders fit models whose layers lie otherwise than in transformers: in loops, or unpacked."""

import copy

import jax
import numpy as np
import pytest
import torch
from flax import nnx

import flax_modules as fm
from tests.decoder import families
from tests.decoder.families import slow
from tests.lora.test_peft import IDS, LABELS, their_logits
from tests.modules.meshes import on_mesh
from tests.support.accuracy import relative_error

peft = pytest.importorskip("peft")
pytestmark = [pytest.mark.cpu, pytest.mark.ecosystem]

CONFIGS = {
    "llama": {
        "target_modules": ["q_proj", "up_proj", "1.mlp.down_proj"],
        "rank_pattern": {"layers.0.mlp.up_proj": 3},
        "alpha_pattern": {"layers.1.self_attn.q_proj": 1},
        "bias": "lora_only",
    },
    "phi3": {"target_modules": ["qkv_proj", "gate_up_proj", "o_proj"]},
}


def adapted(family, folder):
    """A base model and PEFT's model of it, saved under `folder`."""
    base = families.random_model(family)
    base.save_pretrained(folder / "base")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=5, init_lora_weights=False, **CONFIGS[family])
    theirs = peft.get_peft_model(copy.deepcopy(base), config).eval()
    for name, parameter in theirs.named_parameters():
        if parameter.requires_grad and name.endswith("bias"):
            parameter.data += 0.5
    theirs.save_pretrained(folder / "theirs")
    return base, theirs


def loaded_by_peft(base, folder):
    return their_logits(peft.PeftModel.from_pretrained(copy.deepcopy(base), folder))


@pytest.mark.parametrize(("family", "scan_layers"), [slow("llama", True), slow("phi3", False), ("phi3", True)])
def test_there_and_back_and_merged(family, scan_layers, tmp_path):
    base, theirs = adapted(family, tmp_path)
    model = fm.Decoder.from_pretrained(tmp_path / "base", scan_layers=scan_layers)
    fm.load_lora(model, tmp_path / "theirs")
    fm.save_lora(model, tmp_path / "ours")
    assert relative_error(loaded_by_peft(base, tmp_path / "ours"), their_logits(theirs)) < 1e-5
    fm.merge_lora(model)
    model.save_pretrained(tmp_path / "merged")
    assert relative_error(their_logits(families.load_in_transformers(tmp_path / "merged")), their_logits(theirs)) < 1e-4


@pytest.mark.exhaustive
def test_gradients_in_a_loop_on_a_mesh(tmp_path):
    _, theirs = adapted("llama", tmp_path)
    theirs(input_ids=torch.tensor(IDS), labels=torch.tensor(LABELS)).loss.backward()
    with on_mesh((2, 2)):
        model = fm.Decoder.from_pretrained(tmp_path / "base", scan_layers=True, remat=True)
        fm.load_lora(model, tmp_path / "theirs")
        step = nnx.grad(fm.Decoder.loss, argnums=nnx.DiffState(0, nnx.LoRAParam))
        nnx.update(model, jax.jit(step)(model, IDS, LABELS))
    found = fm.export_lora(model)
    a, b, _ = found.pop("model.layers.0.mlp.down_proj")
    assert (a.any(), b.any(), len(found)) == (False, False, 5)
    for name, (a, _, _) in found.items():
        expected = theirs.base_model.model.get_submodule(name).lora_A["default"].weight.grad
        assert relative_error(a[: len(expected)], expected) < 1e-4
        assert not a[len(expected) :].any()


@pytest.mark.exhaustive
def test_adapters_on_some_parts_of_a_packed_matrix_and_a_stack_of_them(tmp_path):
    base, theirs = adapted("phi3", tmp_path)
    model = fm.Decoder.from_pretrained(tmp_path / "base", scan_layers=True)
    fm.add_lora(model, 2, alpha=3, targets=["q_proj", "v_proj", "up_proj"], rngs=nnx.Rngs(0))
    random = np.random.default_rng(0)
    trained = {name: w._replace(b=random.normal(size=w.b.shape)) for name, w in fm.export_lora(model).items()}
    fm.load_lora(model, trained)
    fm.save_lora(model, tmp_path / "ours")

    fm.stack_lora(model, [trained, tmp_path / "theirs"])
    logits = jax.jit(fm.Decoder.__call__)(model, IDS, adapter_ids=np.array([0, 1, -1, 0]))
    each = loaded_by_peft(base, tmp_path / "ours"), their_logits(theirs), their_logits(base)
    assert relative_error(logits, np.stack([each[index % 3][index] for index in range(4)])) < 1e-4

    fm.load_lora(model, trained)
    fm.merge_lora(model)
    model.save_pretrained(tmp_path / "merged")
    model = fm.Decoder.from_pretrained(tmp_path / "base", scan_layers=True)
    fm.load_lora(model, trained)
    with pytest.raises(ValueError, match="not this adapter's base"):
        fm.save_lora(model, tmp_path / "merged")


def test_targets_choose_whole_loops(tmp_path):
    families.random_model("llama").save_pretrained(tmp_path)
    model = fm.Decoder.from_pretrained(tmp_path, scan_layers=True, lora_rank=2)
    assert fm.export_lora(model).keys() == fm.export_lora(fm.Decoder.from_pretrained(tmp_path, lora_rank=2)).keys()
    fm.remove_lora(model)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj but not model\.layers\.0\.mlp\.up_proj"):
        fm.add_lora(model, 2, targets="1.mlp.up_proj", rngs=nnx.Rngs(0))
    names = fm.add_lora(model, 2, targets="up_proj", rngs=nnx.Rngs(0))
    assert names == [f"model.layers.{index}.mlp.up_proj" for index in range(2)]
