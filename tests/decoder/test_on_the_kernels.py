"""Each family in bfloat16, at sizes that the kernels take, is as accurate as transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flax_modules import Decoder
from flax_modules.decoder.config import FAMILIES
from tests.attention.problems import runs
from tests.decoder import families
from tests.decoder.test_packing import apart, loss_and_gradients
from tests.support.accuracy import relative_error

SEGMENTS = runs([(0, 5), (1, 1), (2, 9), (3, 130), (-1, 14)], [(-1, 3), (0, 156)])
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES |= {"head_dim": 64, "sliding_window": 40, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 256}
SIZES |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "global_head_dim": 512}
SIZES |= {"hidden_size_per_layer_input": 128, "q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 64}
# One layer shares its keys and values of 512 with another.
_GEMMA4 = {"num_hidden_layers": 3, "layer_types": ["sliding_attention", *["full_attention"] * 2]}
_LONGROPE = {"rope_type": "longrope", "short_factor": [2] * 24, "long_factor": [2] * 24}
OWN_SIZES = {
    "gemma4_text": {"head_dim": 256, "num_kv_shared_layers": 1, **_GEMMA4},
    "gemma4_unified_text": {"head_dim": 256},
    "deepseek_v3": {"num_key_value_heads": 2, "qk_nope_head_dim": 128, "v_head_dim": 128},
    "glm4_moe_lite": {"num_key_value_heads": 2, "qk_nope_head_dim": 192, "v_head_dim": 256},
    "phi3": {"rope_parameters": _LONGROPE},
    **{family: {"head_dim": 256} for family in ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")},
}


def expected_kernels(config):
    ops = {"dot_product_attention", "fused_linear_cross_entropy"} | ({"moe_mlp"} if config.num_experts else set())
    ops |= set() if all(config.expert_layers) else {"gated_mlp"}
    is_hybrid = "linear_attention" in (config.layer_types or ())
    return ops | ({"gated_delta_rule", "causal_conv1d", "gated_rms_norm"} if is_hybrid else set())


def pooled(gradients):
    """The error of a few numbers is a matter of luck, so the smallest arrays count as one."""
    small = sorted(name for name, each in gradients.items() if each.size < 64)
    large = {name: each for name, each in gradients.items() if name not in small}
    return large | ({"small": np.concatenate([gradients[name].ravel() for name in small])} if small else {})


def reference_model(family):
    return families.steady_model(family, 0.05, SIZES, **families.every_expert(family), **OWN_SIZES.get(family, {}))


@pytest.mark.parametrize(
    ("family", "where"),
    [
        *(pytest.param(family, "gpu", marks=pytest.mark.gpu) for family in FAMILIES),
        pytest.param("qwen3_5_text", "interpreter", marks=[pytest.mark.cpu, pytest.mark.exhaustive]),
    ],
)
def test_packed_rows(family, where, tmp_path, choices, request):
    (reference := reference_model(family)).save_pretrained(tmp_path)
    ids, labels = families.batch(*SEGMENTS.shape)
    implementation = request.getfixturevalue("mosaic") if where == "interpreter" else None
    model = Decoder.from_pretrained(tmp_path, dtype=jnp.bfloat16, implementation=implementation)
    jax.clear_caches()  # an op records its choice when it is traced, and families share traces
    # In transformers, a mask of ones turns packing off.
    mask = np.ones_like(ids) if family == "gemma4_unified_text" else None
    loss, gradients = loss_and_gradients(model, ids, labels, segment_ids=SEGMENTS, attention_mask=mask)
    exact, rounded = (apart(cast(), ids, labels, SEGMENTS) for cast in (reference.float, reference.bfloat16))
    assert float(loss) == pytest.approx(exact[0], rel=4e-3)
    ours, exact, rounded = map(pooled, (gradients.export_weights(), exact[1], rounded[1]))
    errors = {name: [relative_error(each[name], exact[name]) for each in (ours, rounded)] for name in exact}
    assert {name: pair for name, pair in errors.items() if not pair[0] <= 2 * pair[1]} == {}
    ops = expected_kernels(model.config)
    assert {choice for choice in choices() if choice[0] in ops} == {(op, "mosaic") for op in ops}
