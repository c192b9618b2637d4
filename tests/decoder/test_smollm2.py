"""A real checkpoint, which the first run downloads (270 MB)."""

import contextlib

import numpy as np
import pytest
import transformers

from flax_modules import Decoder
from tests.decoder import families
from tests.modules.meshes import on_mesh

pytestmark = [pytest.mark.cpu, pytest.mark.exhaustive]

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The end-of-turn token is this model's padding token too, whose lookup transformers gives no gradient.
CHAT = (
    "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
    "The capital of France is Paris, which lies on the river Seine.<|im_end|>\n"
)


@pytest.fixture(scope="module")
def reference():
    ids = np.array(transformers.AutoTokenizer.from_pretrained(NAME).encode(CHAT)[:32]).reshape(2, 16)
    return ids, families.expected(families.load_in_transformers(NAME), ids, ids)


@pytest.mark.parametrize("shape", [None, (2, 3)], ids=["unsharded", "fsdp=2,model=3"])
def test_the_loss_and_every_gradient_match_transformers(shape, reference):
    ids, theirs = reference
    with on_mesh(shape, names=("fsdp", "model")) if shape else contextlib.nullcontext():
        model = Decoder.from_pretrained(NAME)
        ours = families.loss_and_gradients(model, ids, ids)
    assert {"tokenizer.json", "tokenizer_config.json", "generation_config.json"} <= model.config.files.keys()
    loss_error, gradient_error = families.assert_agrees(ours, theirs, tolerance=1e-3)
    print(f"The loss is off by {loss_error:.1e}, and the worst gradient by {gradient_error:.1e}.")
