import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk

pytestmark = pytest.mark.cpu

X = np.ones((4, 32), np.float32)
ARRAY = pk.Nvfp4Array(np.zeros((4, 16), np.uint8), np.zeros(512, np.uint8), 1.0)


def changed(**fields):
    return dataclasses.replace(ARRAY, **fields)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pk.quantize_nvfp4(X[:, :24]), ValueError, r"x has shape \(4, 24\).*multiple of 16"),
        (lambda: pk.relu2_quantize_nvfp4(X[0, 0], 1.0), ValueError, r"x has shape \(\)"),
        (lambda: pk.quantize_nvfp4(X.astype(np.int32)), TypeError, "x has dtype int32"),
        (lambda: pk.relu2_quantize_nvfp4(X, None), ValueError, "global_scale is None"),
        (lambda: pk.quantize_nvfp4(X, np.ones(2)), ValueError, r"global_scale is of shape \(2,\)"),
        (lambda: pk.quantize_nvfp4(X, 0), ValueError, "global_scale=0.0 must be a positive"),
        (lambda: pk.quantize_nvfp4(X, np.nan), ValueError, "global_scale=nan"),
        (lambda: pk.quantize_nvfp4(X, 1e60), ValueError, "finite float32"),
        (lambda: pk.quantize_nvfp4(X, 1.0, swizzled="no"), ValueError, "swizzled='no'"),
        (lambda: pk.quantize_nvfp4(X, 1.0, implementation="cuda"), ValueError, "implementation='cuda'"),
        (lambda: pk.dequantize_nvfp4(X), TypeError, "pass an Nvfp4Array"),
        (lambda: pk.dequantize_nvfp4(ARRAY, dtype=jnp.int8), ValueError, "dtype='int8'"),
        (lambda: pk.dequantize_nvfp4(ARRAY, implementation="mosaic"), ValueError, "no kernel"),
        (lambda: pk.dequantize_nvfp4(changed(swizzled=False)), ValueError, r"scales has shape \(512,\).*\(4, 2\)"),
        (lambda: pk.dequantize_nvfp4(changed(scales=np.zeros(512, np.float32))), TypeError, "scales has dtype"),
        (lambda: pk.nvfp4_linear(X, X), TypeError, "weight is a ndarray"),
        (lambda: pk.nvfp4_linear(X[:, :16], ARRAY), ValueError, r"weight has shape \(4, 32\).*\(out, 16\)"),
        (lambda: pk.nvfp4_linear(ARRAY, ARRAY, X[0]), ValueError, r"bias has shape \(32,\)"),
        (lambda: pk.nvfp4_linear(X, ARRAY, pre_quant_scale=X), ValueError, "pre_quant_scale has shape"),
        (lambda: pk.nvfp4_linear(ARRAY, ARRAY, pre_quant_scale=X[0]), ValueError, "pre_quant_scale.*quantised already"),
        (lambda: pk.nvfp4_linear(ARRAY, ARRAY, global_scale=1.0), ValueError, "global_scale.*quantised already"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)


@pytest.mark.parametrize(
    ("name", "fn", "argument"),
    [
        ("x", lambda x: pk.dequantize_nvfp4(pk.quantize_nvfp4(x)), X),
        ("x", lambda x: pk.dequantize_nvfp4(pk.relu2_quantize_nvfp4(x, 1.0)), X),
        ("x", lambda x: pk.nvfp4_linear(x, ARRAY), X),
        ("bias", lambda bias: pk.nvfp4_linear(X, ARRAY, bias), X[:, 0]),
        ("global_scale", lambda scale: pk.nvfp4_linear(X, ARRAY, global_scale=scale), 1.0),
        ("weight.global_scale", lambda scale: pk.nvfp4_linear(X, changed(global_scale=scale)), 1.0),
    ],
)
def test_there_is_no_derivative(name, fn, argument):
    with pytest.raises(TypeError, match=f"for inference, and has no derivative with respect to {name}"):
        jax.eval_shape(jax.grad(lambda argument: jax.jit(fn)(argument).sum()), argument)
    jax.eval_shape(jax.grad(lambda argument: fn(jax.lax.stop_gradient(argument)).sum()), argument)
