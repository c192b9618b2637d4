"""Adapters on routed experts: against the formula with their updates merged, and against PEFT."""

import copy
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import torch
from flax import nnx

import flax_modules as fm
from tests.decoder import families
from tests.experts.layers import MASK, X, formula, make
from tests.modules.meshes import on_mesh, put
from tests.quantized.support import output_and_gradients, trained, worst_error
from tests.support.accuracy import FLOORS, in_float64, normal, relative_error
from tests.support.sweeps import slow

peft = pytest.importorskip("peft")

IDS, LABELS = families.batch()
SPLIT = {"axis": "model", "expert_axis": "expert", "fsdp_axis": "data"}


def adapted(layer, targets="experts"):
    fm.add_lora(layer, 3, alpha=5, targets=targets, rngs=nnx.Rngs(1))
    return trained(layer)


def by_formula(layer, x, **options):
    """As `output_and_gradients`, with the adapters' in the order of `export_lora`."""

    def objective(factors, x, weights):
        for name, (a, b) in factors.items():
            weights[f"{name}.weight"] += 5 / 3 * b @ a
        y = formula(weights, x, np.ones(x.shape[:2], bool), **options)[0]
        return (y * np.random.default_rng(1).standard_normal(y.shape, np.float32)).sum(), y

    factors = {name: (a, b) for name, (a, b, _) in fm.export_lora(layer).items()}
    return in_float64(jax.grad(objective, (0, 1), has_aux=True), factors, x, layer.export_weights())


def by_layer(layer, x):
    (d_adapters, dx), y = output_and_gradients(layer, x)
    nnx.update(gradients := nnx.clone(layer), d_adapters)
    return ({name: (a, b) for name, (a, b, _) in fm.export_lora(gradients).items()}, dx), y


@pytest.mark.parametrize("targets", ["experts", slow("experts.up_proj"), slow("experts.down_proj")])
def test_on_one_device_and_merged(targets):
    layer = adapted(make(use_bias=True), targets)
    expected = by_formula(layer, X)
    assert worst_error(by_layer(layer, X), expected) < FLOORS["float32"]
    fm.merge_lora(layer)
    assert nnx.graphdef(layer) == nnx.graphdef(make(use_bias=True))
    assert worst_error(jax.jit(lambda layer: layer(X))(layer), expected[1]) < FLOORS["float32"]


@pytest.mark.cpu
@pytest.mark.parametrize(("kind", "options"), [("explicit", SPLIT), ("auto", SPLIT), ("auto", {})], ids=str)
@pytest.mark.parametrize("top_k", [1, 3], ids=["exchanged", "gathered"])
@pytest.mark.exhaustive
def test_on_a_mesh(kind, options, top_k):
    with on_mesh((2, 2, 2), kind, ("data", "expert", "model")):
        layer = adapted(make(top_k, renormalize=False, use_bias=True, **options))
        found = by_layer(layer, put(X, ("data", "expert")))
        weights = layer.export_weights(), fm.export_lora(layer)
    plain = make(top_k, renormalize=False, use_bias=True)
    plain.load_weights(weights[0])
    fm.load_lora(plain, weights[1])
    assert worst_error(found, by_formula(plain, X, top_k=top_k, renormalize=False)) < FLOORS["float32"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("path", ["mosaic", "portable"])
def test_on_the_kernels(mosaic, path, choices):
    options = {"use_bias": True, "bias_init": nnx.initializers.normal(0.5), "dtype": jnp.bfloat16}
    layer, plain = (
        adapted(fm.MixtureOfExperts(64, 128, 4, 2, implementation=each, rngs=nnx.Rngs(0), **options))
        for each in (path, "xla")
    )
    x = normal(0, (2, 20, 64), jnp.bfloat16)
    found, exact = by_layer(layer, x), by_formula(layer, x, top_k=2)
    assert ("moe_mlp", path) in choices()
    assert worst_error(found, exact) < max(FLOORS["bfloat16"], 2 * worst_error(by_layer(plain, x), exact))


def test_only_a_target_that_names_the_experts_adapts_them():
    def names(targets):
        return fm.add_lora(make(shared_intermediate_size=6), 2, targets=targets, rngs=nnx.Rngs(0))

    assert all(name.startswith("shared_expert.") for name in names(None))
    assert names("up_proj") == ["shared_expert.up_proj"]
    assert names("experts") == ["experts.gate_proj", "experts.up_proj", "experts.down_proj"]
    with pytest.raises(ValueError, match=r"chooses nothing.*experts\.down_proj"):
        fm.add_lora(make(), 2, rngs=nnx.Rngs(0))


@pytest.mark.cpu
@pytest.mark.parametrize(("shape", "top_k"), [((1, 1, 1), 3), slow((1, 4, 2), 1), slow((2, 2, 2), 3)], ids=str)
def test_tokens_skip_the_adapters_by_their_ids(shape, top_k):
    def chosen(layer, x):
        return layer(x, adapter_ids=np.where(MASK, 0, -1))

    def both(layer, x):
        fm.remove_lora(plain := nnx.clone(layer))
        return jnp.where(MASK[..., None], layer(x), plain(x))

    with on_mesh(shape, names=("data", "expert", "model")):
        layer, x = adapted(make(top_k, renormalize=False, **SPLIT)), put(X, ("data", "expert"))
        assert worst_error(*(output_and_gradients(layer, x, call) for call in (chosen, both))) < FLOORS["float32"]
        y = jax.jit(lambda layer, ids: layer(x, adapter_ids=ids))(layer, np.arange(len(X)) - 2)
    assert np.isnan(y).any(axis=(1, 2)).tolist() == [True, False, False] + [True] * 5


def test_a_stack_of_adapters_is_refused():
    layer = adapted(make())
    with pytest.raises(ValueError, match="no stack"):
        fm.stack_lora(layer, [fm.export_lora(layer)])


def their_logits(model):
    return families.logits(model.eval())


BOTH = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@pytest.mark.cpu
@pytest.mark.ecosystem
@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        ("gpt_oss", {"target_parameters": BOTH, "rank_pattern": {"experts.down_proj": 3}}, {}),
        slow("qwen3_moe", {"target_parameters": BOTH[::-1], "use_rslora": True}, {"scan_layers": True}),
        slow("qwen3_moe", {"target_parameters": ["layers.0." + BOTH[0], "1." + BOTH[1]], "target_modules": []}, {}),
        slow("qwen3_moe", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}, {}),
        slow("mixtral", {"target_parameters": BOTH}, {}),
        slow("qwen3_5_moe_text", {"target_parameters": BOTH}, {}),
    ],
    ids=str,
)
def test_pefts_folders_in_both_directions(family, config, options, tmp_path):
    (base := families.random_model(family)).save_pretrained(tmp_path / "base")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=5, init_lora_weights=False, **{"target_modules": ["q_proj"]} | config)
    (theirs := peft.get_peft_model(copy.deepcopy(base), config)).save_pretrained(tmp_path / "theirs")
    model, call = fm.Decoder.from_pretrained(tmp_path / "base", **options), jax.jit(lambda model: model(IDS))
    fm.load_lora(model, tmp_path / "theirs")
    assert relative_error(their_logits(theirs), their_logits(base)) > 0.1
    assert relative_error(call(model), their_logits(theirs)) < 1e-4
    # Trained apart, gate and up no longer share a factor.
    fm.save_lora(trained(model), tmp_path / "ours")
    logits = call(model)
    assert relative_error(logits, their_logits(peft.PeftModel.from_pretrained(base, tmp_path / "ours"))) < 1e-4
    fm.merge_lora(model)
    model.save_pretrained(tmp_path / "merged")
    assert relative_error(logits, their_logits(families.load_in_transformers(tmp_path / "merged"))) < 1e-4


@pytest.mark.cpu
@pytest.mark.ecosystem
@pytest.mark.exhaustive
def test_a_folder_with_a_layer_for_each_expert(tmp_path):
    (base := families.random_model("qwen3_moe")).save_pretrained(tmp_path / "base")
    random, tensors = np.random.default_rng(0), {}
    for layer, expert in np.ndindex(2, 4):
        for name, (inputs, outputs) in {"gate": (16, 12), "up": (16, 12), "down": (12, 16)}.items():
            for factor, shape in ("A", (2, inputs)), ("B", (outputs, 2)):
                key = f"base_model.model.model.layers.{layer}.mlp.experts.{expert}.{name}_proj.lora_{factor}.weight"
                tensors[key] = 0.3 * random.standard_normal(shape, np.float32)
    safetensors.numpy.save_file(tensors, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 5, "target_modules": ["gate_proj", "up_proj", "down_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    model = fm.Decoder.from_pretrained(tmp_path / "base")
    fm.load_lora(model, tmp_path)
    expected = their_logits(peft.PeftModel.from_pretrained(base, tmp_path))
    assert relative_error(jax.jit(lambda model: model(IDS))(model), expected) < 1e-4
