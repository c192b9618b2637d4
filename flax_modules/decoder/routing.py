"""The auxiliary loss of a decoder with experts."""

import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from flax_modules.decoder.config import DecoderConfig
from pallas_kernels import CrossEntropyOutput
from pallas_kernels.internal import RouterStatistics, as_axes


def coefficient(config: DecoderConfig, given: Any, reduction: str) -> Any:
    """The weight of the auxiliary loss, or None if there is none to add."""
    if given is None and config.output_router_logits:
        given = config.router_aux_loss_coef
    if given is None or (isinstance(given, numbers.Real) and given == 0):
        return None
    require_experts(config, "router_aux_loss_coef")
    if reduction != "mean":
        raise ValueError(
            f"The routers' auxiliary loss is a mean, and cannot join reduction={reduction!r}. Pass "
            "router_aux_loss_coef=0, and return_router_statistics=True to add it yourself."
        )
    return given


def require_experts(config: DecoderConfig, argument: str) -> None:
    if not any(config.expert_layers):
        raise ValueError(f"{argument} has no effect on a model without experts; leave it out.")


def over_data_axes[T](sums: T, options: Mapping[str, Any]) -> T:
    """Inside the caller's `shard_map`, the head's loss covers the tokens along `data_axis`, and so must these."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    axes = tuple(name for name in as_axes(options.get("data_axis")) if name in manual)
    return jax.lax.psum(sums, axes) if axes else sums


def share_of_batch(targets: jax.Array, num_items_in_batch: Any, options: Mapping[str, Any]) -> Any:
    """This microbatch's share of the scored positions, so that the auxiliary losses add up to a mean too."""
    if num_items_in_batch is None:
        return 1
    scored = over_data_axes((targets != options.get("ignore_index", -100)).sum(dtype=jnp.float32), options)
    return scored / jnp.maximum(jnp.asarray(num_items_in_batch, jnp.float32), 1)


def with_auxiliary_loss(result: Any, statistics: RouterStatistics, weight: Any) -> Any:
    term = weight * statistics.balancing_loss
    return result._replace(loss=result.loss + term) if isinstance(result, CrossEntropyOutput) else result + term
