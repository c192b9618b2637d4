"""Padding to a bucket of tokens, and the bound on compiled programs."""

import gc
import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
import torch
from torch.testing import assert_close

import interop
from interop import reference
from interop.bridge import programs
from interop.nn import buckets
from interop.parity import check as parity
from tests.support.sweeps import sweep

LOSS_REPORTS = {"return_z_loss": True, "return_token_accuracy": True, "return_predicted_tokens": True}
SMOOTHED = {"label_smoothing": 0.1, "lse_square_scale": 0.1, "ignore_index": 0}
# Each op's inputs, by their shapes after the tokens' axes or as ("whole", shape), and options that padding could upset.
CASES = {
    "rms_norm": ([(8,), ("whole", 8)], {"eps": 0.0}),
    "add_rms_norm": ([(8,), (8,), ("whole", 8)], {"eps": 0.0}),
    "swiglu": ([(8,), (8,)], {}),
    "geglu": ([(8,), (8,)], {}),
    "relu2": ([(8,)], {}),
    "swiglu_linear": ([(8,), (8,), ("whole", 8, 4), ("whole", 4)], {}),
    "gated_mlp": ([(8,), ("whole", 8, 6), ("whole", 8, 6), ("whole", 6, 8)], {}),
    "tiled_gated_mlp": ([(8,), ("whole", 8, 6), ("whole", 8, 6), ("whole", 6, 8)], {}),
    "tiled_linear": ([(8,), ("whole", 4, 8), ("whole", 4)], {}),
    "rope": ([(2, 8), (8,), (8,)], {}),
    "apply_rotary_pos_emb": ([(2, 8), (1, 8), (8,), (8,)], {"unsqueeze_dim": 2}),
    "cross_entropy": ([(8,), "labels"], SMOOTHED | LOSS_REPORTS | {"reduction": "none"}),
    "fused_linear_cross_entropy": ([(8,), ("whole", 8, 8), "labels"], SMOOTHED | LOSS_REPORTS),
}


def call_of(name, tokens, randn, device):
    shapes, options = CASES[name]
    inputs = [
        torch.randint(8, tokens, device=device)
        if shape == "labels"
        else randn(*(shape[1:] if shape[0] == "whole" else tokens + shape))
        for shape in shapes
    ]
    if "labels" in shapes:
        options = options | {"token_weights": torch.rand(tokens, device=device)}
    return (lambda *tensors: getattr(interop, name)(*tensors, **options)), inputs


def test_buckets_are_few_and_close():
    sizes = {tokens: buckets.bucket(tokens) for tokens in range(32769)}
    assert all(tokens <= size <= max(tokens + 127, tokens * 1.125) for tokens, size in sizes.items())
    assert all(sizes[size] == size for size in [*sizes.values(), *(2**power for power in range(16)), 3 * 4096])
    assert {sizes[tokens] for tokens in range(1000, 1040)} == {1024, 1152}
    assert 2 * len(set(sizes.values())) <= programs.PROGRAMS_KEPT


@pytest.mark.parametrize("name", sweep(CASES, default=["add_rms_norm", "apply_rotary_pos_emb", "cross_entropy"]))
def test_padding_changes_no_result_and_lengths_share_a_program(name, randn, device, crossings, monkeypatch):
    results = []
    for tokens in (1, 9), (3, 5):
        op, inputs = call_of(name, tokens, randn, device)
        results.append(parity.evaluate(op, inputs, None))
    shapes = [[tensor.shape for tensor in tensors] for tensors in crossings]
    assert shapes[:2] == shapes[2:]
    assert shapes[0][0][:2] == (1, 16)
    for module in buckets, interop.nn.rotary:
        monkeypatch.setattr(module, "bucket", lambda tokens: tokens)
    unpadded = parity.evaluate(op, inputs, None)
    assert crossings[4][0].shape[:2] == (3, 5)
    assert_close(vars(results[1]), vars(unpadded), atol=1e-5, rtol=1e-5)
    assert all(output.is_contiguous() for output in results[1].outputs.values())


@pytest.mark.parametrize("name", sweep(CASES, default=["rms_norm", "rope", "gated_mlp"]))
def test_tokens_that_fill_a_bucket_cross_as_they_are(name, randn, device, crossings):
    op, inputs = call_of(name, (2, 4), randn, device)
    with torch.no_grad():
        op(*inputs)
    floats = [(tensor.data_ptr(), tensor.shape) for tensor in inputs if tensor.is_floating_point()]
    assert [(tensor.data_ptr(), tensor.shape) for tensor in crossings[0][: len(floats)]] == floats


@pytest.mark.parametrize("table", [(7, 8), (1, 5, 8), (3, 5, 8), (3, 1, 6, 8)])
def test_every_form_of_rotary_table_is_padded(table, randn, device, crossings):
    x, angles = randn(3, 2, 5, 8), torch.randn(*table[:-1], 4, device=device).tile(2)
    cos, sin = (t.reshape(-1, 1, *table[-2:])[:, :, :5] for t in (angles.cos(), angles.sin()))
    rotated = interop.rope(x, angles.cos(), angles.sin(), head_axis=1)
    assert_close(rotated, x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin)
    assert (crossings[0][0].shape, rotated.stride()) == ((1, 16, 2, 8), x.stride())


@pytest.mark.cpu
def test_rotary_shares_a_program_between_a_full_bucket_and_a_padded_one(randn):
    counts = []
    for length in 7, 8:
        q, table = randn(1, length, 3, 6).transpose(1, 2), torch.ones(1, length, 6)
        interop.apply_rotary_pos_emb(q, q, table, table)
        interop.rope(q, table, table, head_axis=1)
        counts.append(len(jax.devices()[0].client.live_executables()))
    assert counts[1] <= counts[0]


@pytest.mark.exhaustive
@pytest.mark.parametrize("ids", [(3,), (3, 5)])
def test_adapter_ids_follow_their_tokens(ids, randn, device, crossings):
    x, weight, a, b = randn(3, 5, 8), randn(9, 8), randn(2, 2, 8), randn(2, 9, 2)
    labels, ids = torch.randint(9, (3, 5), device=device), torch.randint(2, ids, device=device)
    merged = (weight + b @ a)[ids.view(3, -1).expand(3, 5)]
    expected = reference.cross_entropy(torch.einsum("bsh,bsvh->bsv", x, merged), labels)
    assert_close(interop.fused_linear_cross_entropy(x, weight, labels, lora_a=a, lora_b=b, adapter_ids=ids), expected)
    assert crossings[0][0].shape == {1: (3, 8, 8), 2: (1, 16, 8)}[ids.ndim]


def test_flattening_hides_no_mistake_and_errors_show_the_callers_shapes(randn):
    with pytest.raises(ValueError, match=r"residual has shape \(5, 3, 8\); it must be \(3, 5, 8\)"):
        interop.add_rms_norm(randn(3, 5, 8), randn(5, 3, 8))
    with pytest.raises(ValueError, match=r"residual has shape \(3, 5, 4\); it must be \(3, 5, 8\)"):
        interop.add_rms_norm(x=randn(3, 5, 8), residual=randn(3, 5, 4))
    with pytest.raises(ValueError, match="hold 1 positions"):
        interop.rope(randn(3, 5, 2, 8), randn(1, 8), randn(1, 8))
    with pytest.raises(ValueError, match="does not fit x"):
        interop.rope(randn(3, 5, 2, 8), randn(2, 5, 8), randn(2, 5, 8))


@pytest.mark.cpu
@pytest.mark.quick
@pytest.mark.exhaustive
def test_only_the_most_recent_programs_are_kept(randn, monkeypatch):
    def alive():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    monkeypatch.setattr(programs, "PROGRAMS_KEPT", 2)
    bridged, x, before = interop.torch_function(jnp.sin), randn(1), alive()
    first = bridged(x)
    for length in range(2, 7):
        bridged(randn(length)).sum().backward()
    assert alive() - before == 2 * 2
    assert_close(torch.autograd.grad(first, x)[0], x.cos())
    del bridged, first
    assert alive() == before


@pytest.mark.cpu
@pytest.mark.exhaustive
@pytest.mark.timeout(900)
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_thousand_random_lengths_run_in_flat_memory():
    run = subprocess.run([sys.executable, "-m", "tests.interop.random_lengths"], capture_output=True, check=True)
    readings = [json.loads(line) for line in run.stdout.splitlines()]
    settled, last = readings[4], readings[-1]
    assert last["steps"] == 1000
    assert last["programs"] <= 2 * 4 * len({buckets.bucket(tokens) for tokens in range(65, 1153)})
    assert last["programs"] == settled["programs"]
    assert last["maps"] <= settled["maps"] + 100
    assert last["MiB"] <= settled["MiB"] + 50
