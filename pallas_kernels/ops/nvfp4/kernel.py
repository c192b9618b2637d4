"""The NVFP4 base of a `Weight`, for inference: the input is quantised too."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.dispatch import Implementation
from pallas_kernels.ops.nvfp4.array import Nvfp4Array
from pallas_kernels.ops.nvfp4.calibration import nvfp4_global_scale
from pallas_kernels.ops.nvfp4.linear import nvfp4_linear
from pallas_kernels.ops.nvfp4.quantize import relu2_quantize_nvfp4
from pallas_kernels.varying import vary


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Nvfp4Kernel:
    """A checkpoint's arrays.

    Attributes:
      input_axes: The mesh axes that split the input. A dynamic scale spans them, so no mesh changes the result.
    """

    weight: Any
    weight_scale: Any
    weight_scale_2: Any
    input_scale: Any = None
    pre_quant_scale: Any = None
    input_axes: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    implementation: Implementation | None = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        """`[in, out]`, as of any other base. `weight` has a row for each output, and two values to a byte."""
        return 2 * self.weight.shape[1], self.weight.shape[0]

    @property
    def can_fuse_relu2(self) -> bool:
        return self.input_scale is not None and self.pre_quant_scale is None

    def multiply(self, x: jax.Array) -> jax.Array:
        if self.pre_quant_scale is not None:
            x = (x.astype(jnp.float32) * self.pre_quant_scale).astype(x.dtype)
        global_scale = self._dynamic_scale(x) if self.input_scale is None else 1 / self.input_scale
        return nvfp4_linear(x, self._array(), global_scale=global_scale, implementation=self.implementation)

    def multiply_relu2(self, x: jax.Array) -> jax.Array:
        """`multiply(relu2(x))`, if `can_fuse_relu2`."""
        quantized = relu2_quantize_nvfp4(x, 1 / self.input_scale, swizzled=False, implementation=self.implementation)
        return nvfp4_linear(quantized, self._array())

    def _array(self) -> Nvfp4Array:
        scales = lax.bitcast_convert_type(self.weight_scale, jnp.uint8)
        return Nvfp4Array(self.weight, scales, 1 / self.weight_scale_2, swizzled=False)

    def _dynamic_scale(self, x: jax.Array) -> jax.Array:
        # The matmul is what refuses a derivative, with the better message.
        largest = jnp.abs(lax.stop_gradient(x)).max(initial=0)
        if self.input_axes:
            largest = lax.pmax(vary(largest, self.input_axes), self.input_axes)
        return nvfp4_global_scale(largest)
