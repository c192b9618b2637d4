"""The layers' bare products, with gradients that are summed in float32."""

import jax
import jax.numpy as jnp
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
