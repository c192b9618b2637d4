"""Each op as a training step on shapes alone, for the tests that lower or compile it."""

import functools

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from pallas_kernels import internal


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def step(op, trained, *shapes, implementation="mosaic", **options):
    """(function, shapes) of forward plus backward for the first `trained` arguments, on the kernels."""
    fn = functools.partial(op, implementation=implementation, **options)

    def run(cotangent, *arrays):
        output, pullback = jax.vjp(lambda *some: fn(*some, *arrays[trained:]), *arrays[:trained])
        return output, pullback(cotangent)

    return run, jax.eval_shape(fn, *shapes), *shapes


def norm(rows, width, dtype=jnp.bfloat16, weight_dtype=jnp.bfloat16, trained=2, **options):
    return step(pk.rms_norm, trained, array(rows, width, dtype=dtype), array(width, dtype=weight_dtype), **options)


def add_norm(rows, width, **options):
    return step(pk.add_rms_norm, 3, array(rows, width), array(rows, width), array(width), **options)


def gated_norm(*shape, dtype=jnp.bfloat16, trained=3, **options):
    return step(pk.gated_rms_norm, trained, *[array(*shape, dtype=dtype)] * 2, array(shape[-1]), **options)


def convolution(*shape, width=4, dtype=jnp.bfloat16, biased=False, trained=None, activation="silu"):
    def packed(*arrays, **options):
        return pk.causal_conv1d(*arrays[:-1], segment_ids=arrays[-1], activation=activation, **options)

    arrays = array(*shape, dtype=dtype), array(width, shape[-1], dtype=dtype), *[array(shape[-1])] * biased
    return step(packed, trained or len(arrays), *arrays, array(*shape[:-1], dtype=jnp.int32))


def gated(op, *shape, **options):
    return step(op, 2, array(*shape), array(*shape), **options)


def rope(length, head_dim, rotary_dim, unsqueeze_dim, **options):
    q, k = (array(4, *((n, length) if unsqueeze_dim == 1 else (length, n)), head_dim) for n in (32, 8))
    table = array(length, rotary_dim, dtype=jnp.float32)
    return step(pk.apply_rotary_pos_emb, 2, q, k, table, table, unsqueeze_dim=unsqueeze_dim, **options)


def norm_then_rope(x, weight, cos, sin, *, implementation, eps=1e-6, offset=0.0, casting_mode="llama"):
    source = internal.NormInput(x, weight, internal.NormOptions(eps, offset, casting_mode))
    return internal.normed_rope(source, cos, sin, implementation=implementation)


def normed_rope(*shape, rotary_dim, dtype=jnp.bfloat16, trained=2):
    table = array(1, shape[1], rotary_dim, dtype=jnp.float32)
    return step(norm_then_rope, trained, array(*shape, dtype=dtype), array(shape[-1], dtype=dtype), table, table)


def cross_entropy(tokens, classes, dtype=jnp.bfloat16, **options):
    def loss(logits, labels, **options):
        output = pk.cross_entropy(logits, labels, **options)
        return (output.loss, output.token_accuracy) if isinstance(output, pk.CrossEntropyOutput) else output

    return step(loss, 1, array(tokens, classes, dtype=dtype), array(tokens, dtype=jnp.int32), **options)
