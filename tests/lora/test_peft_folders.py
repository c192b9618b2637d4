"""What PEFT stores beside the factors, and the folders that adapters share with models."""

import json

import jax
import numpy as np
import pytest
import torch
from flax import nnx

import flax_modules as fm
from tests.decoder import families
from tests.decoder.families import logits, slow
from tests.support.accuracy import relative_error

peft = pytest.importorskip("peft")
pytestmark = [pytest.mark.cpu, pytest.mark.ecosystem, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

TABLES = ["embed_tokens", "lm_head"]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """The folder of a model of one layer, by whether its head is tied."""
    folders = {is_tied: tmp_path_factory.mktemp("base") for is_tied in (False, True)}
    for is_tied, folder in folders.items():
        families.random_model("llama", num_hidden_layers=1, tie_word_embeddings=is_tied).save_pretrained(folder)
    return folders


def train_in_peft(base, folder, save_embedding_layers="auto", **settings):
    """Moves every trainable weight, saves, and returns the logits of what PEFT loads again."""
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 3, "target_modules": ["up_proj"]} | settings)
    model = peft.get_peft_model(families.load_in_transformers(base), config)
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * parameter.requires_grad * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return in_peft(base, folder)


def in_peft(base, folder):
    return logits(peft.PeftModel.from_pretrained(families.load_in_transformers(base), folder))


@pytest.mark.filterwarnings("ignore:.*LoRA-GA")
@pytest.mark.parametrize(
    ("is_tied", "settings"),
    [
        (False, {"init_lora_weights": "nora"}),
        *(slow(False, {"init_lora_weights": name}) for name in ("Gaussian", "orthogonal", "mica", "lora_ga")),
        slow(False, {"velora_config": {"num_groups": 4}}),
        (False, {"bias": "all"}),
        slow(False, {"bias": "lora_only"}),
        (False, {"modules_to_save": [*TABLES, "norm", "o_proj"]}),
        slow(False, {"save_embedding_layers": True}),
        slow(True, {"save_embedding_layers": True}),
        slow(True, {"modules_to_save": TABLES, "ensure_weight_tying": True}),
    ],
    ids=str,
)
def test_we_load_what_peft_saves_and_it_loads_what_we_save_again(is_tied, settings, bases, tmp_path):
    expected = train_in_peft(bases[is_tied], tmp_path / "theirs", **settings)
    model = fm.Decoder.from_pretrained(bases[is_tied])
    fm.load_lora(model, tmp_path / "theirs")
    fm.save_lora(model, tmp_path / "ours")
    assert relative_error(in_peft(bases[is_tied], tmp_path / "ours"), expected) < 1e-6
    fm.merge_lora(model)
    assert relative_error(jax.jit(fm.Decoder.__call__)(model, families.batch()[0]), expected) < 1e-5


@pytest.mark.parametrize(
    ("is_tied", "settings", "message"),
    [
        (True, {"target_modules": ["lm_head"]}, "head is tied to its embedding"),
        (True, {"modules_to_save": ["lm_head"]}, "trained apart, but this model ties them"),
        (True, {"modules_to_save": ["embed_tokens"]}, "trained apart, but this model ties them"),
        (True, {"modules_to_save": TABLES}, "trained apart, but this model ties them"),
        (False, {"target_modules": ["embed_tokens"]}, "adapts an embedding"),
        (False, {"trainable_token_indices": [1]}, "trainable_token_indices"),
    ],
    ids=str,
)
def test_what_we_cannot_compute_is_refused_by_name(is_tied, settings, message, bases, tmp_path):
    train_in_peft(bases[is_tied], tmp_path, **settings)
    model = fm.Decoder.from_pretrained(bases[is_tied])
    before = model.export_weights()
    with pytest.raises(ValueError, match=message):
        fm.load_lora(model, tmp_path)
    np.testing.assert_equal(model.export_weights(), before)
    assert not jax.tree.leaves(nnx.state(model, nnx.LoRAParam))


def test_replaced_weights_are_never_left_under_another_adapter(bases, tmp_path):
    train_in_peft(bases[False], tmp_path, modules_to_save=["lm_head"])
    model = fm.Decoder.from_pretrained(bases[False])
    with pytest.raises(ValueError, match=r"sources\[0\] replaces lm_head\.weight"):
        fm.stack_lora(model, [tmp_path])
    for _ in range(2):
        fm.load_lora(model, tmp_path)
    plain = fm.export_lora(model)
    for act in (fm.remove_lora, lambda model: fm.load_lora(model, plain), lambda model: fm.stack_lora(model, [plain])):
        with pytest.raises(ValueError, match=r"replaced lm_head\.weight, which this call cannot undo"):
            act(model)
    fm.merge_lora(model)
    fm.load_lora(model, plain)


def test_an_adapter_is_saved_beside_its_base_and_never_beside_its_merged_model(bases, tmp_path):
    expected = train_in_peft(bases[False], tmp_path / "adapter")
    model, merged = (fm.Decoder.from_pretrained(bases[False]) for _ in range(2))
    model.save_pretrained(tmp_path / "base")
    for each in (model, merged):
        fm.load_lora(each, tmp_path / "adapter")
    fm.merge_lora(merged)
    with pytest.raises(ValueError, match=r"holds an adapter.*a second time"):
        merged.save_pretrained(tmp_path / "adapter")
    merged.save_pretrained(tmp_path / "merged")
    with pytest.raises(ValueError, match=r"not this adapter's base.*a second time"):
        fm.save_lora(model, tmp_path / "merged")
    fm.save_lora(model, tmp_path / "base")
    for name in ("adapter", "merged", "base"):
        assert relative_error(logits(families.load_in_transformers(tmp_path / name)), expected) < 1e-5
    with pytest.warns(UserWarning, match="also holds an adapter"):
        fm.Decoder.from_pretrained(tmp_path / "base")
    with pytest.raises(FileNotFoundError, match="load its base model, then call load_lora"):
        fm.Decoder.from_pretrained(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("adapted", "expected"),
    [(["up", "inner.up"], ["up"]), (["inner.up", "down"], ["down", "inner.up"]), (["up"], "up")],
)
def test_target_modules_is_a_list_wherever_one_is_exact(adapted, expected, tmp_path):
    def layer():
        return fm.Linear(4, 4, rngs=nnx.Rngs(0))

    model = nnx.eval_shape(lambda: nnx.Dict(up=layer(), down=layer(), inner=nnx.Dict(up=layer())))
    fm.load_lora(model, dict.fromkeys(adapted, fm.LoraWeights(np.ones((2, 4)), np.ones((4, 2)), 2)))
    fm.save_lora(model, tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["target_modules"] == expected
    theirs = torch.nn.ModuleDict({name: torch.nn.Linear(4, 4) for name in ("up", "down")})
    theirs["inner"] = torch.nn.ModuleDict({"up": torch.nn.Linear(4, 4)})
    assert set(peft.PeftModel.from_pretrained(theirs, tmp_path).targeted_module_names) == set(adapted)
