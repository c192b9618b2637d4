"""Rounds the number of tokens up, so that batches of every length share a few compiled programs."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeGuard

import jax
import torch
from torch import Tensor

from interop.bridge.autograd import torch_function

# The kernels multiply tiles of this many tokens, so finer steps would save no work.
_TILE = 128
_BUCKETS_IN_A_DOUBLING = 8


def bucket(tokens: int) -> int:
    """The count that `tokens` runs as: a power of two up to 128, and from 1024 on at most an eighth more."""
    if tokens <= 1:
        return tokens
    power_above = 1 << (tokens - 1).bit_length()
    step = max(min(power_above, _TILE), power_above // (2 * _BUCKETS_IN_A_DOUBLING))
    return tokens + -tokens % step


def tokenwise(
    jax_fn: Callable[..., Any],
    *,
    feature_axes: int = 1,
    keep_sequences: bool = False,
    **fills: float | Callable[[dict[str, Any]], float],
) -> Callable[..., Any]:
    """`torch_function` for an op that treats each token alone, padded to a bucket of tokens.

    The padding is cut off every result but a scalar, so it gets cotangents of zero. It then adds nothing to a weight's
    gradient, as long as the op is finite on it.

    Args:
      jax_fn: Its first argument has the tokens' axes, and then `feature_axes` others.
      feature_axes: See above.
      keep_sequences: Pad each sequence, and do not join them. So does an argument with a value for each one.
      **fills: For each argument that may start with the tokens' axes, what to pad it with, or a function from the
        call's arguments to that.
    """
    bridged, signature = torch_function(jax_fn), inspect.signature(jax_fn)
    first = next(iter(signature.parameters))

    def bucketed(*args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get(first)
        tokens = x.shape[: max(x.ndim - feature_axes, 0)] if _is_dense(x) else ()
        count = math.prod(tokens)
        if bucket(count) == count:
            return bridged(*args, **kwargs)
        call, last = signature.bind(*args, **kwargs), len(tokens) - 1
        given = {name: value for name in fills if (value := call.arguments.get(name)) is not None}
        per_token = {name: v for name, v in given.items() if _is_dense(v) and v.shape[: last + 1] == tokens}
        others = {getattr(value, "shape", ()) for name, value in given.items() if name not in per_token} - {()}
        # Arguments that do not fit go to the op as they came, so that its error shows the caller's own shapes.
        if others <= {tokens[:-1], (*tokens[:-1], 1)}:
            # Joined into one sequence, they share a program with a sequence that needs no padding.
            shape = tokens if keep_sequences or others else (*[1] * last, count)
            for name, value in per_token.items():
                rows, fill = value.reshape(*shape, *value.shape[last + 1 :]), fills[name]
                call.arguments[name] = padded(rows, last, fill(call.arguments) if callable(fill) else fill)

            def cut(out: Tensor) -> Tensor:
                return out.narrow(last, 0, shape[-1]).contiguous().view(*tokens, *out.shape[last + 1 :])

            with contextlib.suppress(ValueError):
                return jax.tree.map(lambda out: cut(out) if out.ndim else out, bridged(*call.args, **call.kwargs))
        return bridged(*args, **kwargs)

    return torch.compiler.disable(functools.wraps(bridged)(bucketed))


def padded(tensor: Tensor, axis: int, fill: float = 0) -> Tensor:
    """`tensor` with `axis` lengthened to its bucket. The gradient of `cat` is a view, where that of `pad` is a copy."""
    shape = list(tensor.shape)
    shape[axis] = bucket(shape[axis]) - shape[axis]
    return torch.cat([tensor, tensor.new_full(shape, fill)], axis) if shape[axis] else tensor


def _is_dense(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested
