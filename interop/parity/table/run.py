"""Runs one row of the parity table against the reference and each installed peer."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import jax
import torch

import pallas_kernels
from interop import reference
from interop.bridge.autograd import torch_function
from interop.parity import check as parity
from interop.parity.table import nvfp4, post_training
from interop.parity.table.rows import CONSTANTS, Row
from pallas_kernels import Implementation

REFERENCE = "reference"
_PEER_MODULES = {"transformers": "interop.parity.table.transformers_peers", "Liger": "interop.parity.table.liger_peers"}
_SPEED_OPTIONS = ("chunk_size", "low_memory", "keep_logits", "save_product", "accum_dtype", "deterministic")
_WITHOUT_KERNEL = ("rope_tables", "tiled", "lora_linear", "load_balancing_loss", *post_training.OPS)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A row in one dtype.

    Attributes:
      ran: The implementations that the op chose.
      errors: The largest relative error over outputs and gradients, for each column that can compute the row.
      faults: What went wrong, for each column that missed.
    """

    ran: str
    errors: dict[str, float]
    faults: dict[str, str]


def load_columns(device: torch.device, peers: bool = True) -> tuple[dict[str, ModuleType], dict[str, str]]:
    """The modules to compare with, by column, and why any peer is absent."""
    columns: dict[str, ModuleType] = {REFERENCE: reference}
    absent = {}
    for name, module in _PEER_MODULES.items() if peers else ():
        if name == "Liger" and device.type != "cuda":
            absent[name] = "its kernels need a GPU"
            continue
        try:
            columns[name] = importlib.import_module(module)
        except ImportError as error:
            absent[name] = str(error)
    return columns, absent


def run_row(
    row: Row,
    dtype: torch.dtype,
    device: torch.device,
    columns: Mapping[str, ModuleType],
    implementation: Implementation | None = None,
) -> Outcome:
    tensors = row.tensors(dtype, device)
    varied = {name: tensor for name, tensor in tensors.items() if name not in CONSTANTS}
    inputs = varied, {name: tensor for name, tensor in tensors.items() if name in CONSTANTS}
    how = {} if row.op in _WITHOUT_KERNEL else {"implementation": implementation}
    wrt = [] if row.op in nvfp4.OPS else [0]
    op = functools.partial(_op(pallas_kernels, row), **row.options, **how)
    try:
        with _logged_implementations() as ran, jax.default_matmul_precision("highest"):
            ours = parity.evaluate(torch_function(lambda varied, fixed: op(**varied, **fixed)), inputs, wrt=wrt)
    except Exception as error:
        return Outcome("nothing", {}, {REFERENCE: f"our op raised {type(error).__name__}: {error}"})

    options = {name: value for name, value in row.options.items() if name not in _SPEED_OPTIONS}
    errors, faults = {}, {}
    for column, module in columns.items():
        try:
            theirs = parity.evaluate(functools.partial(_call_peer, module, row, options), inputs, wrt=wrt)
        except Exception as error:
            if column == REFERENCE or not isinstance(error, _UnservedError):
                faults[column] = f"it raised {type(error).__name__}: {error}"
            continue
        differences = parity.compare(ours, theirs, inputs)
        errors[column] = max(difference.error for difference in differences)
        if found := [f"{difference.name}: {difference.fault}" for difference in differences if difference.fault]:
            faults[column] = "; ".join(found)
    return Outcome("+".join(sorted(ran)) or "-", errors, faults)


class _UnservedError(Exception):
    """The peer has no such op or option."""


def _op(module: ModuleType, row: Row) -> Callable[..., Any]:
    if row.op in nvfp4.OPS:
        return nvfp4.on_tensors(module, row.op)
    op = getattr(module, row.op)
    if row.op != "tiled":
        return op
    return lambda x, kernel, **options: op(lambda piece, kernel: (piece @ kernel) ** 2, x, kernel, **options)


def _call_peer(module: ModuleType, row: Row, options: Mapping[str, Any], varied: Any, fixed: Any) -> Any:
    try:
        op = _op(module, row)
        inspect.signature(op).bind(**varied, **fixed, **options)
    except (AttributeError, TypeError) as error:
        raise _UnservedError(error) from error
    result = op(**varied, **fixed, **options)
    if result is NotImplemented:
        raise _UnservedError
    return result


@contextlib.contextmanager
def _logged_implementations() -> Iterator[set[str]]:
    chosen: set[str] = set()

    def collect(record: logging.LogRecord) -> bool:
        if hasattr(record, "implementation"):
            chosen.add(record.implementation)
        # The table has a column for this, so no fallback needs a warning in the middle of it.
        return False

    logger = logging.getLogger("pallas_kernels")
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addFilter(collect)
    try:
        yield chosen
    finally:
        logger.removeFilter(collect)
        logger.setLevel(level)
