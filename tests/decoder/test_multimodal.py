"""The text model of a Gemma 3 checkpoint that also has a vision tower."""

import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
import transformers

from flax_modules import Decoder
from flax_modules.decoder import config_json, multimodal
from tests.decoder import families
from tests.support.accuracy import relative_error

pytestmark = [pytest.mark.cpu, pytest.mark.ecosystem, pytest.mark.filterwarnings("ignore:.*has a vision tower")]

VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def save_with_vision(text_model, folder, *, tied=True, **options):
    config = transformers.Gemma3Config(
        text_config=text_model.config.to_dict(),
        vision_config=VISION | {"image_size": 4, "patch_size": 2},
        mm_tokens_per_image=4,
        tie_word_embeddings=tied,
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(text_model.model.state_dict())
    model.save_pretrained(folder, **options)
    return families.logits(families.load_in_transformers(folder))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("tied", "original"), [(True, True), (False, True), (False, False)])
def test_it_has_the_logits_of_the_whole_model_there_and_back(tied, original, saved, tmp_path):
    expected = save_with_vision(saved("gemma3_text")[0], tmp_path / "whole", tied=tied, save_original_format=original)
    with pytest.warns(UserWarning, match="vision tower, which is neither loaded nor saved"):
        model = Decoder.from_pretrained(tmp_path / "whole")
    assert relative_error(jax.jit(Decoder.__call__)(model, families.batch()[0]), expected) < 1e-5
    model.save_pretrained(tmp_path / "text")
    assert relative_error(families.logits(families.load_in_transformers(tmp_path / "text")), expected) < 1e-5


def test_saving_over_the_vision_tower_is_refused(saved, tmp_path):
    save_with_vision(saved("gemma3_text")[0], whole := tmp_path / "whole")
    before, model = shutil.copytree(whole, tmp_path / "before"), Decoder.from_pretrained(whole)
    np.testing.assert_equal(model.export_weights(), Decoder.from_pretrained(saved("gemma3_text")[1]).export_weights())
    with pytest.raises(ValueError, match="vision tower, which would be lost"):
        model.save_pretrained(whole)
    np.testing.assert_equal(*(safetensors.numpy.load_file(each / "model.safetensors") for each in (whole, before)))


def test_a_text_configuration_that_leaves_out_the_defaults():
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    text["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    entries = multimodal.text_entries({"model_type": "gemma3", "text_config": text, "eos_token_id": [1, 106]})
    config_json.require_supported(entries)
    ours, theirs = config_json.from_json(entries), transformers.Gemma3Config(text_config=text).text_config
    for name in ("vocab_size", "num_attention_heads", "num_key_value_heads", "head_dim", "query_pre_attn_scalar"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert list(ours.layer_types) == theirs.layer_types
    assert theirs.rope_parameters == {
        "full_attention": {"rope_theta": ours.rope_theta, **ours.rope_scaling},
        "sliding_attention": {"rope_theta": ours.rope_local_base_freq, "rope_type": "default"},
    }
    assert ours.extras["eos_token_id"] == [1, 106]
