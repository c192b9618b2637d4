"""Attention in three kernels: the output, the queries' gradient, and the keys' and values' gradients.

Each element of a result is summed by one warpgroup in a fixed order, so all of them are the same on every run.
Those here need Hopper, and `portable` has the same for other GPUs.
"""

import jax
import jax.numpy as jnp

from pallas_kernels.mosaic.attention import key_gradients, outputs, query_gradients
from pallas_kernels.mosaic.attention.portable import kernels as portable_kernels
from pallas_kernels.mosaic.attention.problem import WIDTHS, AttentionProblem, from_matrix, to_matrix
from pallas_kernels.mosaic.attention.softmax import LOG2_E
from pallas_kernels.mosaic.launch import run_once
from pallas_kernels.scores import Scores, output_sums

LARGEST_HEAD = max(WIDTHS)


def forward(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segment_ids: jax.Array | None,
    sinks: jax.Array | None,
    scores: Scores,
    *,
    portable: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """The output, and the logsumexp as `[batch, heads, length]`. That is +inf where a query sees nothing."""
    problem = AttentionProblem.of(query, value, scores)
    q, k, v = to_matrix(query, problem.width), to_matrix(key, problem.width), to_matrix(value, problem.value_width)
    kernel = portable_kernels.outputs if portable else outputs.run
    output, log2_sums = run_once(kernel(problem, q, k, v, segment_ids, sinks))
    return from_matrix(output, (*query.shape[:3], value.shape[3])), log2_sums[..., : problem.queries] / LOG2_E


def backward(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segment_ids: jax.Array | None,
    output: jax.Array,
    logsumexp: jax.Array,
    cotangent: jax.Array,
    scores: Scores,
    *,
    query_is_frozen: bool = False,
    keys_are_frozen: bool = False,
    portable: bool = False,
) -> tuple[jax.Array | None, jax.Array | None, jax.Array | None, jax.Array]:
    """The gradients of query, key and value, None if frozen, and the row sums of `output * cotangent`."""
    problem = AttentionProblem.of(query, value, scores)
    q, k = (to_matrix(array, problem.width) for array in (query, key))
    v, o, d_output = (to_matrix(array, problem.value_width) for array in (value, output, cotangent))
    operands = q, k, v, d_output, problem.to_vector(logsumexp * LOG2_E, jnp.inf)
    if query_is_frozen:
        d_query, delta = None, output_sums(output, cotangent)
    elif portable:
        delta = output_sums(output, cotangent)
        d_query = portable_kernels.query_gradients(problem, *operands, problem.to_vector(delta, 0), segment_ids)
        d_query = from_matrix(d_query, query.shape)
    else:
        d_query, delta = query_gradients.run(problem, *operands, o, segment_ids)
        d_query, delta = from_matrix(d_query, query.shape), delta[..., : problem.queries]
    if keys_are_frozen:
        return d_query, None, None, delta
    kernel = portable_kernels.key_gradients if portable else key_gradients.run
    d_key, d_value = kernel(problem, *operands, problem.to_vector(delta, 0), segment_ids)
    return d_query, from_matrix(d_key, key.shape), from_matrix(d_value, value.shape), delta
