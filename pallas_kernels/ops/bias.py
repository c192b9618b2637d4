"""The one way in which ops and layers add a bias."""

import jax
import jax.numpy as jnp
from jax import lax


@jax.custom_jvp
def add_bias(y: jax.Array, bias: jax.Array) -> jax.Array:
    """`y + bias`, in the dtype of `y`."""
    return y + lax.broadcast_to_rank(bias.astype(y.dtype), y.ndim)


@add_bias.defjvp
def _add_bias_jvp(primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]) -> tuple:
    # Transposed, this sums the bias's gradient in float32, where autodiff would use the dtype of `y`.
    y = add_bias(*primals)
    dy, dbias = (tangent.astype(jnp.float32 if y.dtype.itemsize < 4 else y.dtype) for tangent in tangents)
    return y, (dy + lax.broadcast_to_rank(dbias, y.ndim)).astype(y.dtype)
