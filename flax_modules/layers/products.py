"""The layers' bare products and biases, with gradients that are summed in float32."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import backend
from jax.typing import DTypeLike


def multiply(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`x @ kernel`, in the dtype of `x`."""
    return jnp.matmul(x, kernel.astype(x.dtype), preferred_element_type=result_dtype(x, kernel)).astype(x.dtype)


def result_dtype(x: jax.Array, kernel: jax.Array) -> DTypeLike:
    """The dtype to ask of a product of `x` and `kernel`.

    On a CPU, XLA adds up in bfloat16 where a bfloat16 product is then transposed, as a kernel's gradient is.
    """
    meshes = jax.sharding.get_abstract_mesh(), jax.typeof(kernel).sharding.mesh, jax.typeof(x).sharding.mesh
    meshed = next((mesh.abstract_device for mesh in meshes if mesh.abstract_device), None)
    on_cpu = (meshed or backend.get_default_device()).platform == "cpu"
    return jnp.float32 if on_cpu and x.dtype == jnp.bfloat16 else x.dtype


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
