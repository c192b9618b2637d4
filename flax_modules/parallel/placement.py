"""The mesh axes that a layer uses, and the checks on them."""

import dataclasses
import math

import jax
from jax.sharding import AbstractMesh

type Split = tuple[str | None, ...]
"""For each axis of a parameter, the mesh axis that splits it."""

type AxisNames = str | tuple[str, ...]

DEFAULT_AXIS = "model"


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where a layer's weights and tokens live.

    Attributes:
      axis: Splits the layer's work; None if the layer is not tensor-parallel.
      fsdp_axis: Splits the weights at rest only.
      data_axes: Split the tokens, where their type does not say. None means all but `axis` and `model_axis`.
      scatter_axis: The array axis along which `axis` splits the activations between layers.
      model_axis: Splits other layers' work, so it is not taken for a data axis.
    """

    axis: str | None = None
    fsdp_axis: str | None = None
    data_axes: tuple[str, ...] | None = None
    scatter_axis: int | None = None
    model_axis: str = DEFAULT_AXIS

    def require_axes(self, mesh: AbstractMesh) -> None:
        if mesh.empty:
            return
        named = [("axis", self.axis), ("fsdp_axis", self.fsdp_axis)]
        for argument, name in named + [("data_axis", name) for name in self.data_axes or ()]:
            if name is not None and name not in mesh.axis_names:
                raise ValueError(
                    f"{argument}={name!r} is not an axis of the mesh, which has {mesh.axis_names}. "
                    f"Pass one of those, or add {name!r} to the mesh; its size may be 1."
                )


def make_placement(
    axis: str | None,
    fsdp_axis: str | None,
    data_axis: AxisNames | None = None,
    scatter_axis: int | None = None,
    *,
    parallel: bool = True,
) -> Placement:
    """Checks a constructor's arguments against each other and against the context mesh."""
    for argument, name in (("axis", axis), ("fsdp_axis", fsdp_axis)):
        if not isinstance(name, str | None):
            raise TypeError(f"{argument}={name!r} must be the name of one mesh axis, or None.")
    if not isinstance(scatter_axis, int | None):
        raise TypeError(f"scatter_axis={scatter_axis!r} must be the position of an array axis, such as 1, or None.")
    split_axis, data_axes = axis if parallel else None, axis_tuple(data_axis)
    if split_axis is not None and split_axis in (fsdp_axis, *(data_axes or ())):
        raise ValueError(
            f"axis={axis!r} splits the layer's work, so it cannot be its fsdp_axis or data_axis too. "
            "Name another mesh axis; for tokens that are split over this one, pass scatter_axis."
        )
    placement = Placement(split_axis, fsdp_axis, data_axes, scatter_axis, axis or DEFAULT_AXIS)
    placement.require_axes(jax.sharding.get_abstract_mesh())
    return placement


def axis_tuple(names: AxisNames | None) -> tuple[str, ...] | None:
    if names is None:
        return None
    return (names,) if isinstance(names, str) else tuple(names)


def axis_size(mesh: AbstractMesh, *names: str | None) -> int:
    """The number of devices along the named axes; absent ones count as 1."""
    return math.prod(mesh.shape.get(name, 1) for name in names)


def require_divisible(argument: str, size: int, axis: str | None) -> None:
    devices = axis_size(jax.sharding.get_abstract_mesh(), axis)
    if size % devices:
        raise ValueError(
            f"{argument}={size} cannot be split over the {devices} devices of mesh axis {axis!r}. "
            f"Use a multiple of {devices}, such as {round_up(size, devices)}, or name a smaller axis."
        )


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
