"""`check_module_parity`: the order of its steps, and its verdict."""

import copy
import dataclasses
import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import torch
from flax import nnx

from interop.parity.check import (
    Difference,
    ParityError,
    as_tensor,
    check_options,
    default_tolerance,
    is_inexact,
    unmatched_outputs,
)
from interop.parity.modules import blame, paths
from interop.parity.modules.alignment import Alignment
from interop.parity.modules.flax_side import FlaxSide
from interop.parity.modules.pairing import Pairing
from interop.parity.modules.rounding import Precision
from interop.parity.modules.scales import scaled_inputs
from interop.parity.modules.torch_side import TorchSide
from interop.parity.modules.trace import Trace
from interop.parity.modules.trial import Findings, Trial

_logger = logging.getLogger("interop")
_LISTED = 6
# Two arrays are different quantities if they are this many tolerances apart, or this share of their size.
_FAR_TOLERANCES, _FAR_SHARE = 100, 0.25


def check_module_parity(
    flax_module: nnx.Module,
    torch_module: torch.nn.Module,
    *inputs: Any,
    mapping: Mapping[str, paths.Target] | None = None,
    ignore: Collection[str] = (),
    flax_fn: Callable[..., Any] | None = None,
    torch_fn: Callable[..., Any] | None = None,
    scales: Sequence[float] = (1e-3, 1.0, 8.0),
    wrt: Collection[int] | None = None,
    tolerance: float | None = None,
    seed: int = 0,
) -> list[Difference]:
    """Checks that a Flax module computes what a PyTorch one does, and names the first layer that does not.

    It runs copies of both in evaluation mode, on PyTorch's weights. It compares the outputs, the gradients of the inputs
    and of every parameter, and each layer's output on that layer's own input; then again at each of `scales`.

    Args:
      flax_module: An NNX module that `jax.jit` can trace. Call this under the mesh that it was built for.
      torch_module: Its counterpart. Parameters and layers are paired by their dotted paths.
      *inputs: As in `check_parity`.
      mapping: From Flax's paths to PyTorch's, for layers or parameters whose paths differ; `*` stands for one part.
        A parameter may also map to `(path, ..., function)`, which makes it, in Flax's layout, from those tensors.
      ignore: Paths, in either module, of parameters or whole layers that need no partner.
      flax_fn: Called as `flax_fn(copy, *inputs)`, in place of the module.
      torch_fn: The same for PyTorch.
      scales: The sizes that the inputs and the layers' outputs are brought to, in one probe each.
      wrt: Positions of the inputs that are scaled, and whose gradients are compared. By default, all that can be.
      tolerance: The relative L2 error that always passes; by default as in `check_parity`. A result that rounding moves
        further than that in PyTorch itself is allowed more.
      seed: Seeds the cotangents.

    Returns:
      One `Difference` for each comparison.

    Raises:
      ParityError: The modules disagree, and its `layer` says where; or a parameter has no partner.
    """
    _check_arguments(flax_module, torch_module, flax_fn, torch_fn, scales)
    check_options(inputs, wrt, tolerance)
    with torch.inference_mode(False), torch.enable_grad():
        frozen = [name for name, parameter in torch_module.named_parameters() if not parameter.requires_grad]
        reference = _trainable_copy(torch_module)
        pairing = Pairing(flax_module, reference, {} if mapping is None else mapping, ignore)
        flax_side = FlaxSide(flax_module, flax_fn or _call, pairing, inputs, wrt, seed)
        torch_side = TorchSide(reference, torch_fn or _call, pairing, wrt, seed)
        inputs = _as_tensors(inputs, reference)

        ours = flax_side.run(inputs, {})
        theirs = torch_side.run(inputs, ours.whole.outputs)
        if unmatched := unmatched_outputs(ours.whole, theirs.whole):
            raise ParityError(f"{unmatched[0].fault}. Choose the outputs with flax_fn or torch_fn.", unmatched)
        precision = _precision(tolerance, ours, theirs)
        stoppable = {pairing.gradient_name(name) for name in frozen if name in pairing.users}
        given = Trial(torch_side, inputs, ours, precision, stoppable)
        whole = given.end_to_end(theirs)
        far = min(_FAR_TOLERANCES * max(precision.tolerance, precision.epsilon), _FAR_SHARE)
        alignment = Alignment(ours, theirs, far, whole_agrees=not _faults(whole))
        differences = _verdict(given, whole, alignment, pairing, [])
        if layers := sorted({site.layer for site in alignment.foreign if site.end == "output"}):
            _logger.warning("The modules agree, but these layers return other things and are not compared: %s", layers)

        for scale in scales:
            scaled = scaled_inputs(inputs, wrt, scale)
            ours = flax_side.run(scaled, dict.fromkeys(alignment.scalable_layers(), scale))
            probe = dataclasses.replace(given, inputs=scaled, ours=ours, scale=scale)
            differences = _verdict(probe, {}, alignment, pairing, differences)
    return differences


def _verdict(
    trial: Trial, whole: Findings, alignment: Alignment, pairing: Pairing, earlier: list[Difference]
) -> list[Difference]:
    """All comparisons so far, unless one fails. `whole` are those that `trial.forward` leaves out or repeats."""
    try:
        forward = trial.forward(alignment)
    except Exception as error:
        if trial.scale is not None:
            error.add_note(f"This was the probe at scale {trial.scale:g}. Leave it out of `scales`, or narrow `wrt`.")
        raise
    findings = forward | {key: each for key, each in whole.items() if each.fault or not _has_fault(forward, key)}
    differences = [*earlier, *findings.values()]
    if not _faults(findings):
        return differences
    values = {key: each for key, each in forward.items() if key not in trial.ours.whole.gradients}
    if first := _faults(values):
        culprit, direction = blame.in_forward_pass(values, alignment, pairing), "outputs"
    elif first := _faults(backward := trial.backward(alignment)):
        culprit, direction = blame.in_backward_pass(backward, pairing), "gradients"
        differences += [each for key, each in backward.items() if key not in findings]
    else:
        raise _error("JAX and PyTorch disagree, though no layer does on its own input.", _faults(findings), differences)
    probe = "" if trial.scale is None else f", with activations of size {trial.scale:g}"
    heading = f"The {direction} of JAX and PyTorch first diverge in {culprit.describe(pairing)}{probe}."
    rest = [each for each in _faults(findings) if each.name != first[0].name]
    raise _error(heading, [first[0], *rest], differences, culprit.layer)


def _error(
    heading: str, faults: list[Difference], differences: list[Difference], layer: str | None = None
) -> ParityError:
    lines = [f"{each.name}: {each.fault}" for each in faults[:_LISTED]]
    if len(faults) > _LISTED:
        lines.append(f"... and {len(faults) - _LISTED} more, in this error's `differences`")
    return ParityError("\n  ".join([heading, *lines]), differences, layer)


def _faults(findings: Findings) -> list[Difference]:
    return [difference for difference in findings.values() if difference.fault]


def _has_fault(findings: Findings, key: Any) -> bool:
    return key in findings and findings[key].fault is not None


def _call(module: Any, *inputs: Any) -> Any:
    return module(*inputs)


def _check_arguments(flax_module: Any, torch_module: Any, flax_fn: Any, torch_fn: Any, scales: Any) -> None:
    if not isinstance(flax_module, nnx.Module):
        raise TypeError(
            f"flax_module is a {type(flax_module).__name__}; pass an nnx.Module first, and PyTorch's module second. "
            "For functions, call check_parity."
        )
    if not isinstance(torch_module, torch.nn.Module):
        raise TypeError(f"torch_module is a {type(torch_module).__name__}; pass a torch.nn.Module.")
    for name, fn in {"flax_fn": flax_fn, "torch_fn": torch_fn}.items():
        if fn is not None and not callable(fn):
            raise TypeError(f"{name}={fn!r} is not callable; pass a function of the module and the inputs.")
    if not isinstance(scales, Collection) or not all(isinstance(s, int | float) and 0 < s < math.inf for s in scales):
        raise ValueError(f"scales={scales!r} must be a list of positive, finite numbers.")


def _trainable_copy(module: torch.nn.Module) -> torch.nn.Module:
    module = copy.deepcopy(module)
    module.eval()
    for name, parameter in module.named_parameters():
        if parameter.is_meta or torch.nn.parameter.is_lazy(parameter):
            raise ValueError(f"torch_module's {name} has no values yet; load or initialise its weights first.")
        parameter.requires_grad_(is_inexact(parameter))
    return module


def _as_tensors(inputs: Sequence[Any], module: torch.nn.Module) -> tuple[Any, ...]:
    """Arrays go where the module is. Tensors stay where the caller put them."""
    device = next((parameter.device for parameter in module.parameters()), None)

    def convert(leaf: Any) -> Any:
        tensor = as_tensor(leaf)
        return tensor if tensor is leaf else tensor.to(device)

    return jax.tree.map(convert, tuple(inputs))


def _precision(tolerance: float | None, *traces: Trace) -> Precision:
    """Follows the coarsest dtype that either module shows. Gradients have those of the inputs and parameters."""
    shown = [part for trace in traces for part in (trace.whole.outputs, trace.whole.gradients, trace.values)]
    tensors = [tensor for part in shown for tensor in part.values() if is_inexact(tensor)]
    epsilon = max((torch.finfo(tensor.dtype).eps for tensor in tensors), default=0.0)
    return Precision(default_tolerance(tensors) if tolerance is None else tolerance, epsilon)
