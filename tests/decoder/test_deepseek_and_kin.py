"""DeepSeek V3, GLM and Ministral 3 in their own parts, and their checkpoints as they are published."""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers
from flax import nnx

import flax_modules as fm
from flax_modules import Decoder
from flax_modules.decoder import config_json
from tests.decoder import families
from tests.decoder.families import edit_config, edit_tensors, logits
from tests.decoder.test_multimodal import tensors
from tests.modules.meshes import on_mesh
from tests.support import kernels
from tests.support.accuracy import relative_error

pytestmark = [pytest.mark.cpu, pytest.mark.ecosystem, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

LATENT = "deepseek_v3", "glm4_moe_lite"
KIN = *LATENT, "glm4_moe", "ministral3"


def our_logits(model):
    return jax.jit(Decoder.__call__)(model, families.batch()[0])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("deepseek_v3", {"mscale": 0, "mscale_all_dim": 0, "attention_factor": 1.0}),
        ("ministral3", {"llama_4_scaling_beta": 0.0}),
    ],
)
def test_the_scale_of_the_scores_matters_to_these_weights(family, change, saved):
    rope = families.SETTINGS[family]["rope_parameters"] | change
    assert relative_error(logits(families.random_model(family, rope_parameters=rope)), logits(saved(family)[0])) > 0.05


@pytest.mark.exhaustive
@pytest.mark.parametrize("query_rank", [None, 16])
def test_fp8_reaches_every_projection_of_latent_attention(query_rank):
    sizes = {"nope_head_dim": 16, "rope_head_dim": 16, "value_head_dim": 16}
    spec = fm.LatentSpec(num_heads=2, key_value_rank=16, query_rank=query_rank, **sizes)
    x, cotangent = jax.random.normal(jax.random.key(0), (2, 2, 16, 32), jnp.bfloat16)
    context = fm.Context({"global": fm.RopeSpec(16, 100.0).tables(np.arange(16)[None])})

    def gradients(fp8):
        layer = spec.build(32, fm.LayerOptions(rngs=nnx.Rngs(0), dtype=jnp.bfloat16, fp8=fp8))
        assert {each.fp8 for _, each in nnx.iter_modules(layer) if isinstance(each, fm.Linear)} == {fp8}
        return jax.jit(jax.grad(lambda layer: (layer(x, context) * cotangent).sum()))(layer).export_weights()

    errors = jax.tree.map(relative_error, gradients("always"), gradients(False))
    assert all(0.01 < error < 0.2 for error in errors.values()), errors


@pytest.mark.exhaustive
@pytest.mark.lowering
def test_latent_attention_at_deepseeks_head_sizes_lowers_to_the_kernels(choices):
    spec = fm.LatentSpec(num_heads=4, key_value_rank=512, query_rank=768)
    options = {"dtype": jnp.bfloat16, "implementation": "mosaic"}
    layer = nnx.eval_shape(lambda: spec.build(256, fm.LayerOptions(rngs=nnx.Rngs(0), **options)))

    def loss(layer, x):
        context = fm.Context({"global": fm.RopeSpec(64, 100.0).tables(jnp.arange(512)[None])})
        return layer(x, context).astype(jnp.float32).sum()

    assert kernels.kernel_count(kernels.lower_for_h100(jax.grad(loss), layer, jnp.zeros((1, 512, 256), jnp.bfloat16)))
    assert ("dot_product_attention", "mosaic") in choices()
    assert {path for op, path in choices() if op != "rope_tables"} == {"mosaic"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", KIN[:3])
def test_a_draft_layer_and_the_float32_bias_are_saved_again(family, saved, tmp_path):
    folder = shutil.copytree(saved(family)[1], tmp_path / "source")
    names = "eh_proj.weight", "shared_head.head.weight", "mlp.gate.e_score_correction_bias", "embed_tokens.weight"
    edit_tensors(folder, {f"model.layers.2.{name}": np.ones(3, np.float16) for name in names})
    edit_config(folder, num_nextn_predict_layers=1)
    Decoder.from_pretrained(folder, scan_layers=True).save_pretrained(tmp_path / "same")
    Decoder.from_pretrained(folder, param_dtype=jnp.bfloat16).save_pretrained(tmp_path / "narrow")
    before, narrow = tensors(folder), tensors(tmp_path / "narrow")
    assert tensors(tmp_path / "same") == before
    kept = {name for name in before if narrow[name] == before[name]}
    assert kept == {name for name in before if name.startswith("model.layers.2.") or "e_score" in name}


@pytest.mark.exhaustive
def test_ministrals_vision_tower_is_saved_again(saved, tmp_path):
    text, load = saved("ministral3")[0], transformers.AutoModelForImageTextToText.from_pretrained
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Mistral3Config(text_config=text.config.to_dict(), vision_config=vision, image_token_index=99)
    whole = transformers.Mistral3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(folder := tmp_path / "whole")
    theirs, model = logits(load(folder)), Decoder.from_pretrained(folder)
    assert relative_error(our_logits(model), theirs) < 1e-5
    model.save_pretrained(tmp_path / "again")
    assert tensors(tmp_path / "again") == tensors(folder)
    np.testing.assert_array_equal(logits(load(tmp_path / "again")), theirs)

    edit_config(folder, text_config=text.config.to_dict() | {"model_type": "mistral"})
    with pytest.raises(ValueError, match="text_config has model_type='mistral'"):
        Decoder.from_pretrained(folder)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", KIN)
def test_transformers_loads_a_model_built_from_a_bare_configuration(family, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    experts = {} if family == "ministral3" else {"num_experts": 16, "num_experts_per_tok": 2}
    config = fm.DecoderConfig(model_type=family, vocab_size=families.VOCAB, initializer_range=0.05, **sizes, **experts)
    (model := Decoder(config, rngs=nnx.Rngs(0))).save_pretrained(tmp_path)
    assert relative_error(our_logits(model), logits(families.load_in_transformers(tmp_path))) < 1e-5
    assert Decoder.from_pretrained(tmp_path).config.spec.blocks == config.spec.blocks


@pytest.mark.parametrize("family", KIN)
def test_a_file_without_an_entry_has_transformers_default(family):
    whole = json.loads(transformers.AutoConfig.for_model(family, num_attention_heads=32).to_json_string())
    whole |= {"num_key_value_heads": 32} if family in LATENT else {}
    bare = {name: whole[name] for name in ("model_type", *config_json.SIZES)}
    ours, theirs = (config_json.from_json(entries) for entries in (bare, whole))
    assert (ours.spec.blocks, ours.pad_token_id) == (theirs.spec.blocks, theirs.pad_token_id)
    np.testing.assert_array_equal(*(each.rope_tables(np.array([30000])) for each in (ours, theirs)))


@pytest.mark.parametrize(
    ("family", "entries", "message"),
    [
        ("deepseek_v3", {"n_group": 5}, "n_group=5 and topk_group=2"),
        ("deepseek_v3", {"topk_group": 5}, "n_group=4 and topk_group=5"),
        ("deepseek_v3", {"num_experts_per_tok": 7}, "leaves 6 experts, and a token chooses 7"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func='softmax'"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method='greedy'"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq=2"),
        ("deepseek_v3", {"first_k_dense_replace": None}, "first_k_dense_replace=None"),
        ("deepseek_v3", {"num_key_value_heads": 2}, "num_key_value_heads=2"),
        ("deepseek_v3", {"qk_rope_head_dim": 7}, "qk_rope_head_dim=7"),
        ("deepseek_v3", {"head_dim": 4}, "head_dim=4 and qk_rope_head_dim=8"),
        ("deepseek_v3", {"kv_lora_rank": 0}, "kv_lora_rank=0"),
        ("deepseek_v3", {"v_head_dim": 5}, r"(kv_b|o)_proj\.weight has shape"),
        ("deepseek_v3", {"rope_scaling": {"type": "linear", "factor": 2.0, "mscale_all_dim": 1}}, "mscale_all_dim"),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse"]}, "mlp_layer_types"),
        ("glm4_moe", {"routed_scaling_factor": "2"}, "routed_scaling_factor='2'"),
        ("glm4_moe", {"n_shared_experts": 0}, "n_shared_experts=0"),
        ("ministral3", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "original_max_position_embeddings=None"),
        ("ministral3", {"rope_parameters": {"llama_4_scaling_beta": None}}, "llama_4_scaling_beta=None"),
    ],
)
def test_a_bad_configuration_is_refused_by_name(family, entries, message, saved, tmp_path):
    edit_config(folder := shutil.copytree(saved(family)[1], tmp_path / "model"), **entries)
    with pytest.raises(ValueError, match=message):
        Decoder.from_pretrained(folder)


def test_what_the_files_or_the_mesh_cannot_hold_is_refused(saved):
    config = config_json.from_json(json.loads((saved("deepseek_v3")[1] / "config.json").read_text()))
    with pytest.raises(ValueError, match=r"mlp_only_layers=\(1,\) must be the first layers"):
        dataclasses.replace(config, mlp_only_layers=(1,))
    for axis, message in ("model", "num_heads=4 cannot be split"), ("fsdp", "key_value_rank=12 cannot be split"):
        with on_mesh((8,), names=(axis,)), pytest.raises(ValueError, match=message):
            nnx.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0)))
