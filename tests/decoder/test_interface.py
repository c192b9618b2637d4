"""The decoder's options, its errors, and what it keeps for the backward pass."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from benchmarks.model import longest
from flax_modules import Decoder, DecoderConfig
from flax_modules.decoder import batches
from tests.decoder import families
from tests.modules.meshes import on_mesh
from tests.support.accuracy import normal

CONFIG = DecoderConfig(vocab_size=67, hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2)
IDS = families.batch()[0]


def abstract(config=CONFIG, **options):
    return nnx.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0), **options))


@pytest.mark.cpu
def test_the_loss_takes_the_ops_options_and_ignores_what_is_under_the_padding(saved):
    model, mask = Decoder.from_pretrained(saved("mistral")[1]), np.ones_like(IDS, bool)
    mask[0, 8:] = mask[1, :3] = mask[2] = False

    @jax.jit
    def losses(model, ids):
        plain = optax.softmax_cross_entropy_with_integer_labels(model(ids, mask)[:, :-1], ids[:, 1:])
        return model.loss(ids, attention_mask=mask, reduction="none"), jnp.pad(plain, ((0, 0), (0, 1)))

    ours, plain = losses(model, IDS)
    scored = mask & np.pad(mask[:, 1:], ((0, 0), (0, 1)))
    np.testing.assert_allclose(ours, np.where(scored, plain, 0), atol=1e-5)
    np.testing.assert_array_equal(losses(model, np.where(mask, IDS, 5))[0], ours)


@pytest.mark.cpu
def test_narrow_ids_do_not_wrap_and_a_traced_additive_mask_gives_nan():
    config = dataclasses.replace(CONFIG, vocab_size=300, pad_token_id=259)
    model = jax.tree.map(lambda leaf: normal(0, leaf.shape), abstract(config))
    ids = np.array([[3, 5, 7, 9]], np.uint8)

    @jax.jit
    def gradient_of_id_3(model, mask):
        gradients = jax.grad(lambda model: model.hidden_states(ids, mask).sum())(model)
        return gradients.embed_tokens.embedding[3], model.hidden_states(ids, mask)

    assert np.abs(gradient_of_id_3(model, np.array([[1, 1, 0, 0]]))[0]).max() > 0
    assert np.isnan(gradient_of_id_3(model, np.array([[0, 0, -(10**9), -(10**9)]]))[1]).all()


@pytest.mark.cpu
def test_the_callers_shard_map_may_not_split_a_key_head():
    with on_mesh((4,), names=("model",)):
        model = abstract()
        specs = jax.tree.map(lambda leaf: leaf.sharding.spec, model)
        with pytest.raises(ValueError, match="must divide num_key_value_heads=2"):
            jax.eval_shape(jax.shard_map(lambda model: model.loss(IDS), in_specs=(specs,), out_specs=jax.P()), model)


@pytest.mark.cpu
def test_moving_padding_is_differentiable_in_a_partly_manual_shard_map():
    x, cotangent = (np.asarray(normal(seed, (4, 5, 6))) for seed in (0, 1))
    order = np.random.default_rng(0).permuted(np.tile(np.arange(5), (4, 1)), axis=1)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        rows = jax.P("data")
        reorder = jax.shard_map(batches.reorder, in_specs=(rows, rows), out_specs=rows, axis_names={"data"})
        gradient = jax.jit(jax.grad(lambda x, order: jnp.sum(reorder(x, order) * cotangent)))
        actual = gradient(*jax.device_put((x, order), rows))
    np.testing.assert_array_equal(np.take_along_axis(np.asarray(actual), order[..., None], axis=1), cotangent)


def test_tiling_and_rematerialisation_keep_less_for_the_backward_pass():
    def kept_per_token(layers=1, **options):
        config = dataclasses.replace(CONFIG, num_hidden_layers=layers)

        def kept(model):
            return jax.vjp(lambda model: model.hidden_states(np.zeros((1, 101), int)), model)[1]

        leaves = jax.tree.leaves(jax.eval_shape(kept, abstract(config, **options)))
        return sum(leaf.size for leaf in leaves if 101 in leaf.shape) // 101

    assert kept_per_token() - kept_per_token(tiled_mlp=True) == 2 * CONFIG.intermediate_size
    assert kept_per_token(2, remat=True) - kept_per_token(1, remat=True) == CONFIG.hidden_size


@pytest.mark.parametrize(
    ("arrays", "error", "message"),
    [
        ({"ids": IDS[0]}, ValueError, r"ids has shape \(12,\); it must be \[batch, sequence\]"),
        ({"ids": IDS * 1.0}, TypeError, "ids has dtype float64"),
        ({"ids": IDS * 0 + 67}, ValueError, "ids holds 67"),
        ({"labels": IDS * 0 - 1}, ValueError, "labels holds -1"),
        ({"labels": IDS[:, 1:]}, ValueError, r"labels has shape \(4, 11\)"),
        ({"attention_mask": IDS[:1] > 0}, ValueError, r"attention_mask has shape \(1, 12\)"),
        ({"attention_mask": np.where(IDS > 3, 0, -1e9)}, ValueError, "attention_mask holds -1000000000"),
    ],
)
def test_a_bad_batch_is_refused(arrays, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda model: model.loss(**{"ids": IDS} | arrays), abstract())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sliding_window": 4}, "sliding_window=4 is no setting of model_type='llama'"),
        ({"head_dim": 7}, "even head_dim"),
        ({"num_hidden_layers": 0}, "num_hidden_layers=0"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps=-1.0"),
        ({"rope_scaling": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"pad_token_id": 67}, "pad_token_id=67"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"]}, "sliding_window is None"),
        ({"model_type": "qwen2", "layer_types": ["full_attention"] * 2}, "layer_types has 2 entries"),
    ],
    ids=str,
)
def test_a_bad_configuration_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(CONFIG, **changes)


@pytest.mark.cpu
def test_other_axis_names_are_used_and_absent_ones_refused():
    with on_mesh((2, 2), names=("x", "y")):
        specs = nnx.get_partition_spec(nnx.state(abstract(axis="y", fsdp_axis="x")))
        assert specs["layers"][0]["self_attn"]["q_proj"]["kernel"].get_value() == jax.P("x", "y")
        with pytest.raises(ValueError, match="axis='tensor' is not an axis of the mesh"):
            abstract(axis="tensor")


@pytest.mark.parametrize("fixed", [0, 5, 40, 80])
def test_the_search_for_the_longest_sequence_is_exact(fixed):
    found = longest.longest(lambda length: fixed + length / 1100, limit=77)
    assert found == max(0, (77 - fixed) * 1100 // longest.STRIDE * longest.STRIDE)
