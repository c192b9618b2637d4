"""The fused loss with `fp8=True`, against an emulation of its roundings."""

import dataclasses
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flax_modules as fm
import pallas_kernels as pk
from pallas_kernels.ops.loss import block_path
from reference import fp8 as emulation
from tests.fp8.support import errors
from tests.fp8.test_layers import CONFIG, uses_fp8
from tests.loss.problems import BF16, F16, F32, Problem, every_option, fused, problem, reference
from tests.sharding.meshes import by_default_on, make_mesh, place
from tests.support.accuracy import normal
from tests.support.kernels import on_gpu
from tests.support.sweeps import slow

HIDDEN = 136  # so that not every feature is among the loud ones
# In float32, chunks decide what underflows in the weight's gradient. In 16 bits, the kernels round a logit or its
# exponential first, which moves one entry of E5M2 in a hundred to its neighbour. Without the roundings it is 3e-2.
LIMITS = {F32: 1e-4, F16: 4e-3, BF16: 8e-3}
SCHEDULING = ("chunk_size", "low_memory", "keep_logits", "accum_dtype", "implementation")


def ours(inputs, cotangent, weight_layout="VH", **options):
    def loss(x, weight, bias):
        stored = weight if weight_layout == "VH" else weight.T
        return fused(Problem(x, stored, inputs.labels, bias), fp8=True, weight_layout=weight_layout, **options)

    def step(*arrays):
        value, pullback = jax.vjp(loss, *arrays)
        return value, pullback(cotangent)

    return jax.jit(step)(inputs.x, inputs.weight, inputs.bias)


def emulated(inputs, cotangent, weight_layout="VH", **options):
    options = {name: value for name, value in options.items() if name not in SCHEDULING}

    def step(x, weight, bias):
        return emulation.linear_cross_entropy_step(x, weight, inputs.labels, bias, cotangent, **options)

    return jax.jit(step)(*(array.astype(F32) for array in (inputs.x, inputs.weight, inputs.bias)))


def assert_close(actual, expected, dtype=F32):
    # An H100's sums keep about 14 bits, which moves further entries.
    assert errors(actual, expected).max() <= LIMITS[dtype] + 1e-2 * on_gpu()


def with_our_probabilities(inputs, options):
    """Turns token scaling into weights.

    It leaves most of the weight's gradient to one token, whose features are rounded after they are scaled. The 1e-3 by
    which an H100's sums miss its probability would tip enough of them to move that gradient by 2.5e-2.
    """
    of_logits = {name: options[name] for name in options.keys() & {"softcap", "logit_scale", "temperature"}}
    losses = fused(inputs, fp8=True, reduction="none", implementation=options["implementation"], **of_logits)
    return options | {"use_token_scaling": False, "token_weights": options["token_weights"] * jnp.exp(-losses)}


def assert_emulated(inputs, **options):
    cotangent = normal(7, inputs.labels.shape) if options.get("reduction") == "none" else jnp.float32(0.5)
    found, gradients = emulated(inputs, cotangent, **options)
    if on_gpu() and options.get("use_token_scaling"):
        _, gradients = emulated(inputs, cotangent, **with_our_probabilities(inputs, options))
    assert_close(ours(inputs, cotangent, **options), (found["loss"], gradients), inputs.x.dtype.type)


@pytest.mark.parametrize(
    ("implementation", "dtype", "without", "options"),
    [
        ("xla", F32, "softcap", {"chunk_size": 16, "logit_scale": 0.5, "temperature": 0.7}),
        ("xla", F32, None, {"low_memory": True, "weight_layout": "HV"}),
        slow("xla", F32, "softcap", {"reduction": "none"}),
        slow("xla", F16, "softcap", {"reduction": "none", "keep_logits": True, "chunk_size": 16}),
        slow("xla", BF16, "label_smoothing", {"reduction": "sum"}),
        ("mosaic", BF16, "softcap", {"weight_layout": "HV"}),
        slow("mosaic", BF16, "label_smoothing", {"reduction": "none", "keep_logits": True}),
        slow("mosaic", BF16, "softcap", {"low_memory": True}),
        slow("mosaic", BF16, None, {}),
        slow("mosaic", F16, "softcap", {}),
    ],
    indirect=["implementation"],
    ids=str,
)
def test_every_option_follows_the_emulation(implementation, dtype, without, options):
    inputs = problem(40, HIDDEN, 300, dtype, bias=True)
    others = {name: value for name, value in every_option(inputs).items() if name != without}
    assert_emulated(inputs, implementation=implementation, **others, **options)


@pytest.mark.parametrize(
    "sizes", [slow((300, 264, 520)), pytest.param((1000, 2048, 5000), marks=pytest.mark.gpu)], ids=str
)
@pytest.mark.parametrize("low_memory", [False, True])
def test_several_chunks_and_tiles(mosaic, sizes, low_memory):
    inputs = problem(*sizes, bias=True)
    assert_emulated(
        inputs._replace(labels=np.abs(inputs.labels)), implementation=mosaic, chunk_size=256, low_memory=low_memory
    )


@pytest.mark.parametrize("implementation", ["xla", slow("mosaic")], indirect=True)
def test_sure_and_hopeless_tokens_and_the_softmax_s_tail_keep_their_gradients(implementation):
    """Class 0 leads by 50, and the others trail class 1 by 16, at which E4M3 would make them 0."""
    inputs = problem(8, HIDDEN, 300, spread=0.5)
    bias = jnp.zeros(300, BF16).at[:2].set(jnp.array([66, 16], BF16))

    def step(loss, labels, dtype):
        def fn(x, weight):
            return loss(Problem(x, weight, labels, bias.astype(dtype)))

        return jax.jit(jax.value_and_grad(fn, (0, 1)))(inputs.x.astype(dtype), inputs.weight.astype(dtype))

    sure, hopeless = np.zeros(8, np.int32), np.full(8, 2, np.int32)
    (loss, (dx, dweight)), (exact, (exact_dx, exact_dweight)) = (
        step(lambda inputs: fused(inputs, fp8=fp8, implementation=path), sure, dtype)  # noqa: B023
        for fp8, path, dtype in ((True, implementation, BF16), (False, "xla", F32))
    )
    scaled = [
        np.asarray(array, np.float64) * 1e25 for array in (loss, dx, dweight[2:], exact, exact_dx, exact_dweight[2:])
    ]
    assert errors(scaled[:3], scaled[3:]).max() < 0.1
    actual = step(lambda inputs: fused(inputs, fp8=True, implementation=implementation), hopeless, BF16)
    assert errors(actual, step(lambda inputs: reference(inputs)["loss"], hopeless, F32)).max() < 0.05


@pytest.mark.parametrize("implementation", ["xla", slow("mosaic")], indirect=True)
def test_parts_of_a_padded_vocabulary_that_overlap_count_once(implementation, monkeypatch):
    monkeypatch.setattr(block_path, "_LOW_MEMORY_LOGITS", 2**14 if implementation == "mosaic" else 2**12)
    inputs = problem(24, HIDDEN, 500, bias=True)
    padded = inputs._replace(weight=jnp.pad(inputs.weight, ((0, 101), (0, 0)), constant_values=1))
    loss, (dx, dweight, dbias) = ours(padded, 1.0, vocab_size=500, low_memory=True, implementation=implementation)
    found, gradients = emulated(inputs, 1.0)
    assert_close((loss, dx, dweight[:500], dbias), (found["loss"], gradients), BF16)


def test_reports_are_those_of_the_rounded_logits():
    inputs = problem(40, HIDDEN, 300, F32, bias=True)
    reports = dict.fromkeys(("return_z_loss", "return_token_accuracy", "return_predicted_tokens"), True)
    found = fused(inputs, fp8=True, lse_square_scale=0.1, return_logsumexp=True, **reports)._asdict()
    expected, _ = emulated(inputs, 1.0, lse_square_scale=0.1)
    assert_close({name: found[name] for name in expected}, expected)


def test_padding_and_ignored_tokens_set_no_scale():
    inputs = problem(40, HIDDEN, 300, F32, bias=True)
    junk = inputs._replace(
        x=jnp.where(inputs.labels[:, None] < 0, jnp.nan, inputs.x),
        weight=jnp.pad(inputs.weight, ((0, 20), (0, 0)), constant_values=1e30),
    )
    (loss, (dx, dweight, dbias)), (found, gradients) = ours(junk, 1.0, vocab_size=300), emulated(inputs, 1.0)
    assert_close((loss, dx, dweight[:300], dbias), (found["loss"], gradients))
    assert not dweight[300:].any()


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (3, 8)], ids=str)
def test_no_tokens_no_features_or_only_ignored_ones(shape):
    inputs = problem(*shape, 5, F32, bias=True)
    loss, gradients = ours(inputs._replace(labels=np.full(shape[0], -100)), 1.0)
    assert loss == 0
    assert not any(gradient.any() for gradient in gradients)


def test_an_adapter_is_further_features_of_a_frozen_head():
    inputs, a, b = (
        problem(40, HIDDEN, 300, F32, bias=True),
        normal(8, (4, HIDDEN), scale=0.1),
        normal(9, (300, 4), scale=0.1),
    )
    step = jax.jit(jax.value_and_grad(lambda a, b: fused(inputs, fp8=True, lora_a=a, lora_b=b), (0, 1)))
    joined = inputs._replace(x=jnp.hstack([inputs.x, inputs.x @ a.T]), weight=jnp.hstack([inputs.weight, b]))
    found, (dx, dweight, _) = emulated(joined, 1.0)
    assert_close(step(a, b), (found["loss"], dx[:, HIDDEN:].T @ inputs.x, dweight[:, HIDDEN:]))


@pytest.mark.cpu
@by_default_on("explicit")
def test_a_split_vocabulary_rounds_as_a_whole_one(kind):
    inputs, mesh = problem(40, HIDDEN, 300, F32, bias=True), make_mesh(kind, (1, 4))
    x, weight, bias = place(mesh, (inputs.x, inputs.weight, inputs.bias), (jax.P(), jax.P("model"), jax.P("model")))
    with jax.set_mesh(mesh):
        actual = ours(Problem(x, weight, inputs.labels, bias), 1.0, label_smoothing=0.1)
    found, gradients = emulated(inputs, 1.0, label_smoothing=0.1)
    assert_close(actual, (found["loss"], gradients))


@pytest.mark.cpu
@pytest.mark.exhaustive
def test_the_kernels_on_a_split_vocabulary(mosaic):
    inputs, mesh = problem(40, HIDDEN, 300, bias=True), make_mesh("explicit", (1, 2))
    x, weight, bias = place(mesh, (inputs.x, inputs.weight, inputs.bias), (jax.P(), jax.P("model"), jax.P("model")))
    with jax.set_mesh(mesh):
        actual = ours(Problem(x, weight, inputs.labels, bias), 1.0, implementation=mosaic)
    found, gradients = emulated(inputs, 1.0)
    assert_close(actual, (found["loss"], gradients), BF16)


@pytest.mark.parametrize("is_tied", [True, slow(False)])
def test_the_decoder_s_loss_follows_fp8_head(is_tied):
    config, ids = dataclasses.replace(CONFIG, tie_word_embeddings=is_tied), np.arange(16).reshape(2, 8)
    model, plain = (fm.Decoder(config, fp8_head=fp8, rngs=nnx.Rngs(0)) for fp8 in ("always", False))

    def by_hand(model):
        table, layout = (model.embed_tokens.embedding, "VH") if is_tied else (model.lm_head.kernel, "HV")
        return pk.causal_lm_loss(
            model.hidden_states(ids), table[...], ids, weight_layout=layout, vocab_size=64, fp8=True
        )

    actual = jax.jit(jax.value_and_grad(fm.Decoder.loss))(model, ids)
    assert_close(actual, jax.jit(jax.value_and_grad(by_hand))(plain))


def test_only_a_cross_entropy_that_gains_has_an_fp8_head(caplog):
    def decoder(fp8_head, **sizes):
        config = dataclasses.replace(CONFIG, **sizes)
        return nnx.eval_shape(lambda: fm.Decoder(config, fp8_head=fp8_head, rngs=nnx.Rngs(0)))

    model, ids = decoder("always"), jnp.zeros((1, 8), jnp.int32)
    assert uses_fp8(fm.Decoder.loss, decoder(True, hidden_size=2048, vocab_size=32000), jnp.zeros((8, 1024), jnp.int32))
    assert not uses_fp8(fm.Decoder.loss, decoder(True), ids)
    assert not uses_fp8(lambda model: model.loss(ids, fp8=False), model)
    assert not uses_fp8(lambda model: model(ids), model)
    caplog.set_level(logging.INFO, "pallas_kernels")
    assert not uses_fp8(lambda model: model.token_statistics(ids), model)
    assert not uses_fp8(lambda model: model.grpo_loss(ids, ids, jnp.ones(1)), model)
    assert not uses_fp8(lambda model: model.distillation_loss(model, ids), model)
    assert caplog.text.count("only the cross-entropy runs it in FP8") == 3
    with pytest.raises(ValueError, match="fp8_head='yes' is unknown"):
        decoder("yes")
