"""Plans one call of a layer: which shard of each array a device gets, and how the results join."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, PartitionSpec

from flax_modules.parallel import collectives, launch
from flax_modules.parallel.launch import Gather, Operand, Spec
from flax_modules.parallel.placement import Placement, Split, axis_size
from pallas_kernels.internal import add_bias, vary, varying_axes


def mesh_of(*arrays: jax.Array) -> AbstractMesh:
    """The context mesh, or else that of the first array that has one."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(array).sharding.mesh for array in arrays)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


class Region:
    """The tensor-parallel part of one call.

    Axes that the caller's `shard_map` has made manual are dealt with at once. The others are *free*, and go to a
    `shard_map` of our own. Either way the per-device function sees all tokens of its data shard, weights that only
    `axis` splits, and `axis` among its options.
    """

    def __init__(self, placement: Placement, tokens: jax.Array, weight: jax.Array, *, lookup: bool = False) -> None:
        """`tokens` holds activations, or ids for a `lookup`."""
        self.placement = placement
        self._lookup = lookup
        self.mesh = mesh_of(weight, tokens)
        placement.require_axes(self.mesh)
        self.axis = None if self.mesh.empty else placement.axis
        self._free = tuple(name for name in self.mesh.axis_names if name not in self.mesh.manual_axes)
        self._own_axis = tuple(name for name in self._free if name == self.axis)
        self._token_shape = tokens.shape if lookup else tokens.shape[:-1]
        self._scatter_dim = self._find_scatter_dim(len(self._token_shape) + 1)
        self._arriving = self._token_layout(launch.explicit_spec(tokens)[: len(self._token_shape)])
        self.token_spec: Spec = tuple(tuple(name for name in names if name != self.axis) for names in self._arriving)
        self.data_axes = sum(self.token_spec, ()) if self._needs_shard_map() else ()
        self._outer_data_axes = varying_axes(tokens) - {self.axis}

    def features(self, x: jax.Array, width: int, *, split: bool = False) -> Operand:
        """Activations of `width` features, which each device gets whole, or its slice of if `split`."""
        if self.axis in self.mesh.manual_axes:
            x = self._settle_features(x, width, split)
        elif x.shape[-1] != width:
            raise ValueError(f"x has shape {x.shape}; its last axis must have the layer's {width} features.")
        if split:
            return Operand(x, (*self.token_spec, self._own_axis))
        arriving = (*self._arriving, launch.explicit_spec(x)[-1])
        spec = [*self.token_spec, ()]
        for dim, names in enumerate(arriving):
            if self._own_axis and names == spec[dim] + self._own_axis:
                spec[dim] = names
                return Operand(x, tuple(spec), (Gather(names[-1], dim, invariant=False),))
        return Operand(x, tuple(spec))

    def per_token(self, name: str, values: jax.Array) -> Operand:
        """Ids, labels or weights: one constant for each token."""
        if self.axis in varying_axes(values):
            values = self._gather_tokens(name, values, invariant=True)
        if self.axis not in self.mesh.manual_axes and values.shape != self._token_shape:
            raise ValueError(f"{name} has shape {values.shape}; it must be {self._token_shape}, one for each token.")
        return Operand(values, self.token_spec)

    def per_request(self, ids: jax.Array) -> Operand:
        """Adapter ids, which may have only the leading token axes."""
        if self.axis in varying_axes(ids):
            ids = self._gather_tokens("adapter_ids", ids, invariant=True)
        if self.axis not in self.mesh.manual_axes and ids.shape != self._token_shape[: ids.ndim]:
            raise ValueError(
                f"adapter_ids has shape {ids.shape}; it must be {self._token_shape}, one for each token, or the "
                "leading axes of that, such as one for each sequence."
            )
        return Operand(ids, self.token_spec[: ids.ndim])

    def weight(self, value: jax.Array, split: Split, shape: tuple[int, ...]) -> Operand:
        """A parameter of stored shape `shape`. In the caller's `shard_map` it may come whole or as a shard."""
        if value.ndim != len(shape):
            raise ValueError(
                f"A parameter has shape {value.shape}, not {shape}. Call stacked layers through nnx.scan or nnx.vmap."
            )
        gathers = []
        for dim, name in enumerate(split):
            is_shard = self._arrives_as_shard(value, shape, dim, name)
            if name is None or self.mesh.empty:
                continue
            self._require_even(shape, dim, name)
            if name != self.axis and (is_shard or name in self._free):
                gathers.append(Gather(name, dim, invariant=name not in (*self.data_axes, *self._outer_data_axes)))
            elif name == self.axis and not is_shard and name not in self._free:
                value = collectives.own_slice(value, name, dim)
        spec = tuple(tuple(axis for axis in self._free if axis == name) for name in split)
        return Operand(value, spec, tuple(gathers))

    def output(self, *, split: bool = False) -> PartitionSpec:
        """The layout of activations that have the input's tokens, and whole or `split` features."""
        return launch.partition_spec((*self.token_spec, self._own_axis if split else ()))

    def run(self, fn: Callable[..., Any], *operands: Any, out_specs: Any, **options: Any) -> Any:
        """Calls `fn(*arrays, axis=..., **options)` on every device. `fn` and the options are compiled in."""
        options = {"axis": self.axis, **options}
        if not self._needs_shard_map():
            return launch.run_here(fn, operands, options)
        # The gradients' sums over the caller's axes belong outside a nested shard_map.
        operands = launch.map_operands(
            lambda operand: dataclasses.replace(operand, value=vary(operand.value, self._outer_data_axes)),
            operands,
        )
        return launch.run_on_shards(fn, operands, tuple(options.items()), self.mesh, out_specs)

    def run_and_sum(
        self, fn: Callable[..., Any], *operands: Any, bias: Operand | None = None, reduce: bool = True, **options: Any
    ) -> jax.Array:
        """Like `run`, for an `fn` that returns partial sums. Adds them up, and the bias once."""
        spec, scatter_dim = [*self.token_spec, ()], self._scatter_dim if reduce else None
        if scatter_dim is not None:
            spec[scatter_dim] += self._own_axis
            self._require_scatterable(scatter_dim, spec[scatter_dim])
        stack = not reduce and (self.axis in self._free or not self.mesh.manual_axes)
        out_specs = launch.partition_spec((self._own_axis, *spec) if stack else tuple(spec))
        plan = {"partial_sums": fn, "reduce": reduce, "scatter_dim": scatter_dim, "stack": stack}
        return self.run(_summed, bias, *operands, out_specs=out_specs, **plan, **options)

    def _needs_shard_map(self) -> bool:
        # Split by XLA, a lookup's gradient would need a buffer for the tokens of all devices on each of them.
        if self._lookup and self._free:
            return True
        # On Auto axes that the layer does not name, XLA and the ops follow the real sharding, which beats our guess.
        named = (self.axis, self.placement.fsdp_axis, *(self.placement.data_axes or ()))
        return bool(self.mesh.explicit_axes) or any(name in self._free for name in named)

    def _find_scatter_dim(self, ndim: int) -> int | None:
        position = self.placement.scatter_axis
        if position is None:
            return None
        if not -ndim <= position < ndim:
            raise ValueError(f"scatter_axis={position} is out of range for activations of {ndim} axes.")
        return position % ndim

    def _token_layout(self, explicit: Spec) -> Spec:
        """How the free axes split the tokens: read from the type where it tells, and assumed for Auto axes."""
        layout, sizes = list(explicit), self._token_shape

        def fits(name: str, dim: int) -> bool:
            return dim < len(sizes) and sizes[dim] % axis_size(self.mesh, *layout[dim], name) == 0

        data_axes = self.placement.data_axes
        if data_axes is None:
            data_axes = tuple(name for name in self._free if name != self.placement.model_axis)
        for name in data_axes:
            dims = [dim for dim in range(len(sizes)) if fits(name, dim)]
            if name in self.mesh.auto_axes and dims:
                layout[dims[0]] += (name,)
        axis, dim = self.axis, self._scatter_dim
        if axis is not None and axis in self.mesh.auto_axes and dim is not None and fits(axis, dim):
            layout[dim] += (axis,)
        return tuple(layout)

    def _settle_features(self, x: jax.Array, width: int, split: bool) -> jax.Array:
        assert self.axis is not None
        devices, varies = axis_size(self.mesh, self.axis), self.axis in varying_axes(x)
        if x.shape[-1] * devices == width and (devices > 1 or varies):
            return x if split else collectives.all_gather(x, self.axis, -1, invariant=False)
        if x.shape[-1] != width:
            raise ValueError(
                f"x has shape {x.shape}; its last axis must have the layer's {width} features, "
                f"or this device's share of them along {self.axis!r}."
            )
        if varies or (self._scatter_dim not in (None, x.ndim - 1) and not collectives.tracks_variance(self.axis)):
            x = self._gather_tokens("x", x, invariant=False)
        return collectives.own_slice(x, self.axis, x.ndim - 1) if split else x

    def _gather_tokens(self, name: str, x: jax.Array, *, invariant: bool) -> jax.Array:
        if self._scatter_dim is None or self._scatter_dim >= min(x.ndim, len(self._token_shape)):
            raise ValueError(
                f"{name} varies over mesh axis {self.axis!r}, whose devices must all hold the same tokens. "
                "Build the layer with scatter_axis set to the array axis along which the tokens are split, "
                "or join them with jax.lax.all_gather(..., tiled=True, to='invarying')."
            )
        return collectives.all_gather(x, self.axis, self._scatter_dim, invariant=invariant)

    def _arrives_as_shard(self, value: jax.Array, shape: tuple[int, ...], dim: int, name: str | None) -> bool:
        devices = axis_size(self.mesh, name) if name in self.mesh.manual_axes else 1
        if shape[dim] not in (value.shape[dim], value.shape[dim] * devices):
            raise ValueError(
                f"A parameter of shape {shape} arrived as {value.shape}. Pass parameters to shard_map whole or with "
                "the specs of nnx.get_partition_spec."
            )
        return value.shape[dim] != shape[dim] or (devices == 1 and name in varying_axes(value))

    def _require_even(self, shape: tuple[int, ...], dim: int, name: str) -> None:
        devices = axis_size(self.mesh, name)
        if shape[dim] % devices:
            raise ValueError(
                f"A parameter of shape {shape} cannot be split over the {devices} devices of mesh axis {name!r}. "
                "Build the layer under this mesh, and move its weights with export_weights and load_weights."
            )

    def _require_scatterable(self, dim: int, names: tuple[str, ...]) -> None:
        devices = axis_size(self.mesh, *names)
        if dim < len(self._token_shape) and self._token_shape[dim] % devices:
            raise ValueError(
                f"scatter_axis={self.placement.scatter_axis} has length {self._token_shape[dim]}, which {devices} "
                f"devices cannot share. Pad it to a multiple of {devices}, or build the layer without scatter_axis."
            )


def _summed(
    bias: jax.Array | None,
    *arrays: Any,
    axis: str | None,
    partial_sums: Callable[..., jax.Array],
    reduce: bool,
    scatter_dim: int | None,
    stack: bool,
    **options: Any,
) -> jax.Array:
    y = partial_sums(*arrays, axis=axis, **options)
    if reduce:
        y = collectives.sum_shards(y, axis, scatter_dim)
    if bias is not None:
        if not reduce:
            bias = collectives.on_first_shard(bias, axis)
        elif axis is not None and scatter_dim == y.ndim - 1:
            bias = collectives.own_slice(bias, axis, 0)
        y = add_bias(y, bias)
    return y[None] if stack else y
