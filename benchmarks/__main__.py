"""Times each op beside its floor and its peers, after checking its results."""

import argparse
import os
import pathlib
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import jax

from benchmarks import cases, rehearse, report, results
from benchmarks.case import OURS
from benchmarks.measure import WINDOW_SECONDS, measure
from benchmarks.prepare import prepare


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    # JAX never returns memory to the driver, so leave PyTorch a share from the start.
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.6" if options.peers else "0.9")
    # Every matmul is then cuBLAS's own choice. XLA's Triton matmuls take minutes to tune, and most lose to it.
    os.environ.setdefault("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=false --xla_gpu_autotune_level=0")
    path = options.json or (None if options.smoke else results.COMMITTED)
    try:
        selected = cases.select(options.patterns, small=options.smoke)
        if path:
            results.load(path)
    except (LookupError, ValueError, OSError) as error:
        parser.error(str(error))
    if options.report:
        _write_report(options.json or results.COMMITTED)
        return 0
    if options.list:
        print("\n".join(f"{key:<36}{case.title}, {case.shape}" for key, case in selected.items()))
        return 0
    if not options.smoke and jax.default_backend() != "gpu":
        parser.error("JAX finds no GPU. Pass --smoke to try the cases at small sizes on this machine.")
    if large := [key for key, case in selected.items() if case.fills_the_card and options.peers and not options.smoke]:
        print(f"Leaving out what needs the whole card; run it with --no-peers: {' '.join(large)}")
        selected = {key: case for key, case in selected.items() if key not in large}
    print(f"Compiling {len(selected)} cases for {jax.devices()[0].device_kind}", flush=True)
    rehearsals = ThreadPoolExecutor(options.jobs) if options.jobs > 0 and options.peers else None
    if rehearsals:
        rehearse.start(selected, rehearsals, small=options.smoke)
    prepared = prepare(selected, peers=options.peers, rehearsals=rehearsals)
    broken = []
    for key, record in measure(prepared, window_seconds=0 if options.smoke else WINDOW_SECONDS):
        if options.smoke:
            record |= {"targets": {}, "misses": []}
        print(results.describe(key, record), flush=True)
        if path:
            results.save(path, key, record)
        if record["contenders"].get(OURS, {}).get("status") in ("differs", "failed", "out of memory"):
            broken.append(key)
    if path == results.COMMITTED:
        _write_report(path)
    if broken:
        print(f"No right result from pallas-kernels in: {', '.join(broken)}", file=sys.stderr)
    return 1 if broken else 0


def _write_report(path: pathlib.Path) -> None:
    measured = results.load(path)
    if not measured:
        sys.exit(f"{path} holds no results; run the benchmarks first.")
    keys = list(cases.select())
    records = {key: measured[key] for key in keys if key in measured}
    for written in report.write(records, unmeasured=[key for key in keys if key not in measured]):
        print(f"Wrote {written}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="a family or family/glob (default: all)")
    parser.add_argument("--list", action="store_true", help="list the cases and stop")
    parser.add_argument("--report", action="store_true", help="only redraw the docs' tables and plots from the results")
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="leave out the PyTorch peers")
    parser.add_argument("--jobs", type=int, default=0, metavar="N", help="compile whole-step peers in N more processes")
    parser.add_argument("--smoke", action="store_true", help="small sizes that run on a CPU; the times mean nothing")
    parser.add_argument(
        "--json",
        type=pathlib.Path,
        metavar="FILE",
        help="the results file to update (default: benchmarks/results.json, or none with --smoke)",
    )
    return parser


if __name__ == "__main__":
    sys.exit(main())
