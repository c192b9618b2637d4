"""Float32 products use TF32 only where PyTorch's do."""

import re
import types

import jax
import pytest
import torch

import interop
import pallas_kernels
from interop import reference
from interop.bridge import programs

SWITCHES = {
    "none": (lambda: None, "HIGHEST"),
    "allow_tf32": (lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True), "HIGH"),
    "set_float32_matmul_precision": (lambda: torch.set_float32_matmul_precision("high"), "HIGH"),
    "fp32_precision": (lambda: setattr(torch.backends, "fp32_precision", "tf32"), "HIGH"),
}
OPS = {
    "gated_mlp": lambda ops, x, w, labels: ops.gated_mlp(x, w, w.flip(0), w.flip(1)),
    "tiled_gated_mlp": lambda ops, x, w, labels: ops.tiled_gated_mlp(x, w, w.flip(0), w.flip(1)),
    "swiglu_linear": lambda ops, x, w, labels: ops.swiglu_linear(x, x.flip(0), w),
    "tiled_linear": lambda ops, x, w, labels: ops.tiled_linear(x, w),
    "fused_loss": lambda ops, x, w, labels: ops.fused_linear_cross_entropy(x, w, labels),
}


@pytest.fixture(autouse=True)
def _as_a_user_starts():
    """The suite sets JAX to its highest precision, which would hide all this."""
    with jax.default_matmul_precision(None):
        yield
    torch.set_float32_matmul_precision("highest")
    for backend in torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul:
        backend.fp32_precision = "none"


@pytest.fixture
def precisions(monkeypatch):
    """For each program that the bridge runs, the precisions of the products in its lowered text."""
    found, jit = [], jax.jit

    def lowering_jit(fn, **options):
        jitted = jit(fn, **options)

        def run(*args):
            products = [line for line in jitted.lower(*args).as_text().splitlines() if "dot_general" in line]
            found.append({(re.findall(r"precision = \[(\w+)", line) or ["DEFAULT"])[0] for line in products})
            return jitted(*args)

        return run if fn.__module__ == programs.__name__ else jitted

    monkeypatch.setattr(jax, "jit", lowering_jit)
    return found


@pytest.mark.cpu
@pytest.mark.parametrize("switch", SWITCHES)
def test_both_programs_follow_each_of_pytorchs_switches(switch, precisions, randn):
    turn_on, expected = SWITCHES[switch]
    product, x = interop.torch_function(lambda x: x @ x), randn(4, 4)
    product(x).sum().backward()
    turn_on()
    product(x).sum().backward()
    assert precisions == [{"HIGHEST"}] * 2 + [{expected}] * 2


@pytest.mark.cpu
@pytest.mark.exhaustive
def test_hand_written_backward_passes_follow_too(precisions, randn):
    mlp = interop.torch_function(lambda x, w: pallas_kernels.gated_mlp(x, w, w, w))
    loss = interop.torch_function(lambda *a: pallas_kernels.fused_linear_cross_entropy(*a, low_memory=True))
    x, weight = randn(4, 8), randn(8, 8)
    loss(mlp(x, weight), weight, torch.arange(4)).backward()
    assert precisions == [{"HIGHEST"}] * 4


@pytest.mark.cpu
def test_half_precision_and_a_choice_made_in_jax_are_left_alone(precisions, randn):
    product = interop.torch_function(lambda x: x @ x)
    product(randn(4, 4, dtype=torch.bfloat16))
    with jax.default_matmul_precision("tensorfloat32"):
        product(randn(4, 4))
    assert precisions == [{"DEFAULT"}, {"HIGH"}]


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPS)
def test_float32_is_exact_on_a_gpu_until_pytorch_allows_tf32(name, randn):
    x, weight, labels = randn(512, 512), randn(512, 512, scale=512**-0.5), torch.randint(512, (512,), device="cuda")

    def results(ops, dtype):
        inputs = x.to(dtype), weight.to(dtype)
        out = OPS[name](ops, *inputs, labels)
        cotangent = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
        return [result for result in (out, *torch.autograd.grad(out, inputs, cotangent)) if result.ndim]

    def errors():
        return [((a - b).norm() / b.norm()).item() for a, b in zip(results(interop, torch.float32), exact, strict=True)]

    plain = types.SimpleNamespace(
        **vars(reference) | {"tiled_gated_mlp": reference.gated_mlp, "tiled_linear": torch.nn.functional.linear}
    )
    exact = [result.detach() for result in results(plain, torch.float64)]
    assert max(errors()) < 1e-5
    if torch.cuda.get_device_capability() >= (8, 0):
        torch.backends.cuda.matmul.allow_tf32 = True
        assert min(errors()) > 5e-5
