"""The decoder's adapters, and PEFT's folders, against PEFT itself."""

import copy
import json
import shutil

import jax
import numpy as np
import pytest
import torch
from flax import nnx

import flax_modules as fm
from examples import train
from examples.tokenizing import new_tokenizer
from tests.decoder import families
from tests.modules.meshes import on_mesh
from tests.support.accuracy import relative_error

peft = pytest.importorskip("peft")
pytestmark = [
    pytest.mark.cpu,
    pytest.mark.ecosystem,
    pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`"),
]

IDS, LABELS = families.batch()
CONFIGS = {
    "mixed": {
        "r": 2,
        "lora_alpha": 5,
        "target_modules": ["q_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"],
        "rank_pattern": {"up_proj": 3},
        "alpha_pattern": {"layers.1.self_attn.o_proj": 1},
    },
    "stabilised": {"r": 4, "lora_alpha": 3, "use_rslora": True, "target_modules": ["k_proj", "v_proj", "up_proj"]},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A base model, PEFT's model of it with both adapters, and the folder that holds all three."""
    folder, base = tmp_path_factory.mktemp("peft"), families.random_model("llama")
    base.save_pretrained(folder / "base")
    torch.manual_seed(0)
    first, second = (peft.LoraConfig(init_lora_weights=False, **config) for config in CONFIGS.values())
    model = peft.get_peft_model(copy.deepcopy(base), first, adapter_name="mixed")
    model.add_adapter("stabilised", second)
    model.save_pretrained(folder)
    return base, model.eval(), folder


def their_logits(model, **options):
    with torch.no_grad():
        return model(input_ids=torch.tensor(IDS), use_cache=False, **options).logits.numpy()


def test_loss_and_gradients_of_a_loaded_adapter(saved):
    _, theirs, folder = saved
    model = fm.Decoder.from_pretrained(folder / "base")
    fm.load_lora(model, folder / "mixed")
    step = nnx.value_and_grad(fm.Decoder.loss, argnums=nnx.DiffState(0, nnx.LoRAParam))
    loss, gradients = jax.jit(step)(model, IDS, LABELS)
    expected = theirs(input_ids=torch.tensor(IDS), labels=torch.tensor(LABELS), use_cache=False).loss
    expected.backward()
    assert float(loss) == pytest.approx(expected.item(), abs=1e-4)
    nnx.update(model, gradients)
    found = fm.export_lora(model)
    assert len(found) == 11
    for name, (a, b, _) in found.items():
        layer = theirs.base_model.model.get_submodule(name)
        assert relative_error(a, layer.lora_A["mixed"].weight.grad) < 1e-4
        assert relative_error(b, layer.lora_B["mixed"].weight.grad) < 1e-4


def test_a_mixed_batch_on_a_mesh(saved):
    _, theirs, folder = saved
    mask = np.arange(IDS.shape[1]) >= np.array([[0], [3], [0], [1]])
    names = ["stabilised", "mixed", "__base__", "stabilised"]
    expected = their_logits(theirs, adapter_names=names, attention_mask=torch.tensor(mask))
    # Padding has no adapter, so the ids must move with their tokens.
    chosen = np.where(mask, np.array([[1], [0], [-1], [1]]), -1)
    with on_mesh((2, 2)):
        model = fm.Decoder.from_pretrained(folder / "base")
        fm.stack_lora(model, [folder / name for name in CONFIGS])
        logits = jax.jit(fm.Decoder.__call__)(model, IDS, mask, adapter_ids=chosen)
        with pytest.raises(ValueError, match="adapter_ids holds 2"):
            model(IDS, adapter_ids=[0, 1, 2, 0])
    assert relative_error(np.asarray(logits)[mask], expected[mask]) < 1e-4


@pytest.mark.parametrize("name", ["mixed", families.slow("stabilised")])
def test_peft_loads_what_we_save_and_transformers_what_we_merge(saved, name, tmp_path):
    base, theirs, folder = saved
    expected = their_logits(theirs, adapter_names=[name] * len(IDS))
    model = fm.Decoder.from_pretrained(folder / "base")
    fm.load_lora(model, folder / name)
    fm.save_lora(model, tmp_path / "adapter")
    written = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert written["target_modules"] == sorted(CONFIGS[name]["target_modules"])
    reloaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "adapter")
    assert relative_error(their_logits(reloaded), expected) < 1e-5
    before = fm.export_lora(model)
    fm.load_lora(model, tmp_path / "adapter")
    jax.tree.map(np.testing.assert_array_equal, fm.export_lora(model), before)

    with pytest.raises(ValueError, match="would lose the adapters"):
        model.save_pretrained(tmp_path / "merged")
    fm.merge_lora(model)
    model.save_pretrained(tmp_path / "merged")
    assert relative_error(their_logits(families.load_in_transformers(tmp_path / "merged")), expected) < 1e-4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"r": 7}, "gives it rank 7"),
        ({"lora_alpha": "16"}, "lora_alpha='16'"),
        ({"rank_pattern": {"(": 2}}, "regular expressions"),
        ("truncate", "truncated or damaged"),
    ],
)
def test_a_folder_that_we_would_misread_is_refused(saved, change, message, tmp_path):
    model, folder = fm.Decoder.from_pretrained(saved[2] / "base"), shutil.copytree(saved[2] / "mixed", tmp_path / "x")
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    if change == "truncate":
        weights.write_bytes(weights.read_bytes()[:-8])
    else:
        config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        fm.load_lora(model, folder)
    assert not jax.tree.leaves(nnx.state(model, nnx.LoRAParam))


def test_a_saved_head_cannot_be_compared_with_an_abstract_one(saved):
    model = nnx.eval_shape(lambda: nnx.Dict(lm_head=fm.LMHead(8, 8, rngs=nnx.Rngs(0))))
    with pytest.raises(ValueError, match="call load_weights first"):
        fm.load_lora(model, saved[2] / "mixed")


@pytest.mark.exhaustive
def test_the_example_trains_only_adapters(tmp_path, capsys):
    text, base, tuned = tmp_path / "text.txt", tmp_path / "base", tmp_path / "tuned"
    text.write_text("one two three four\n" * 20)
    tokenizer = new_tokenizer(text.read_text())
    families.random_model("qwen2", vocab_size=tokenizer.get_vocab_size()).save_pretrained(base)
    tokenizer.save(str(base / "tokenizer.json"))
    options = ["--lora-rank=2", "--steps=12", "--batch=2", "--sequence=8", "--learning-rate=0.03", "--remat"]
    train.main([*options, "--model", str(base), "--text", str(text), "--export", str(tuned)])
    first, last = map(float, capsys.readouterr().out.split("went from ")[1].split(".\n")[0].split(" to "))
    assert last < first - 0.5
    adapted = peft.PeftModel.from_pretrained(families.load_in_transformers(base), tuned / "adapter")
    assert relative_error(their_logits(families.load_in_transformers(tuned)), their_logits(adapted)) < 1e-4
