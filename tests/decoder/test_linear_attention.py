"""The families in which most layers are a `GatedDeltaNet`, against transformers and PEFT."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
import transformers
from flax import nnx

import flax_modules as fm
from flax_modules import Decoder
from flax_modules.decoder import config_json, multimodal
from tests.attention.problems import runs
from tests.decoder import families
from tests.decoder.families import assert_agrees, edit_config, edit_tensors, expected, slow
from tests.decoder.test_families import padded_batch
from tests.decoder.test_multimodal import tensors
from tests.decoder.test_packing import SEGMENTS, apart, documents, loss_and_gradients
from tests.decoder.test_round_trips import assert_same_logits_there_and_back
from tests.lora.test_peft_folders import in_peft, train_in_peft
from tests.modules.meshes import on_mesh
from tests.support.accuracy import relative_error

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning:peft")]
on_cpu = pytest.mark.cpu

DENSE, EXPERTS, NEXT = "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"
AXES = "data", "fsdp", "expert", "context", "model"
IMAGE = families.VOCAB - 1
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 2, "out_hidden_size": 16}
call = jax.jit(Decoder.__call__)


@on_cpu
@pytest.mark.parametrize("family", [DENSE, slow(EXPERTS), slow(NEXT)])
def test_each_packed_document_has_the_logits_that_it_has_alone(family, saved):
    (reference, folder), segments = saved(family), runs([(0, 5), (1, 2), (2, 9)])
    ids = families.batch(1, 16)[0]
    ours = call(Decoder.from_pretrained(folder), ids, segment_ids=segments)
    for place in documents(segments):
        alone = reference(input_ids=torch.tensor(ids[place][None])).logits[0].detach().numpy()
        assert relative_error(ours[place], alone) < 1e-5, place


@on_cpu
@pytest.mark.parametrize(
    ("family", "shape", "kind", "options"),
    [
        slow(NEXT, (1, 1, 1, 2, 2), "explicit", {}),  # two devices share each key head
        slow(DENSE, (1, 2, 1, 2, 2), "auto", {"remat": True, "tiled_mlp": True, "scan_layers": True}),
        slow(DENSE, (1, 1, 1, 8, 1), "explicit", {}),  # more devices than heads
        slow(DENSE, (2, 1, 1, 3, 1), "auto", {}),
        slow(EXPERTS, (2, 1, 2, 1, 2), "auto", {"remat": True}),
        slow(EXPERTS, (1, 2, 2, 2, 1), "explicit", {"scan_layers": True}),
    ],
)
def test_packed_and_padded_rows_on_a_mesh(family, shape, kind, options, tmp_path, caplog):
    reference = families.random_model(family, **{} if family == DENSE else {"output_router_logits": False})
    reference.save_pretrained(tmp_path)
    ids, labels = families.batch()
    with on_mesh(shape, kind, AXES):
        ours = loss_and_gradients(Decoder.from_pretrained(tmp_path, **options), ids, labels, segment_ids=SEGMENTS)
    assert_agrees(ours, apart(reference, ids, labels, SEGMENTS))
    assert "gathers" not in caplog.text


@on_cpu
@pytest.mark.exhaustive
def test_padding_at_either_end_and_holes_in_the_mask(saved):
    reference, folder = saved(DENSE)
    model, (ids, labels, mask, their_labels) = Decoder.from_pretrained(folder), padded_batch()
    theirs = expected(reference, ids, their_labels, attention_mask=mask)
    assert_agrees(loss_and_gradients(model, ids, labels, attention_mask=mask), theirs)

    # In transformers a hole still fills a tap of the convolution and decays the state, so it gets the row without any.
    mask = np.random.default_rng(1).random(ids.shape) < 0.7
    for row, kept, ours in zip(ids, mask, np.asarray(call(model, ids, mask)), strict=True):
        arrays = {"input_ids": row[kept], "position_ids": np.flatnonzero(kept), "attention_mask": kept[kept]}
        alone = reference(**{name: torch.tensor(array[None]) for name, array in arrays.items()}).logits[0]
        assert relative_error(ours[kept], alone.detach().numpy()) < 1e-5


@on_cpu
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (DENSE, {"target_modules": "all-linear"}),
        slow(DENSE, {"target_modules": ["q_proj", "in_proj_a"], "modules_to_save": ["conv1d", "norm"]}),
        slow(NEXT, {"target_modules": ["q_proj", "in_proj_qkvz", "in_proj_ba", "out_proj", "shared_expert_gate"]}),
        slow(EXPERTS, {"target_modules": r".*(in_proj_qkv|shared_expert\.\w+_proj)"}),
    ],
    ids=str,
)
def test_pefts_adapter_loads_and_is_saved_again(family, settings, saved, tmp_path):
    base = saved(family)[1]
    theirs, model = train_in_peft(base, tmp_path / "theirs", **settings), Decoder.from_pretrained(base)
    fm.load_lora(model, tmp_path / "theirs")
    assert relative_error(call(model, families.batch()[0]), theirs) < 1e-5
    fm.save_lora(model, tmp_path / "ours")
    np.testing.assert_equal(
        *(safetensors.numpy.load_file(tmp_path / each / "adapter_model.safetensors") for each in ("ours", "theirs"))
    )
    assert relative_error(in_peft(base, tmp_path / "ours"), theirs) < 1e-5


def with_trained_adapters(folder, seed=0, targets=None):
    model, random = Decoder.from_pretrained(folder), np.random.default_rng(seed)
    fm.add_lora(model, 2, targets=targets, rngs=nnx.Rngs(seed))
    adapters = fm.export_lora(model)
    fm.load_lora(model, {name: each._replace(b=random.normal(0, 0.2, each.b.shape)) for name, each in adapters.items()})
    return model


@on_cpu
@pytest.mark.parametrize("family", [slow(DENSE), slow(EXPERTS), slow(NEXT)])
def test_our_adapters_load_in_peft_and_stack(family, saved, tmp_path):
    (reference, base), ids = saved(family), families.batch()[0]
    folders = [tmp_path / "all", tmp_path / "some"]
    for seed, targets in enumerate((None, ["in_proj_v", "output_gate"])):
        fm.save_lora(model := with_trained_adapters(base, seed, targets), folders[seed])
    theirs = np.stack([*(in_peft(base, folder) for folder in folders), families.logits(reference)])
    assert relative_error(call(model, ids), theirs[1]) < 1e-5
    with on_mesh((2, 2), names=("context", "model")):
        fm.stack_lora(model := Decoder.from_pretrained(base), folders)
        chosen = np.array([1, -1, 0, 0])
        assert relative_error(call(model, ids, adapter_ids=chosen), theirs[chosen, np.arange(4)]) < 1e-5


@on_cpu
def test_a_target_with_a_packed_layers_name_adapts_all_of_it(saved):
    chosen = fm.add_lora(
        Decoder.from_pretrained(saved(DENSE)[1]), 2, targets=["in_proj_qkv", "q_proj"], rngs=nnx.Rngs(0)
    )
    assert {name.rpartition(".")[2] for name in chosen} == {*(f"in_proj_{x}" for x in "qkv"), "q_proj", "output_gate"}


def load_whole(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")


def save_with_vision(text_model, folder, **options):
    text = text_model.config
    config = transformers.AutoConfig.for_model(
        text.model_type.removesuffix("_text"),
        text_config=text.to_dict(),
        vision_config=VISION | {"num_position_embeddings": 4},
        image_token_id=IMAGE,
        tie_word_embeddings=text.tie_word_embeddings,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text_model.model.state_dict())
    model.lm_head.load_state_dict(text_model.lm_head.state_dict())
    model.save_pretrained(folder, **options)
    edit_tensors(folder, {"mtp.fc.weight": np.ones((2, 3), np.float16)})


def logits_with_an_image(model):
    ids, pixels = (
        torch.tensor([[2, *[IMAGE] * 4, 5, 6]]),
        torch.randn(16, 24, generator=torch.Generator().manual_seed(0)),
    )
    inputs = {
        "pixel_values": pixels,
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
        "mm_token_type_ids": (ids == IMAGE).int(),
    }
    return model(input_ids=ids, **inputs).logits.detach().numpy()


@on_cpu
@pytest.mark.filterwarnings("error:RoPE ignores")
@pytest.mark.parametrize(("family", "original"), [(DENSE, True), slow(EXPERTS, True), slow(EXPERTS, False)])
def test_the_tower_and_the_draft_tensors_are_saved_again(family, original, saved, tmp_path):
    """transformers stores each expert apart in its original format, and two stacks otherwise."""
    (reference, _), whole, again = saved(family), tmp_path / "whole", tmp_path / "again"
    save_with_vision(reference, whole, save_original_format=original)
    model = Decoder.from_pretrained(whole)
    assert relative_error(call(model, families.batch()[0]), families.logits(reference)) < 1e-5
    model.save_pretrained(again)
    assert {name: tensor for name, tensor in tensors(again).items() if original or ".experts." not in name} == {
        name: tensor for name, tensor in tensors(whole).items() if original or ".experts." not in name
    }
    assert original or any(name.endswith("gate_up_proj") for name in tensors(whole))
    assert relative_error(*(logits_with_an_image(load_whole(folder)) for folder in (again, whole))) < 1e-5

    # This class drops the tower, and then saves the language model under its nested names.
    families.load_in_transformers(again).save_pretrained(tmp_path / "text")
    np.testing.assert_equal(Decoder.from_pretrained(tmp_path / "text").export_weights(), model.export_weights())


@on_cpu
def test_a_head_that_only_the_text_configuration_ties():
    entries = {"model_type": "qwen3_5", "text_config": {"tie_word_embeddings": True}}
    assert multimodal.text_entries(entries)["tie_word_embeddings"]


@on_cpu
@pytest.mark.exhaustive
def test_an_adapter_fits_the_whole_model_or_the_language_model_alone(saved, tmp_path):
    save_with_vision(saved(DENSE)[0], whole := tmp_path / "whole")
    ids, model = families.batch()[0], with_trained_adapters(whole)
    ours = call(model, ids)
    fm.save_lora(model, tmp_path / "nested")
    with pytest.raises(ValueError, match="not found in the base model"):
        in_peft(whole, tmp_path / "nested")
    model.config = dataclasses.replace(model.config, carried=None)
    fm.save_lora(model, tmp_path / "alone")
    for name, load in ("nested", load_whole), ("alone", families.load_in_transformers):
        theirs = peft.PeftModel.from_pretrained(load(whole), tmp_path / name)
        assert relative_error(families.logits(theirs), ours) < 1e-5
        theirs.save_pretrained(tmp_path / "theirs")
        fm.load_lora(again := Decoder.from_pretrained(whole), tmp_path / "theirs")
        assert relative_error(call(again, ids), ours) < 1e-5


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 70.0}


@on_cpu
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (DENSE, {"layer_types": None, "full_attention_interval": 2, "rope_parameters": YARN}),
        (DENSE, {"rope_parameters": YARN | {"partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}}),
        (NEXT, {"rope_parameters": None, "rope_theta": 50.0, "partial_rotary_factor": 0.5}),
    ],
    ids=str,
)
def test_settings_that_transformers_loads(family, changes, saved, tmp_path):
    edit_config(folder := shutil.copytree(saved(family)[1], tmp_path / "edited"), **changes)
    assert_same_logits_there_and_back(folder, tmp_path / "again")


@on_cpu
@pytest.mark.parametrize("family", [DENSE, EXPERTS])
def test_a_text_configuration_that_leaves_out_the_defaults(family):
    entries = multimodal.text_entries({"model_type": family.removesuffix("_text"), "text_config": {}})
    config_json.require_supported(entries)
    ours = json.loads(json.dumps(config_json.to_json(config_json.from_json(entries), "float32")))
    theirs = transformers.AutoConfig.for_model(family).to_dict()
    assert {name: ours[name] for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]}.keys() <= {
        "architectures"
    }


@on_cpu
@pytest.mark.parametrize("family", [slow(DENSE), slow(EXPERTS), slow(NEXT)])
def test_transformers_agrees_with_a_model_built_from_our_defaults(family, saved, tmp_path):
    sizes = {"vocab_size": families.VOCAB, "hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    sizes |= {} if family == DENSE else {"num_experts": 4, "num_experts_per_tok": 2}
    settings = Decoder.from_pretrained(saved(family)[1]).config.family_settings
    config = fm.DecoderConfig(
        model_type=family, num_hidden_layers=4, initializer_range=0.3, family_settings=settings, **sizes
    )
    (model := Decoder(config, rngs=nnx.Rngs(0))).save_pretrained(tmp_path)
    theirs = families.logits(families.load_in_transformers(tmp_path))
    assert relative_error(call(model, families.batch()[0]), theirs) < 1e-4


@on_cpu
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "gelu"}, "activation='gelu_exact' would follow the convolution"),
        ({"linear_num_key_heads": 3}, "linear_num_key_heads=3 must divide linear_num_value_heads=4"),
        ({"linear_conv_kernel_dim": 0}, "linear_conv_kernel_dim=0"),
        ({"linear_key_head_dim": 10**10}, r"in_proj_qkv\.weight has shape \(40, 16\)"),
        ({"layer_types": ["sliding_attention", "full_attention"]}, r"layer_types\[0\]='sliding_attention'"),
    ],
    ids=str,
)
def test_settings_that_are_refused(changes, message, saved, tmp_path):
    edit_config(folder := shutil.copytree(saved(DENSE)[1], tmp_path / "edited"), **changes)
    with pytest.raises(ValueError, match=message):
        Decoder.from_pretrained(folder)


@on_cpu
def test_other_families_refuse_linear_attention(saved):
    with pytest.raises(ValueError, match=r"layer_types\[0\]='linear_attention'"):
        dataclasses.replace(Decoder.from_pretrained(saved("qwen3")[1]).config, layer_types=["linear_attention"] * 2)
