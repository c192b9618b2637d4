"""The example's export survives a kill at any point."""

import argparse
import os
import pathlib
import shutil

import jax
import numpy as np
import pytest
import tokenizers
from flax import nnx

import flax_modules as fm
from examples.export import export
from examples.tokenizing import new_tokenizer
from tests.project.example_output import refusal

pytestmark = pytest.mark.cpu


def test_a_kill_at_any_point_leaves_weights_beside_their_own_tokenizer(tmp_path, monkeypatch):
    config = fm.DecoderConfig(
        vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    shapes, folder = nnx.eval_shape(lambda: fm.Decoder(config, rngs=nnx.Rngs(0))), tmp_path / "export"

    def export_version(version):
        model = jax.tree.map(lambda leaf: jax.device_put(np.full(leaf.shape, version, leaf.dtype)), shapes)
        tokenizer = new_tokenizer("")
        tokenizer.add_tokens([f"version {version}"])
        export(model, tokenizer, argparse.Namespace(export=folder, model=None, lora_rank=None))

    # A kill runs no handler, so it leaves what a copy made at that moment holds.
    left = []

    def after_a_copy(change):
        def copy_and_change(*args, **kwargs):
            left.append(shutil.copytree(folder, tmp_path / str(len(left))))
            return change(*args, **kwargs)

        return copy_and_change

    export_version(1)
    (folder / "chat_template.jinja").write_text("of version 1")
    with monkeypatch.context() as patch:
        for owner, name in [(os, "replace"), (os, "rename"), (os, "unlink"), (pathlib.Path, "write_bytes")]:
            patch.setattr(owner, name, after_a_copy(getattr(owner, name)))
        export_version(2)

    versions = []
    for copy in [*left, folder]:
        weights = jax.tree.leaves(fm.Decoder.from_pretrained(copy))
        (version,) = {np.max(weight) for weight in jax.device_get(weights)}
        assert tokenizers.Tokenizer.from_file(str(copy / "tokenizer.json")).id_to_token(256) == f"version {version:.0f}"
        assert (copy / "chat_template.jinja").exists() == (version == 1)
        versions.append(version)
    assert versions == sorted(versions)
    assert set(versions[:-1]) == {1, 2}


def test_a_folder_that_holds_an_adapter_is_refused_before_training(tmp_path, capsys):
    (tmp_path / "adapter_config.json").write_text("{}")
    assert "--export holds an adapter" in refusal(capsys, "--export", tmp_path)
