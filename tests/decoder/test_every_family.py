"""Every family with every option, on packed rows, against transformers with each document alone."""

import dataclasses
import itertools

import jax
import numpy as np
import peft
import pytest
import torch
from flax import nnx

import flax_modules as fm
from flax_modules.decoder.config import FAMILIES
from flax_modules.decoder.spec import ExpertsSpec
from tests.decoder import families
from tests.decoder.test_packing import SEGMENTS, documents
from tests.lora.test_peft_folders import in_peft, train_in_peft
from tests.modules.meshes import on_mesh
from tests.quantized.support import trained, with_rounded_weights
from tests.support.accuracy import relative_error
from tests.support.sweeps import sweep

pytestmark = [pytest.mark.cpu, pytest.mark.ecosystem, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

IDS, LABELS = families.batch()
WEIGHTS, OLD = np.random.default_rng(1).standard_normal((2, *IDS.shape), np.float32)
OLD = OLD / 4 - 4.5
# Each of two devices holds whole blocks of NVFP4.
SIZES = dict.fromkeys(["hidden_size", "intermediate_size", "q_lora_rank", "kv_lora_rank"], 32)
SIZES |= dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 32)
SIZES |= {"hidden_size_per_layer_input": 16, "global_head_dim": 16, "v_head_dim": 8, "linear_value_head_dim": 8}
KEEP_ATTENTION = jax.checkpoint_policies.save_only_these_names("attention", "gated_delta_rule")


@dataclasses.dataclass
class Row:
    """`axes` have two devices each. A quantised base gets adapters, which reach transformers as PEFT's folder."""

    loss: str
    axes: tuple[str, ...]
    kind: str
    options: dict


ROWS = {
    "remat": Row("loss", ("model", "context", "expert"), "explicit", {"remat": True}),
    "scan": Row("grpo_loss", ("data", "fsdp", "model"), "auto", {"scan_layers": True, "tiled_mlp": True}),
    "nvfp4 base": Row(
        "distillation_loss", ("fsdp", "model"), "explicit", {"quantize": "nvfp4", "remat": KEEP_ATTENTION}
    ),
    "fp8 base": Row(
        "token_statistics", ("expert", "context"), "auto", {"quantize": "fp8", "scan_layers": True, "remat": True}
    ),
    "fp8": Row("loss", ("data", "fsdp", "model"), "explicit", {"fp8": "always"}),
}
DIAGONAL = [("ministral3", "remat"), ("qwen2", "scan"), ("deepseek_v3", "nvfp4 base"), ("mixtral", "fp8 base")]
DIAGONAL += [("olmo2", "fp8")]


def our_loss(name, model, teacher):
    batch = {"ids": IDS, "labels": LABELS, "segment_ids": SEGMENTS}
    if name == "token_statistics":
        found = model.token_statistics(**batch)
        return (WEIGHTS * (found.log_prob + found.entropy)).mean()
    if name == "grpo_loss":
        return model.grpo_loss(**batch, advantages=WEIGHTS, old_log_probs=OLD, loss_type="bnpo")
    return model.loss(**batch) if name == "loss" else model.distillation_loss(teacher, **batch)


def their_loss(name, model, teacher):
    places = [(row, np.arange(span.start, span.stop)) for row, span in documents(SEGMENTS)]
    rows, columns = np.concatenate([np.broadcast_arrays(row, span[:-1]) for row, span in places], axis=1)
    labels, weights, old = map(torch.tensor, (LABELS[rows, columns + 1], WEIGHTS[rows, columns], OLD[rows, columns]))

    def log_probs(model):
        logits = [model(input_ids=torch.tensor(IDS[place][None]), use_cache=False).logits[0, :-1] for place in places]
        return torch.cat(logits).log_softmax(-1)

    each, scored = log_probs(model), labels != -100
    chosen = each[range(len(labels)), labels.clamp(min=0)]
    if name == "token_statistics":
        return (weights * (chosen - (each.exp() * each).sum(-1)))[scored].sum() / IDS.size
    if name == "grpo_loss":
        ratios = (chosen - old).exp()
        return -torch.minimum(ratios * weights, ratios.clamp(0.8, 1.2) * weights)[scored].mean()
    if name == "loss":
        return -chosen[scored].mean()
    taught = log_probs(teacher).detach()
    return (taught.exp() * (taught - each)).sum(-1)[scored].mean()


def merged_in_peft(base, adapter):
    model = peft.PeftModel.from_pretrained(families.load_in_transformers(base), adapter)
    return model.merge_and_unload().requires_grad_()


def by_factor(adapters):
    return {f"{name}.{factor}": getattr(each, factor) for name, each in adapters.items() for factor in "ab"}


def factor_gradients(adapters, of_merged):
    """The chain rule, from the gradients of the merged weights."""

    def of(adapter, whole):
        whole = whole * adapter.alpha / adapter.a.shape[-2]
        return adapter._replace(a=adapter.b.mT @ whole, b=whole @ adapter.a.mT)

    return by_factor({name: of(each, of_merged[f"{name}.weight"]) for name, each in adapters.items()})


def in_e4m3(x):
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 448
    return x + ((x / scale).to(torch.float8_e4m3fn).float() * scale - x).detach()


def gradients_in_fp8(reference):
    """With the rows of each projection's weight, input and cotangent rounded."""

    def round_cotangent(layer, inputs, output):
        output.register_hook(in_e4m3)

    for layer in reference.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = in_e4m3(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, inputs: in_e4m3(*inputs))
            layer.register_forward_hook(round_cotangent)
    return families.gradients_of(reference, their_loss("loss", reference, None))


@pytest.mark.parametrize(("family", "name"), sweep(itertools.product(FAMILIES, ROWS), default=DIAGONAL))
def test_the_loss_and_every_gradient(family, name, tmp_path, caplog):
    row, base = ROWS[name], tmp_path / "base"
    options, quantize, is_fp8 = dict(row.options), row.options.get("quantize"), "fp8" in row.options
    if is_fp8:
        reference = families.steady_model(family, 0.05, {}, **families.every_expert(family))
    else:
        reference = families.steady_model(family, 0.15, SIZES)
    reference.save_pretrained(base)
    plain = fm.Decoder.from_pretrained(base)
    if all(isinstance(block.mlp, ExpertsSpec) for block in plain.config.spec.blocks):
        options.pop("tiled_mlp", None)

    with on_mesh((2,) * len(row.axes), row.kind, row.axes):
        model = fm.Decoder.from_pretrained(base, **options)
        teacher = fm.Decoder.from_pretrained(base) if row.loss == "distillation_loss" else None
        if quantize:
            targets = [
                *fm.add_lora(nnx.clone(model), 1, rngs=nnx.Rngs(0)),
                *["experts"] * bool(plain.config.num_experts),
            ]
            fm.add_lora(model, 2, alpha=3, targets=targets, rngs=nnx.Rngs(0))
            fm.save_lora(trained(model, 0.1), tmp_path / "adapter")
            adapters = fm.export_lora(model)
        wrt = nnx.DiffState(0, nnx.LoRAParam if quantize else nnx.Variable)
        step = nnx.value_and_grad(lambda model, teacher: our_loss(row.loss, model, teacher), argnums=wrt)
        loss, gradients = jax.jit(step)(model, teacher)
        nnx.update(model, gradients)
        ours = by_factor(fm.export_lora(model)) if quantize else model.export_weights()
    assert "gathers" not in caplog.text

    student = reference
    if quantize:
        scaled = [name for name in model.export_weights() if name.endswith("weight_scale")]
        assert all(name.startswith("model.layers.") and "router" not in name for name in scaled)
        with_rounded_weights(plain, model, quantize).save_pretrained(tmp_path / "rounded")
        student = merged_in_peft(tmp_path / "rounded", tmp_path / "adapter")
    theirs = families.gradients_of(student, expected := their_loss(row.loss, student, reference))
    theirs = factor_gradients(adapters, theirs) if quantize else theirs
    assert ours.keys() == theirs.keys()
    errors = {name: relative_error(ours[name], theirs[name]) for name in ours}
    if is_fp8:
        # One array's error is largely chance. The limit must stay far from that of a wrong gradient.
        limit = 2 * np.median([relative_error(each, theirs[key]) for key, each in gradients_in_fp8(reference).items()])
        assert [key for key in ours if ours[key].any() != theirs[key].any()] == []
        assert 1e-3 < np.median(list(errors.values())) < min(limit, 0.5)
        # A norm after each part magnifies its errors.
        if not hasattr(reference.model.layers[0], "post_feedforward_layernorm"):
            assert 1e-3 < errors["model.embed_tokens.weight"] < 0.1
        assert float(loss) == pytest.approx(expected.item(), rel=1e-2)
    else:
        assert {name: error for name, error in errors.items() if not error < 1e-4} == {}
        assert float(loss) == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize("family", sweep(FAMILIES, default=["glm4_moe_lite"]))
def test_pefts_adapter_loads_is_saved_again_and_merges(family, tmp_path):
    """By these names, PEFT adapts the routed experts of some families too."""
    (reference := families.random_model(family)).save_pretrained(base := tmp_path / "base")
    linear = (name for name, each in reference.model.named_modules() if isinstance(each, torch.nn.Linear))
    torch.manual_seed(0)
    theirs = train_in_peft(base, tmp_path / "theirs", target_modules=sorted({x.rpartition(".")[2] for x in linear}))
    model = fm.Decoder.from_pretrained(base, scan_layers=True)
    fm.load_lora(model, tmp_path / "theirs")
    fm.save_lora(model, tmp_path / "ours")
    assert relative_error(in_peft(base, tmp_path / "ours"), theirs) < 1e-5
    fm.merge_lora(model)
    model.save_pretrained(tmp_path / "merged")
    assert relative_error(families.logits(families.load_in_transformers(tmp_path / "merged")), theirs) < 1e-5


@pytest.mark.parametrize("family", sweep(["glm4_moe", "mixtral", "qwen3_moe"], default=["glm4_moe"]))
def test_an_adapter_on_a_router_is_refused(family, saved, tmp_path):
    train_in_peft(base := saved(family)[1], tmp_path, target_modules="all-linear")
    with pytest.raises(ValueError, match=r"the router 'model\.layers\.\d\.mlp\.gate'.*Merge the adapter in PEFT"):
        fm.load_lora(fm.Decoder.from_pretrained(base), tmp_path)
