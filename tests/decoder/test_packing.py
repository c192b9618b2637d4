"""A packed row is its documents run apart."""

import contextlib
import copy
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx

from flax_modules import Decoder, DecoderConfig
from flax_modules.decoder.inputs import Batch
from pallas_kernels import device
from tests.attention.problems import runs
from tests.decoder import families
from tests.modules.meshes import on_mesh
from tests.support.accuracy import relative_error
from tests.support.sweeps import slow

AXES = ("data", "fsdp", "model")
# Documents longer than the window and of one token, padding in three places, and an id that comes back.
SEGMENTS = runs(
    [(0, 7), (1, 1), (2, 4)], [(-1, 2), (5, 8), (-1, 2)], [(3, 3), (1, 3), (3, 6)], [(0, 2), (-1, 3), (1, 7)]
)


def documents(segments):
    for row, ids in enumerate(segments):
        for segment, run in itertools.groupby(range(len(ids)), ids.__getitem__):
            places = list(run)
            if segment >= 0:
                yield row, slice(places[0], places[-1] + 1)


def apart(reference, ids, labels, segments):
    """The mean loss and its gradients from transformers, which gets each document as a row, padded on the right."""
    found = list(documents(segments))
    rows, targets = np.zeros((2, len(found), ids.shape[1]), int) - np.array([0, 100])[:, None, None]
    for index, place in enumerate(found):
        rows[index, : len(ids[place])], targets[index, : len(ids[place])] = ids[place], labels[place]
    return families.expected(reference, rows, targets)


def restarting_positions(segments):
    positions = np.zeros_like(segments)
    for place in documents(segments):
        positions[place] = np.arange(len(positions[place]))
    return positions


@jax.jit
def loss_and_gradients(model, ids, labels, **arrays):
    return jax.value_and_grad(lambda model: model.loss(ids, labels, **arrays))(model)


@pytest.mark.cpu
@pytest.mark.ecosystem
@pytest.mark.parametrize(
    ("family", "shape", "kind", "given", "options"),
    [
        ("gemma2", (2, 1, 2), "explicit", "segments", {}),
        slow("qwen3", (1, 2, 4), "auto", "positions and mask", {"remat": True}),  # two devices share each key head
        slow("mistral", (2, 2, 1), "explicit", "segments and mask", {}),
    ],
)
def test_packed_and_padded_rows_on_a_mesh(family, shape, kind, given, options, saved):
    reference, folder = saved(family)
    ids, labels = families.batch()
    arrays = {"segment_ids": SEGMENTS} if "segments" in given else {"position_ids": restarting_positions(SEGMENTS)}
    arrays |= {"attention_mask": SEGMENTS >= 0} if "mask" in given else {}
    with on_mesh(shape, kind, AXES):
        ours = loss_and_gradients(Decoder.from_pretrained(folder, **options), ids, labels, **arrays)
    families.assert_agrees(ours, apart(reference, ids, labels, SEGMENTS))


@pytest.mark.cpu
@pytest.mark.ecosystem
@pytest.mark.exhaustive
def test_the_batch_of_transformers_flattening_collator(saved):
    reference, folder = saved("llama")
    examples = [
        {"input_ids": row[:length].tolist()} for row, length in zip(families.batch()[0], (7, 1, 12, 4), strict=True)
    ]
    batch = transformers.DataCollatorWithFlattening(return_tensors="np")(examples)
    ids, labels, positions = batch["input_ids"], batch["labels"], batch["position_ids"]
    model, theirs = Decoder.from_pretrained(folder), families.expected(reference, ids, labels, position_ids=positions)
    # No label crosses a boundary, even without the collator's -100 there.
    families.assert_agrees(loss_and_gradients(model, ids, None, position_ids=positions), theirs)
    assert relative_error(jax.jit(Decoder.__call__)(model, ids, position_ids=positions), theirs[2]) < 1e-5


DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 3.0}}


@pytest.mark.cpu
@pytest.mark.ecosystem
@pytest.mark.parametrize(
    ("family", "changes", "given", "kind"),
    [
        ("llama", DYNAMIC | {"max_position_embeddings": 4}, "segments and mask", "explicit"),
        ("phi3", {"original_max_position_embeddings": 6}, "positions", None),
        slow("phi3", {"original_max_position_embeddings": 6}, "positions and mask", "auto"),
        slow("llama", DYNAMIC | {"max_position_embeddings": 4}, "segments", None),
    ],
)
def test_rope_that_follows_the_length_follows_each_documents_own(family, changes, given, kind, tmp_path):
    families.random_model(family, num_hidden_layers=1, **changes).save_pretrained(tmp_path)
    ids = families.batch()[0]
    arrays = {"position_ids": restarting_positions(SEGMENTS)}
    if "segments" in given:  # where only the mask marks padding, that continues a document
        arrays = {"segment_ids": np.maximum.accumulate(SEGMENTS[:2], axis=1) if "mask" in given else SEGMENTS[:2]}
        arrays["segment_ids"] = np.concatenate([arrays["segment_ids"], SEGMENTS[2:]])
    arrays |= {"attention_mask": SEGMENTS >= 0} if "mask" in given else {}
    with on_mesh((2, 1, 2), kind, AXES) if kind else contextlib.nullcontext():
        ours = np.asarray(jax.jit(Decoder.__call__)(Decoder.from_pretrained(tmp_path), ids, **arrays))
    reference = families.load_in_transformers(tmp_path)
    for place in documents(SEGMENTS):
        # A copy, since transformers keeps the frequencies of its longest call.
        alone = copy.deepcopy(reference)(input_ids=torch.tensor(ids[place][None])).logits[0].detach().numpy()
        assert relative_error(ours[place], alone) < 1e-5, place


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("arrays", "positions", "segments", "scored"),
    [
        ({"segment_ids": [4, 4, 0, -1, 4, 4]}, [0, 1, 0, 0, 0, 1], [1, 1, 2, -1, 4, 4], [0, 4]),
        ({"position_ids": [3, 4, 0, 1, 5, 6]}, [3, 4, 0, 1, 5, 6], [1, 1, 2, 2, 3, 3], [0, 2, 4]),
        (
            {"position_ids": [0, 1, 0, 1, 0, 1], "segment_ids": [0] * 4 + [1] * 2},
            [0, 1] * 3,
            [1] * 4 + [2] * 2,
            [0, 1, 2, 4],
        ),
        # Positions that skip a hole, and that count it.
        ({"position_ids": [0, 1, 1, 2, 0, 1], "mask": [1, 1, 0, 1, 1, 1]}, [0, 1, 2, 0, 1], [1, 1, 1, 2, 2], [0, 4]),
        ({"position_ids": [0, 1, 2, 3, 0, 1], "mask": [1, 1, 0, 1, 1, 1]}, [0, 1, 3, 0, 1], [1, 1, 1, 2, 2], [0, 4]),
    ],
)
def test_where_documents_start(arrays, positions, segments, scored):
    places = np.flatnonzero(arrays.get("mask", [1] * 6))[None]
    config = abstract().config

    @jax.jit
    def describe(mask=None, segment_ids=None, position_ids=None):
        batch = Batch.checked(np.ones((1, 6), int), mask, segment_ids, position_ids, config, None, None)
        real_first = jax.tree.map(lambda array: array[:, places[0]], batch)
        return *real_first.locate(places), batch.next_labels(batch.ids, 2, -100)

    *located, labels = describe(**{name: np.array([values]) for name, values in arrays.items()})
    assert [array[0].tolist() for array in located] == [positions, segments]
    assert np.flatnonzero(np.asarray(labels) == 1).tolist() == scored


def abstract(**options):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    return nnx.eval_shape(lambda: Decoder(DecoderConfig(vocab_size=67, **sizes), rngs=nnx.Rngs(0), **options))


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("arrays", "error", "message"),
    [
        ({"segment_ids": SEGMENTS[:1]}, ValueError, r"segment_ids has shape \(1, 12\)"),
        ({"segment_ids": SEGMENTS >= 0}, TypeError, "segment_ids has dtype bool"),
        ({"segment_ids": SEGMENTS.astype(np.int64) << 32}, ValueError, "segment_ids holds 21474836480"),
        ({"position_ids": SEGMENTS[:, 1:]}, ValueError, r"position_ids has shape \(4, 11\)"),
        ({"position_ids": SEGMENTS * 1.0}, TypeError, "position_ids has dtype float64"),
        ({"attention_mask": SEGMENTS + 1}, ValueError, "holds 2.*go in segment_ids"),
    ],
)
def test_bad_packing_is_refused(arrays, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda model: model.loss(SEGMENTS * 0, **arrays), abstract())


@pytest.mark.cpu
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("implementation", "dtype", "is_packed", "expected"),
    [
        ("xla", jnp.bfloat16, False, "cudnn"),
        ("xla", jnp.bfloat16, True, "xla"),
        ("mosaic", jnp.bfloat16, False, "mosaic"),
        ("mosaic", jnp.float32, False, "xla"),
        (None, jnp.bfloat16, True, "mosaic"),
    ],
)
def test_what_the_models_implementation_means_for_attention(implementation, dtype, is_packed, expected, choices):
    ids = np.zeros((1, 64), np.int32)
    with (
        jax.make_user_context(False)(True),
        mock.patch.object(device, "current_gpu", return_value=device.Gpu((9, 0), 132)),
        mock.patch.object(jax, "default_backend", return_value="gpu"),
        mock.patch.object(jax.nn, "dot_product_attention", lambda query, *_, **__: query),
    ):
        model = abstract(implementation=implementation, dtype=dtype)
        jax.eval_shape(lambda model: model.hidden_states(ids, segment_ids=ids if is_packed else None), model)
    assert [choice for op, choice in choices() if op == "dot_product_attention"] == [expected]
