"""Compares every op, dtype and option with PyTorch on this machine. Exits with status 1 if any of them misses."""

import argparse
import fnmatch
import logging
import sys
from collections.abc import Sequence

import jax
import torch

from interop.bridge import exchange
from interop.parity.table import catalogue, run

_DTYPES = ("float32", "bfloat16", "float16")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m interop", description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP", help="names or patterns such as '*mlp' (default: all)")
    parser.add_argument("--dtype", action="append", choices=_DTYPES, help="may be repeated (default: all)")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda, if both frameworks can use it")
    parser.add_argument("--implementation", choices=("mosaic", "portable", "xla"), help="default: each op's own choice")
    parser.add_argument("--no-peers", action="store_true", help="leave out transformers and Liger")
    arguments = parser.parse_args(argv)

    names = list(dict.fromkeys(row.op for row in catalogue.ROWS))
    for pattern in arguments.ops:
        if not fnmatch.filter(names, pattern):
            parser.error(f"no op matches {pattern!r}; choose from {', '.join(names)}")
    chosen = [row for row in catalogue.ROWS if any(fnmatch.fnmatch(row.op, each) for each in arguments.ops or ["*"])]

    dtypes = dict.fromkeys(arguments.dtype or _DTYPES)
    cases = [(row, dtype) for row in chosen for dtype in dtypes if row.applies_to(getattr(torch, dtype))]
    if not cases:
        parser.error(f"{', '.join(arguments.ops)} has no row in {', '.join(dtypes)}; choose another --dtype")

    both_have_cuda = torch.cuda.is_available() and jax.default_backend() == "gpu"
    if arguments.device == "cuda" and not both_have_cuda:
        parser.error("--device cuda needs a GPU, and CUDA builds of both JAX and PyTorch")
    device = torch.device("cuda", 0) if both_have_cuda and arguments.device != "cpu" else torch.device("cpu")
    if arguments.implementation == "mosaic" and device.type != "cuda":
        parser.error("--implementation mosaic needs a GPU")

    columns, absent = run.load_columns(device, peers=not arguments.no_peers)
    print(f"Device: {exchange.jax_device(device).device_kind}. jax {jax.__version__}, torch {torch.__version__}.")
    print("A cell is our largest relative error against that column, over outputs and gradients; '-': not offered.")
    for name, reason in absent.items():
        print(f"No column for {name}: {reason}.")

    widths = [max(len(row.op) for row in chosen), max(len(row.label) for row in chosen), 8, 10, *[12] * len(columns)]

    def print_line(*cells: str) -> None:
        print("  ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)).rstrip(), flush=True)

    print()
    print_line("op", "options", "dtype", "ran", *columns)
    misses, count = [], 0
    for row, dtype in cases:
        outcome = run.run_row(row, getattr(torch, dtype), device, columns, arguments.implementation)
        print_line(row.op, row.label, dtype, outcome.ran, *(_cell(outcome, column) for column in columns))
        misses += [f"{row.op} ({row.label}) in {dtype}, {column}: {fault}" for column, fault in outcome.faults.items()]
        count += len(outcome.errors.keys() | outcome.faults.keys())
    print(f"\n{count - len(misses)} of {count} comparisons agree.", *misses, sep="\n")
    return 1 if misses else 0


def _cell(outcome: run.Outcome, column: str) -> str:
    words = [f"{outcome.errors[column]:.1e}"] if column in outcome.errors else []
    return " ".join([*words, "MISS"] if column in outcome.faults else words) or "-"


if __name__ == "__main__":
    # The table has a column for what ran, so no fallback needs a warning in the middle of it.
    logging.getLogger("pallas_kernels").setLevel(logging.ERROR)
    sys.exit(main())
