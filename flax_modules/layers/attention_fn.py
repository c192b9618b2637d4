"""`dot_product_attention` as the `attention_fn` of `nnx.MultiHeadAttention`."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

import pallas_kernels


class SegmentMask(NamedTuple):
    """Takes the place of a dense `mask`: `[..., length]` ids, as for `pallas_kernels.dot_product_attention`."""

    segment_ids: ArrayLike


# Not a partial function: Flax passes `is_causal` and `deterministic` itself, and would silently override both.
@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionFn:
    """Pass one as `nnx.MultiHeadAttention(attention_fn=...)`. It has the op's options.

    Attention is causal if this or the layer's call says so. Packed or padded rows need `mask=SegmentMask(ids)`.
    """

    scale: float | None = None
    is_causal: bool = False
    local_window_size: int | tuple[int | None, int | None] | None = None
    softcap: float | None = None
    deterministic: bool = False
    implementation: Literal["mosaic", "portable", "cudnn", "xla"] | None = None

    def __call__(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        bias: None = None,
        mask: SegmentMask | None = None,
        *,
        is_causal: bool = False,
        dtype: DTypeLike | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        module: nnx.Module | None = None,
        input_positions: None = None,
        broadcast_dropout: bool = True,
        dropout_rng: jax.Array | None = None,
        precision: jax.lax.PrecisionLike = None,
    ) -> jax.Array:
        """The arguments are those of `nnx.dot_product_attention`: here `deterministic` turns dropout off."""
        # Without dropout, Flax's own function does not use these either.
        del broadcast_dropout, dropout_rng, precision
        if dropout_rate and not deterministic:
            raise ValueError(f"AttentionFn has no dropout, and dropout_rate={dropout_rate}; set it to 0.")
        if mask is not None and not isinstance(mask, SegmentMask):
            raise ValueError(
                "AttentionFn takes no dense mask, and so no decode=True. Use is_causal, local_window_size or "
                "mask=SegmentMask(segment_ids), or else Flax's own attention_fn."
            )
        for name, given in {"bias": bias, "sow_weights": module, "input_positions": input_positions}.items():
            if given is not None:
                raise ValueError(f"AttentionFn does not support {name}; leave it out, or use Flax's own attention_fn.")
        options: dict[str, Any] = vars(self) | {"is_causal": self.is_causal or is_causal}
        return pallas_kernels.dot_product_attention(
            *(array if dtype is None else array.astype(dtype) for array in (query, key, value)),
            segment_ids=None if mask is None else mask.segment_ids,
            **options,
        )
