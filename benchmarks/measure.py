"""Checks and times prepared cases, one at a time."""

import contextlib
import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from benchmarks import check, holder, results
from benchmarks.case import OURS, Case, Traffic
from benchmarks.prepare import FLOOR, Prepared, failure, release_memory
from benchmarks.results import Record
from benchmarks.runners import Runner, TorchRunner

WINDOWS = 3
# Matmuls draw enough power to lower the clocks, which takes a while to show. Short ops need no such wait.
WINDOW_SECONDS = 0.25
_MOST_CALLS = 100
# Under that load the power controller swings the clocks about once a second, and a shorter window catches only part of
# a swing. Times that are held to a target take this many times as long.
_TARGET_STRETCH = 4
_HELD_WINDOW_SECONDS = WINDOW_SECONDS * _TARGET_STRETCH


@dataclasses.dataclass
class _Timer:
    runner: Runner
    call: Callable[[], Any]
    calls: int = 1
    host_seconds: float = 0.0
    windows: list[float] = dataclasses.field(default_factory=list)

    def calibrate(self, window_seconds: float, stretch: int) -> None:
        start = time.perf_counter()
        outputs = self.call()
        self.runner.wait(outputs)
        calls = min(_MOST_CALLS, window_seconds / (time.perf_counter() - start))
        self.calls = max(1, round(calls * stretch))

    def run_window(self) -> None:
        start = time.perf_counter()
        outputs = self.call()
        first_issued = time.perf_counter() - start
        for _ in range(self.calls - 1):
            del outputs
            outputs = self.call()
        self.runner.wait(outputs)
        self.windows = [*self.windows, (time.perf_counter() - start) / self.calls][-WINDOWS:]
        self.host_seconds = min(self.host_seconds or math.inf, first_issued)

    def beside_held_sms(self) -> Record:
        """Times over the time alone, each from one long window."""

        def seconds(context: contextlib.AbstractContextManager) -> tuple[float, Any]:
            timer = _Timer(self.runner, self.call, max(3, round(_HELD_WINDOW_SECONDS / self.windows[-1])))
            with context as entered:
                timer.run_window()
            return timer.windows[0], entered

        alone, _ = seconds(contextlib.nullcontext())
        ratios = {f"held_{sms}": seconds(holder.holding(sms))[0] / alone for sms in (4, 16)}
        on_and_off, waits = seconds(holder.coming_and_going(16))
        return ratios | {"held_on_and_off": on_and_off / alone, "holder_wait_ms": statistics.mean(waits)}

    def summary(self) -> Record:
        wall = statistics.median(self.windows)
        kernels = self.runner.kernel_seconds(self.call, wall)
        return {
            "ms": min(wall, kernels or wall) * self.runner.scale * 1e3,
            "windows_ms": [window * self.runner.scale * 1e3 for window in self.windows],
            "calls_per_window": self.calls,
            "clock": "kernels" if kernels and kernels < wall else "wall",
            "host_bound": not kernels and wall < 1e-3 and self.host_seconds > 0.9 * wall,
        }


def measure(prepared: Iterable[Prepared], *, window_seconds: float = WINDOW_SECONDS) -> Iterator[tuple[str, Record]]:
    """Yields each case's key and record as soon as it is measured and its memory is free again."""
    environment = results.environment()
    for item in prepared:
        entries = _measure_case(item, window_seconds)
        release_memory()
        yield item.key, _record(item, entries) | {"environment": environment}


def _measure_case(item: Prepared, window_seconds: float) -> dict[str, Record]:
    entries: dict[str, Record] = {label: {} for label in item.runners} | item.failures
    timers: dict[str, _Timer] = {}

    @contextlib.contextmanager
    def recording_failure(label: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            entries[label] = failure(error)
            timers.pop(label, None)

    if not item.runners:
        return entries
    try:
        inputs = item.make_inputs()
        if item.reference is None:
            raise LookupError(f"the reference {item.case.reference!r} is not a JAX contender that could be lowered")
        expected = jax.block_until_ready(jax.tree.leaves(item.reference.bind(inputs)()))
        if isinstance(item.case.reference, str):
            expected = _sampled(expected, item.case)
    except Exception as error:
        return dict.fromkeys(item.runners, failure(error)) | item.failures
    for label, runner in item.runners.items():
        with recording_failure(label):
            if isinstance(runner, TorchRunner):
                runner.warm_up(inputs)
            timers[label] = _Timer(runner, runner.bind(inputs))
            entries[label] = _check(timers[label], expected if runner.checked and label != FLOOR else None, item)
    del expected
    for label in list(timers):
        with recording_failure(label):
            timers[label].calibrate(window_seconds, _stretch(item.case, label))
    # Clocks drift with the card's temperature, so contenders take turns. Those held to a target do so among
    # themselves, after a window that warms up, so that their times do not depend on which peers are installed.
    held = [label for label in timers if _stretch(item.case, label) > 1]
    others = [label for label in timers if label not in held]
    for label in held[-1:] + held * WINDOWS + others * WINDOWS:
        if label in timers:
            with recording_failure(label):
                timers[label].run_window()
    for label in list(timers):
        with recording_failure(label):
            entries[label] |= timers[label].summary()
            if item.case.held and window_seconds:
                entries[label] |= timers[label].beside_held_sms()
            if label.startswith(OURS) and isinstance(item.runners[label], TorchRunner):
                entries[label]["scratch_mib"] = None  # PyTorch's allocator does not see what our ops take from JAX's
    return entries


def _stretch(case: Case, label: str) -> int:
    held_to_target = (case.target or case.target_ms) and label in (FLOOR, case.floor, OURS, *case.rivals)
    return _TARGET_STRETCH if held_to_target and not isinstance(case.floor, Traffic) else 1


def _check(timer: _Timer, expected: list[jax.Array] | None, item: Prepared) -> Record:
    outputs, facts = timer.runner.first_call(timer.call)
    if expected is None:
        return {"status": "ok", **facts}
    error = check.worst_error(_sampled(outputs, item.case), expected)
    status = "ok" if error <= item.case.tolerance else "differs"
    return {"status": status, "error": error if math.isfinite(error) else None, **facts}


def _sampled(leaves: list[jax.Array], case: Case) -> list[jax.Array]:
    return list(case.sample(leaves)) if case.sample else leaves


def _record(item: Prepared, entries: dict[str, Record]) -> Record:
    case, floor = item.case, entries.get(FLOOR)
    contenders = {label: entries[label] for label in case.contenders if label in entries}
    divisor = entries.get(case.floor) if isinstance(case.floor, str) else floor
    if divisor and "ms" in divisor:
        if isinstance(case.floor, Traffic):
            divisor["copy_tb_per_s"] = case.floor.nbytes / divisor["ms"] / 1e9
        for entry in contenders.values():
            if "ms" in entry:
                entry["over_floor"] = entry["ms"] / divisor["ms"]
    ours = contenders.get(OURS, {})
    limits = {"over_floor": case.target, "ms": case.target_ms, "scratch_mib": case.target_scratch_mib}
    if case.target_scratch_over_floor and divisor and divisor.get("scratch_mib"):
        limits["scratch_mib"] = case.target_scratch_over_floor * divisor["scratch_mib"]
    limits |= dict(zip(("held_4", "held_16"), case.target_held or (), strict=False))
    misses = [
        figure
        for figure, limit in limits.items()
        if limit is not None and (ours.get("status") != "ok" or ours.get(figure) is None or ours[figure] > limit)
    ]
    return {
        "title": case.title,
        "shape": case.shape,
        "headline": case.headline,
        "tolerance": case.tolerance,
        "targets": {figure: limit for figure, limit in limits.items() if limit is not None},
        "misses": misses,
        "floor": floor,
        "divided_by": case.floor if isinstance(case.floor, str) else "the floor",
        "contenders": contenders,
    }
