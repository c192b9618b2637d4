"""Gemma 4 computes what transformers does: per-layer embeddings, shared keys and values, and experts beside an MLP."""

import dataclasses
import functools
import json
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import peft
import pytest
import torch
import transformers
from flax import nnx

import flax_modules as fm
from examples import accumulation
from flax_modules import Decoder
from flax_modules.decoder import config_json, multimodal
from flax_modules.decoder.config import FULL, SLIDING
from flax_modules.decoder.families.gemma4 import Gemma4Settings
from tests.decoder import families
from tests.decoder.families import assert_agrees, edit_config, edit_tensors, expected, loss_and_gradients, slow
from tests.decoder.test_drawn_meshes import AXES
from tests.decoder.test_families import padded_batch
from tests.decoder.test_multimodal import tensors
from tests.lora.test_peft_folders import in_peft, train_in_peft
from tests.modules.meshes import on_mesh
from tests.support.accuracy import relative_error
from tests.support.kernels import kernel_count, lower_for_h100
from tests.support.offline import absent_gpus

pytestmark = [pytest.mark.cpu, pytest.mark.ecosystem, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

TEXT, UNIFIED = "gemma4_text", "gemma4_unified_text"
DENSE = {"enable_moe_block": False, "attention_k_eq_v": False}
# A loop before the two layers that share, and one after them. With larger weights or narrower per-layer inputs, so
# many layers would turn one rounding of the weights into over 1e-4 of transformers' own gradients.
DEEP = {"num_hidden_layers": 10, "layer_types": [SLIDING, FULL] * 5, "num_kv_shared_layers": 4, "scale": 0.15}
VARIANTS = {
    "all": (TEXT, {}),
    "short": (TEXT, {"num_hidden_layers": 2, "layer_types": [FULL] * 2, "num_kv_shared_layers": 1}),
    "deep": (TEXT, DEEP | DENSE | {"hidden_size_per_layer_input": 22}),
    "like E2B": (TEXT, {"num_key_value_heads": 1, "num_global_key_value_heads": 4, "global_head_dim": 16, **DENSE}),
    "like 26B": (TEXT, {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "num_global_key_value_heads": 1}),
    "untied": (TEXT, {"tie_word_embeddings": False, "hidden_activation": "silu", "global_head_dim": 8}),
    "unified": (UNIFIED, {"num_hidden_layers": 7, "num_kv_shared_layers": 1, "use_double_wide_mlp": True}),
}
SIZES = {"vocab_size": 67, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 4}
E2B = {"hidden_size": 1536, "intermediate_size": 6144, "num_key_value_heads": 1, "use_double_wide_mlp": True}


@pytest.fixture(autouse=True)
def _same_draws():
    """PEFT's first factors and the towers' weights would otherwise depend on the tests before."""
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def variant(tmp_path_factory):
    """A function from a key of VARIANTS to a transformers model, and the folder that it saved itself to."""

    @functools.cache
    def save(name):
        family, changes = VARIANTS[name]
        model, folder = (
            families.with_soft_scores(families.random_model(family, **changes)),
            tmp_path_factory.mktemp("gemma4"),
        )
        model.save_pretrained(folder)
        return model, folder

    return save


def read(**entries):
    entries = multimodal.text_entries({"model_type": TEXT} | entries)
    config_json.require_supported(entries)
    return config_json.from_json(entries)


def abstract(config, **options):
    return nnx.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0), **options))


def our_logits(model, **arrays):
    return jax.jit(Decoder.__call__)(model, families.batch()[0], **arrays)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("short", {"remat": True, "scan_layers": True}),
        *(slow(name, {}) for name in ("like E2B", "untied", "unified")),
        slow("like 26B", {"scan_layers": True, "tiled_mlp": True}),
        slow("deep", {"scan_layers": True}),
        slow("deep", {"scan_layers": True, "remat": True}),
        slow("all", {"remat": jax.checkpoint_policies.save_only_these_names("attention")}),
    ],
    ids=str,
)
def test_loss_gradients_and_logits(name, options, variant):
    reference, folder = variant(name)
    model, theirs = Decoder.from_pretrained(folder, **options), expected(reference, *families.batch())
    assert_agrees(loss_and_gradients(model, *families.batch()), theirs)
    assert relative_error(our_logits(model), theirs[2]) < 1e-5


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "shape", "kind", "options"),
    [
        ("all", (1, 2, 2, 1, 2), "explicit", {"remat": True}),
        ("all", (2, 1, 1, 2, 2), "auto", {}),
        ("all", (1, 1, 1, 1, 1), "explicit", {}),
        ("deep", (1, 2, 1, 2, 2), "explicit", {"scan_layers": True, "remat": True}),
        ("deep", (1, 2, 1, 1, 4), "auto", {"scan_layers": True}),
        ("like E2B", (1, 1, 1, 1, 8), "explicit", {}),  # more devices than heads
        ("like E2B", (2, 1, 1, 4, 1), "explicit", {}),
        ("like 26B", (1, 1, 4, 1, 2), "auto", {"scan_layers": True}),
    ],
    ids=str,
)
def test_a_padded_batch_on_a_mesh(name, shape, kind, options, variant, caplog):
    reference, folder = variant(name)
    ids, labels, mask, their_labels = padded_batch()
    with on_mesh(shape, kind, AXES):
        ours = loss_and_gradients(model := Decoder.from_pretrained(folder, **options), ids, labels, mask)
    assert_agrees(ours, expected(reference, ids, their_labels, attention_mask=mask))
    assert "gathers" not in caplog.text
    for each in (model, ours[1]) if name != "like 26B" else ():
        table = each.stem.embed_tokens_per_layer.embedding[...]
        assert table.sharding.is_equivalent_to(model.embed_tokens.embedding[...].sharding, 2)
        assert table.addressable_shards[0].data.size == table.size // np.prod(shape[1:])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "manual"), [("deep", {"fsdp", "model"}), ("deep", {"fsdp"}), ("all", {"fsdp", "model"})]
)
def test_inside_the_callers_shard_map(name, manual, variant):
    reference, folder = variant(name)
    with on_mesh((2, 2), names=("fsdp", "model")):
        model = Decoder.from_pretrained(folder, scan_layers=True)
        specs = jax.tree.map(lambda x: jax.P(*(axis if axis in manual else None for axis in x.sharding.spec)), model)
        loss = jax.shard_map(
            lambda model, batch: model.loss(*batch, data_axis="fsdp"),
            in_specs=(specs, jax.P("fsdp")),
            out_specs=jax.P(),
            axis_names=manual,
        )
        ours = jax.jit(jax.value_and_grad(loss))(model, jax.device_put(families.batch(), jax.P("fsdp")))
    assert_agrees(ours, expected(reference, *families.batch()))


@pytest.mark.exhaustive
def test_microbatches_whose_gradients_stay_unreduced(variant):
    (reference, folder), (ids, labels) = variant("short"), families.batch()
    with on_mesh((2, 2)):
        model = Decoder.from_pretrained(folder)
        step = jax.jit(lambda model, batch: accumulation.loss_and_gradients(model, nnx.Variable, batch, 2))
        loss, gradients = step(model, {"ids": ids, "labels": labels})
        nnx.update(model, gradients)
    assert_agrees((loss, model), expected(reference, ids, labels))


@pytest.mark.exhaustive
def test_packed_documents_stay_apart_under_a_mask_of_ones(tmp_path):
    (reference := families.random_model(TEXT, global_head_dim=512, scale=0.1)).save_pretrained(tmp_path)
    ids, segments = families.batch()[0], np.tile(np.repeat([0, 1], [5, 7]), (4, 1))
    ours = our_logits(Decoder.from_pretrained(tmp_path), attention_mask=np.ones_like(ids), segment_ids=segments)
    alone = [reference(input_ids=torch.tensor(part)).logits.detach().numpy() for part in np.split(ids, [5], axis=1)]
    assert relative_error(ours, np.concatenate(alone, axis=1)) < 1e-5


@pytest.mark.exhaustive
def test_bfloat16_is_as_accurate_as_transformers_and_fp8_is_near(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "global_head_dim": 32}
    (reference := families.with_soft_scores(families.random_model(TEXT, scale=0.05, **sizes, **DENSE))).save_pretrained(
        tmp_path
    )
    exact, rounded = expected(reference, *families.batch()), expected(reference.bfloat16(), *families.batch())

    def error(gradients):
        return relative_error(
            *(np.concatenate([each[name].ravel() for name in exact[1]]) for each in (gradients, exact[1]))
        )

    plain, fp8 = (
        loss_and_gradients(Decoder.from_pretrained(tmp_path, dtype=jnp.bfloat16, fp8=fp8), *families.batch())[1]
        for fp8 in (False, "always")
    )
    assert error(plain.export_weights()) < 2 * error(rounded[1])
    # E4M3 has four bits fewer than bfloat16.
    assert error(plain.export_weights()) < error(fp8.export_weights()) < 2**4 * error(rounded[1])


def test_the_routers_statistics_cover_every_layer(variant):
    model = Decoder.from_pretrained(variant("short")[1])
    _, routing = jax.eval_shape(lambda: model.loss(*families.batch(), return_router_statistics=True))
    assert routing.load.shape == (2, 4)


@pytest.mark.exhaustive
def test_no_optimiser_moves_the_blocks_factors(variant):
    model = Decoder.from_pretrained(variant("short")[1])
    before, optimizer = model.export_weights(), nnx.Optimizer(model, optax.adamw(0.1), wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.grad(Decoder.loss)(model, families.batch()[0])))
    step(model, optimizer)
    unmoved = [name for name, value in model.export_weights().items() if (value == before[name]).all()]
    assert unmoved == [f"model.layers.{index}.layer_scalar" for index in range(2)]


@pytest.mark.parametrize("scan_layers", [slow(False), True])
def test_remat_keeps_a_blocks_input_and_embedding_and_no_copy_of_what_is_shared(scan_layers):
    def kept_per_token(readers):
        sizes = SIZES | {"num_hidden_layers": 1 + readers, "layer_types": [FULL] * (1 + readers), "head_dim": 4}
        config = read(**sizes, num_kv_shared_layers=readers, hidden_size_per_layer_input=2, global_head_dim=64)
        model = abstract(config, remat=True, scan_layers=scan_layers)
        kept = jax.eval_shape(lambda m: jax.vjp(lambda m: m.hidden_states(np.zeros((1, 101), int)), m)[1], model)
        return sum(leaf.size for leaf in jax.tree.leaves(kept) if 101 in leaf.shape) // 101

    assert kept_per_token(3) - kept_per_token(2) < 2 * SIZES["hidden_size"]


@pytest.mark.exhaustive
@pytest.mark.lowering
@pytest.mark.parametrize("implementation", [None, "mosaic"])
def test_e2bs_heads_lower_for_an_h100(implementation, choices):
    config = read(**E2B, num_hidden_layers=4, layer_types=[SLIDING, FULL] * 2, num_kv_shared_layers=2)
    mesh = jax.sharding.Mesh(absent_gpus(1), ("device",))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        model = abstract(config, dtype=jnp.bfloat16, remat=True, implementation=implementation)
        ids = jax.ShapeDtypeStruct((1, 8192), jnp.int32)
        text = lower_for_h100(jax.grad(lambda model, ids: model.loss(ids, segment_ids=ids)), model, ids)
    assert kernel_count(text)
    assert {path for op, path in choices() if op == "dot_product_attention"} == {"mosaic"}
    assert {path for op, path in choices() if op in ("rope", "geglu", "gated_mlp")} == {"mosaic"}


@pytest.mark.parametrize("name", ["all", *map(slow, ["deep", "like 26B", "untied", "unified"])])
def test_a_save_has_the_tensors_and_entries_that_were_loaded(name, variant, tmp_path):
    reference, folder = variant(name)
    (model := Decoder.from_pretrained(folder, scan_layers=name == "deep")).save_pretrained(tmp_path)
    assert tensors(tmp_path) == tensors(folder)
    before, after = (json.loads((each / "config.json").read_text()) for each in (folder, tmp_path))
    unused = ("num_experts", "top_k_experts", "moe_intermediate_size") if name == "deep" else ()
    assert {key for key in before if before[key] != after.get(key, "lost")} == {
        "dtype",
        "transformers_version",
        *unused,
    }
    np.testing.assert_array_equal(families.logits(families.load_in_transformers(tmp_path)), families.logits(reference))
    assert Decoder.from_pretrained(tmp_path).config.spec == model.config.spec


@pytest.mark.exhaustive
def test_transformers_agrees_with_a_model_built_here(tmp_path):
    settings = Gemma4Settings(
        global_head_dim=8, num_global_key_value_heads=2, vocab_size_per_layer_input=70, hidden_size_per_layer_input=4
    )
    experts = {"num_experts": 4, "num_experts_per_tok": 2}
    config = fm.DecoderConfig(model_type=TEXT, **SIZES, **experts, initializer_range=0.3, family_settings=settings)
    (model := Decoder(config, rngs=nnx.Rngs(0))).save_pretrained(tmp_path)
    assert relative_error(our_logits(model), families.logits(families.load_in_transformers(tmp_path))) < 1e-5


def test_unused_projections_of_the_layers_that_share_are_saved_again(variant, tmp_path):
    folder = shutil.copytree(variant("all")[1], tmp_path / "theirs")
    edit_tensors(folder, {f"model.layers.2.self_attn.{name}.weight": np.ones(3) for name in ("k_norm", "v_proj")})
    Decoder.from_pretrained(folder).save_pretrained(tmp_path / "ours")
    assert tensors(tmp_path / "ours") == tensors(folder)
    edit_config(folder, num_kv_shared_layers=1)
    with pytest.raises(ValueError, match=r"lacks model\.layers\.2\.self_attn\.k_proj"):
        Decoder.from_pretrained(folder)


@pytest.mark.parametrize("family", [TEXT, UNIFIED])
@pytest.mark.parametrize(
    "entries",
    [
        {},
        {"num_hidden_layers": 8, "global_head_dim": 64, "num_global_key_value_heads": 2},
        {
            "num_hidden_layers": 2,
            "layer_types": [SLIDING] * 2,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        },
        {"num_hidden_layers": 7, "per_layer_config": {key: {"num_key_value_heads": 2} for key in "56"}},
        {"num_hidden_layers": 2, "per_layer_config": {}, "global_head_dim": 64},
    ],
    ids=str,
)
def test_a_configuration_means_what_it_does_in_transformers(family, entries):
    theirs = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(entries)))
    ours = read(model_type=family.removesuffix("_text"), text_config=entries)
    for block, layer, kind in zip(ours.spec.blocks, theirs.per_layer_config, theirs.layer_types, strict=True):
        assert (block.mixer.head_dim, block.mixer.num_key_value_heads) == (layer.head_dim, layer.num_key_value_heads)
        assert block.mixer.window == (theirs.sliding_window if kind == SLIDING else None)
        assert block.layer_input_size == getattr(theirs, "hidden_size_per_layer_input", 0)
    written = config_json.to_json(ours, "float32")
    for name, value in theirs.to_dict().items():
        assert written.get(name, value) == value or name in ("architectures", "transformers_version"), name


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention='all'"),
        ({"num_kv_shared_layers": 25}, "num_kv_shared_layers=25 leaves no layer of 'full_attention'"),
        ({"num_kv_shared_layers": 40}, "num_kv_shared_layers=40 leaves no layer"),
        ({"num_kv_shared_layers": -1}, "num_kv_shared_layers=-1"),
        ({"global_head_dim": 7}, "global_head_dim=7"),
        ({"attention_k_eq_v": "no"}, "attention_k_eq_v='no'"),
        ({"attention_k_eq_v": True, "num_global_key_value_heads": 3}, "num_global_key_value_heads=3 must divide"),
        ({"hidden_size_per_layer_input": 2.5}, "hidden_size_per_layer_input=2.5"),
        ({"vocab_size_per_layer_input": 0}, "vocab_size_per_layer_input=0"),
        ({"enable_moe_block": True, "num_experts": 4, "moe_intermediate_size": 8}, "top_k_experts=None"),
        ({"per_layer_config": {"5": {"head_dim": 64}}}, "per_layer_config=.* is not supported"),
        ({"per_layer_config": {"0": {"head_dim": 64}}}, "per_layer_config=.* is not supported"),
        (
            {"num_hidden_layers": 2, "per_layer_config": {"1": {"skip": ["mlp"]}}},
            "per_layer_config=.* is not supported",
        ),
        ({"per_layer_config": [1]}, r"per_layer_config=\[1\]"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rope_scaling="),
        ({"rope_parameters": {"rope_type": "default"}}, "rope_parameters="),
        ({"layer_types": ["linear_attention"] * 30}, r"layer_types\[0\]"),
        ({"layer_types": 3}, "layer_types=3"),
    ],
    ids=str,
)
def test_a_bad_configuration_is_refused_by_name(entries, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read(**entries)


def test_a_window_in_the_last_layer_is_refused():
    with pytest.raises(ValueError, match="layer_types=None must end in 'full_attention'"):
        fm.DecoderConfig(model_type=TEXT, **SIZES, sliding_window=4)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "scan_layers"), [("all", False), ("deep", True)])
def test_we_adapt_what_peft_does_and_choose_adapters_by_row(name, scan_layers, variant, tmp_path):
    base = variant(name)[1]
    theirs = train_in_peft(base, tmp_path / "theirs", target_modules="all-linear")
    model = Decoder.from_pretrained(base, scan_layers=scan_layers)
    assert set(fm.add_lora(model, 1, rngs=nnx.Rngs(0))) == {
        re.sub(r"base_model\.model\.|\.lora_.*", "", key) for key in peft.load_peft_weights(str(tmp_path / "theirs"))
    }
    fm.stack_lora(model, [tmp_path / "theirs"])
    chosen = np.array([0, -1, -1, 0])
    mixed = np.where(chosen[:, None, None] == 0, theirs, families.logits(variant(name)[0]))
    assert relative_error(our_logits(model, adapter_ids=chosen), mixed) < 1e-5


@pytest.mark.exhaustive
@pytest.mark.parametrize("has_towers", [False, True])
def test_adapters_on_the_experts_travel_too(has_towers, variant, tmp_path):
    reference, base = variant("short")
    if has_towers:
        save_with_towers(reference, base := tmp_path / "whole")
    targets = {
        "target_modules": ["mlp.up_proj"] * (not has_towers),
        "target_parameters": ["gate_up_proj", "experts.down_proj"],
    }
    theirs, model = train_in_peft(base, tmp_path / "theirs", **targets), Decoder.from_pretrained(base)
    assert relative_error(theirs, families.logits(reference)) > 0.1
    fm.load_lora(model, tmp_path / "theirs")
    assert relative_error(our_logits(model), theirs) < 1e-5
    fm.save_lora(model, tmp_path / "ours")
    assert relative_error(in_peft(base, tmp_path / "ours"), theirs) < 1e-5


def save_with_towers(text_model, folder):
    family = text_model.config.model_type.removesuffix("_text")
    tower = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = tower | {"intermediate_size": 8, "num_key_value_heads": 2, "head_dim": 4, "use_clipped_linears": True}
    vision |= {"patch_size": 2, "position_embedding_size": 4}
    audio = tower | {"subsampling_conv_channels": [4, 4], "output_proj_dims": 8}
    if family == "gemma4_unified":
        vision, audio = {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8}, {}
    text = text_model.config.to_dict()
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision, audio_config=audio)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text_model.model.state_dict())
    model.save_pretrained(folder)
    return families.logits(families.load_in_transformers(folder))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["short", "unified"])
def test_vision_and_audio_are_saved_again_and_keep_their_adapters(name, variant, tmp_path):
    theirs = save_with_towers(variant(name)[0], whole := tmp_path / "whole")
    model = Decoder.from_pretrained(whole)
    assert relative_error(our_logits(model), theirs) < 1e-5
    model.save_pretrained(tmp_path / "again")
    assert tensors(tmp_path / "again") == tensors(whole)
    assert all(any(part in key for key in tensors(whole)) for part in ("vision", "audio"))
    np.testing.assert_array_equal(families.logits(families.load_in_transformers(tmp_path / "again")), theirs)

    adapted = train_in_peft(whole, tmp_path / "theirs", target_modules="all-linear")
    fm.load_lora(model, tmp_path / "theirs")
    fm.save_lora(model, tmp_path / "ours")
    assert relative_error(in_peft(whole, tmp_path / "ours"), adapted) < 1e-5
    fm.merge_lora(model)
    model.save_pretrained(tmp_path / "merged")
    ours = families.load_in_transformers(tmp_path / "merged").state_dict()
    merged = peft.PeftModel.from_pretrained(
        families.load_in_transformers(whole), tmp_path / "theirs"
    ).merge_and_unload()
    torch.testing.assert_close(ours, merged.state_dict())

    model.config = dataclasses.replace(model.config, carried=None)
    model.save_pretrained(tmp_path / "text")
    assert relative_error(families.logits(families.load_in_transformers(tmp_path / "text")), adapted) < 1e-5
