"""Every kernel of the package compiles for an H100. A new kernel fails this test until a program here reaches it."""

import ast
import pathlib
import traceback

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_kernels as pk
from pallas_kernels import mosaic
from tests.rows import programs
from tests.rows.programs import array, step
from tests.support.offline import compile_offline

pytestmark = [pytest.mark.cpu, pytest.mark.lowering]

LAUNCHERS = {"launch", "launch_in_place", "run_blocks", "run_blocks_in_place", "matmul"}
T, H, F, V = 1024, 512, 1536, 4096


def functions_that_launch():
    """(file, name) of the functions that call a launcher, directly or through a function of their own file."""
    found = set()
    for path in pathlib.Path(mosaic.__file__).parent.rglob("*.py"):
        functions = [node for node in ast.parse(path.read_text("utf-8")).body if isinstance(node, ast.FunctionDef)]
        launching = set()
        for _ in functions:
            launching |= {function.name for function in functions if _callees(function) & (LAUNCHERS | launching)}
        found |= {(str(path), name) for name in launching}
    return found


def _callees(function):
    callees = (node.func for node in ast.walk(function) if isinstance(node, ast.Call))
    return {getattr(callee, "attr", None) or getattr(callee, "id", None) for callee in callees}


def lora_mlp(x, gate, up, down, a, b, **options):
    return pk.lora_gated_mlp(
        x, gate, up, down, gate_lora_a=a, gate_lora_b=b, down_lora_a=b.T, down_lora_b=a.T, **options
    )


def quantize(op, *shape):
    return lambda x: op(x, 100.0, implementation="mosaic"), array(*shape)


def every_program():
    mlp = array(T, H), array(H, F), array(H, F), array(F, H)
    head = array(T, H), array(V, H), array(T, dtype=jnp.int32)
    yield programs.norm(T, H)
    yield programs.add_norm(T, H)
    yield programs.rope(T, 128, 128, 1)
    yield programs.gated(pk.swiglu, T, F)
    yield programs.gated(pk.geglu, T, F)
    yield step(pk.relu2, 1, array(T, F))
    yield programs.cross_entropy(T, V)
    yield step(pk.swiglu_linear, 3, array(T, F), array(T, F), array(F, H))
    yield step(pk.gated_mlp, 4, *mlp, save_product=False)
    yield step(pk.gated_mlp, 4, *mlp, save_product=True)
    # In float32 the products are XLA's, and a row kernel overwrites their results.
    yield step(pk.gated_mlp, 4, *(array(*operand.shape, dtype=jnp.float32) for operand in mlp))
    yield step(pk.tiled_gated_mlp, 4, *mlp, num_shards=2)
    yield step(lora_mlp, 6, *mlp, array(H, 16), array(16, F))
    yield step(pk.fused_linear_cross_entropy, 2, *head)
    yield step(pk.fused_linear_cross_entropy, 2, *head, low_memory=True)
    yield quantize(pk.quantize_nvfp4, T + 1, F + 16)
    yield quantize(pk.relu2_quantize_nvfp4, T, 2048)


@pytest.mark.exhaustive
def test_every_kernel_compiles(monkeypatch):
    reached, kernel = set(), plgpu.kernel

    def record(*args, **kwargs):
        reached.update((frame.filename, frame.name) for frame in traceback.extract_stack())
        return kernel(*args, **kwargs)

    monkeypatch.setattr(plgpu, "kernel", record)
    jax.clear_caches()
    for program in every_program():
        compile_offline(*program).assert_kernels_are_healthy()
    assert len(functions_that_launch()) > len(LAUNCHERS)
    assert functions_that_launch() - reached == set()
