"""Decides how one call of a gated MLP runs."""

import dataclasses
import logging

import jax
import jax.numpy as jnp

from pallas_kernels import dispatch
from pallas_kernels.activations import Activation
from pallas_kernels.mosaic.epilogues import linear as kernels
from pallas_kernels.ops.fp8 import quantize
from pallas_kernels.ops.linear.contraction import Contraction
from pallas_kernels.ops.mlp.arguments import MlpOptions, MlpWeights

_logger = logging.getLogger("pallas_kernels")

# With a smaller gate, the fused kernels' large tiles leave SMs idle, and cuBLAS's small ones win.
_FUSION_PAYS_FROM_ELEMENTS = 2**24


@dataclasses.dataclass(frozen=True)
class MlpStrategy:
    """With `fused` the activation runs inside the matmuls; otherwise `implementation` runs it between them.

    With `fp8`, which excludes `fused`, the pass between the matmuls also quantises. With `saves_product`, which needs
    one of the two, h is among the saved arrays.
    """

    activation: Activation
    implementation: dispatch.Implementation
    fused: bool
    saves_product: bool = False
    fp8: bool = False
    portable: bool = False  # keeps the matmuls off the main loop

    @property
    def contraction(self) -> Contraction:
        return Contraction("portable" if self.portable else self.implementation)

    @property
    def token_multiple(self) -> int:
        return kernels.TOKEN_MULTIPLE if self.fused else 1

    def pad(self, tokens: jax.Array) -> jax.Array:
        """Appends rows of zeros. Their cotangents are zero too, so they add nothing to any gradient."""
        missing = -len(tokens) % self.token_multiple
        return jnp.pad(tokens, ((0, missing), (0, 0))) if missing else tokens


def choose_strategy(
    op: str, x: jax.Array, weights: MlpWeights, options: MlpOptions, tile_tokens: int | None = None
) -> MlpStrategy:
    """Fuses wherever it can if "mosaic" is requested, and by default only where that is faster."""
    activation, requested, (tokens, hidden) = options.activation, options.implementation, x.shape
    intermediate, out = weights.gate.features_out, weights.down.features_out
    if options.fp8:
        passes = [(hidden, 1, x.dtype), (intermediate, 3, jnp.bfloat16), (out, 1, x.dtype)]
        chosen = quantize.choose(op, requested, x, passes)
        return MlpStrategy(activation, chosen, fused=False, saves_product=options.save_product, fp8=True)
    if dispatch.choose(op, requested, x) == "xla":
        return MlpStrategy(activation, "xla", fused=False)
    obstacle = kernels.obstacle(x.dtype, tokens, (hidden, intermediate, out))
    if portable := not dispatch.takes_hopper(requested, x):
        obstacle = "only a Hopper GPU runs it inside them"
    if requested is None and min(tokens, tile_tokens or tokens) * intermediate < _FUSION_PAYS_FROM_ELEMENTS:
        obstacle = obstacle or "that is faster for so few tokens"
    if obstacle:
        _logger.info("%s runs its activation in a kernel of its own, between the matmuls: %s", op, obstacle)
        return MlpStrategy(activation, "mosaic", fused=False, portable=portable)
    # In float16 a small gate's product underflows, and up would be lost with it.
    return MlpStrategy(activation, "mosaic", fused=True, saves_product=options.save_product and x.dtype == jnp.bfloat16)
