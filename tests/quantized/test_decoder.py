"""A decoder on a quantised base, against transformers and PEFT with the same weights rounded."""

import copy

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch
from flax import nnx

import flax_modules as fm
from tests.decoder import families
from tests.modules.meshes import on_mesh
from tests.quantized.support import rounded, trained
from tests.support.accuracy import relative_error
from tests.support.sweeps import slow

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.cpu

IDS, LABELS = families.batch()
SIZES = {"hidden_size": 32, "intermediate_size": 32}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model, folder = families.random_model("llama", 0.2, **SIZES), tmp_path_factory.mktemp("llama")
    model.save_pretrained(folder)
    return model, folder


@jax.jit
def loss_and_gradients(model):
    return nnx.value_and_grad(fm.Decoder.loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model, IDS, LABELS)


@pytest.mark.parametrize(
    ("quantize", "shape", "options"),
    [
        ("nvfp4", (1, 1), {"scan_layers": True, "remat": True}),
        slow("nvfp4", (4, 2), {}),
        slow("fp8", (4, 2), {"scan_layers": True}),
        slow("fp8", (2, 2), {"remat": True, "tiled_mlp": True}),
    ],
    ids=str,
)
def test_loss_and_adapters_follow_peft_on_the_rounded_base(llama, quantize, shape, options, tmp_path):
    with on_mesh(shape, names=("fsdp", "model")):
        model = trained(fm.Decoder.from_pretrained(llama[1], quantize=quantize, lora_rank=2, **options))
        loss, gradients = loss_and_gradients(model)
        fm.save_lora(model, tmp_path)
        nnx.update(model, gradients)
        gradients = fm.export_lora(model)
    base = copy.deepcopy(llama[0])
    for module in base.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = torch.tensor(rounded(quantize, module.weight.detach()))
    theirs = peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True)
    expected = theirs(input_ids=torch.tensor(IDS), labels=torch.tensor(LABELS), use_cache=False).loss
    expected.backward()
    assert float(loss) == pytest.approx(expected.item(), abs=1e-4)
    assert len(gradients) == 14
    for name, (a, b, _) in gradients.items():
        layer = theirs.base_model.model.get_submodule(name)
        assert relative_error(a, layer.lora_A["default"].weight.grad) < 1e-4
        assert relative_error(b, layer.lora_B["default"].weight.grad) < 1e-4


def test_rounded_weights_are_never_passed_off_as_the_originals(llama, tmp_path):
    model = fm.Decoder.from_pretrained(llama[1], quantize="fp8", lora_rank=2)
    with pytest.raises(ValueError, match=r"rounded to fp8.*load the base without quantize"):
        fm.merge_lora(model)
    assert len(fm.export_lora(model)) == 14
    fm.remove_lora(model)
    with pytest.raises(ValueError, match="rounded to fp8"):
        model.save_pretrained(tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_an_adapter_is_saved_only_beside_the_base_that_was_rounded(llama, tmp_path):
    model = fm.Decoder.from_pretrained(llama[1], quantize="nvfp4", lora_rank=2)
    llama[0].save_pretrained(tmp_path / "own")
    fm.save_lora(model, tmp_path / "own")
    assert len(fm.export_lora(fm.Decoder.from_pretrained(tmp_path / "own", quantize="nvfp4"))) == 14
    families.random_model("llama", 0.3, **SIZES).save_pretrained(tmp_path / "other")
    with pytest.raises(ValueError, match="not this adapter's base"):
        fm.save_lora(model, tmp_path / "other")


@pytest.mark.parametrize("quantize", ["fp8", "nvfp4"])
@pytest.mark.exhaustive
def test_a_state_moves_between_meshes(llama, quantize, tmp_path):
    with on_mesh((4, 2), names=("fsdp", "model")), ocp.StandardCheckpointer() as checkpointer:
        model = fm.Decoder.from_pretrained(llama[1], quantize=quantize, scan_layers=True)
        checkpointer.save(tmp_path / "state", nnx.to_pure_dict(nnx.state(model)))
        weights = model.export_weights()
    with on_mesh((2, 1), names=("fsdp", "model")), ocp.StandardCheckpointer() as checkpointer:
        other = fm.Decoder(model.config, quantize=quantize, scan_layers=True, rngs=nnx.Rngs(0))
        state = nnx.state(other)
        nnx.replace_by_pure_dict(state, checkpointer.restore(tmp_path / "state", nnx.to_pure_dict(state)))
        nnx.update(other, state)
        jax.tree.map(np.testing.assert_array_equal, other.export_weights(), weights)
    unsharded = fm.Decoder.from_pretrained(llama[1], quantize=quantize)
    jax.tree.map(np.testing.assert_array_equal, unsharded.export_weights(), weights)
