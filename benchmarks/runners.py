"""Compiles, calls and waits for one contender, in JAX or in PyTorch."""

import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.case import Jax, Torch
from pallas_kernels.dispatch import PathChoice, recorded_choices

MIB = 2**20

# Eager PyTorch cannot issue a shorter call's kernels as fast as the GPU runs them.
_TORCH_HOST_BOUND_SECONDS = 4e-3
# A call made of several short ones takes longer, and is as host-bound if its kernels leave much of that time idle.
_TORCH_SUSPECT_SECONDS = 16e-3
_BUSY_SHARE = 0.8


class Program:
    """A function that is lowered now, from shapes alone, and compiled in the background."""

    def __init__(self, fn: Callable[..., Any], shapes: Sequence[Any], pool: Executor, **jit_options: Any) -> None:
        start = time.perf_counter()
        with recorded_choices() as self.choices:
            # A new function object, since a cached trace would record no choices.
            lowered = jax.jit(functools.partial(fn), **jit_options).lower(*shapes)
        self.seconds = time.perf_counter() - start
        self.output_shapes = jax.tree.map(lambda out: jax.ShapeDtypeStruct(out.shape, out.dtype), lowered.out_info)
        self.compiled: Future[jax.stages.Compiled] = pool.submit(self._compile, lowered)

    def __call__(self, *args: Any) -> Any:
        return self.compiled.result()(*args)

    def _compile(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        start = time.perf_counter()
        compiled = lowered.compile()
        self.seconds += time.perf_counter() - start
        return compiled


class JaxRunner:
    def __init__(self, contender: Jax, shapes: Sequence[Any], pool: Executor) -> None:
        self.scale, self.checked = contender.scale, contender.checked
        self._arrange = Program(contender.arrange, shapes, pool) if contender.arrange else None
        arranged = self._arrange.output_shapes if self._arrange else shapes
        self._updates, options = contender.updates, contender.compiler_options
        self.program = Program(
            contender.fn, arranged, pool, compiler_options=options, donate_argnums=range(self._updates)
        )

    def bind(self, inputs: Sequence[Any]) -> Callable[[], Any]:
        compiled, arguments = self.program.compiled.result(), list(self._arrange(*inputs) if self._arrange else inputs)

        def updating() -> Any:
            outputs = compiled(*arguments)
            arguments[: self._updates] = outputs[: self._updates]
            return outputs[self._updates :]

        return updating if self._updates else functools.partial(compiled, *arguments)

    def wait(self, outputs: Any) -> None:
        jax.block_until_ready(outputs)

    def first_call(self, call: Callable[[], Any]) -> tuple[list[jax.Array], dict[str, Any]]:
        """The outputs' leaves, and what the record says of this contender apart from its time."""
        memory: Any = self.program.compiled.result().memory_analysis()
        facts = {
            "scratch_mib": memory.temp_size_in_bytes / MIB,
            "compile_s": self.program.seconds,
            "implementations": implementations(self.program.choices),
        }
        return jax.block_until_ready(jax.tree.leaves(call())), facts

    def kernel_seconds(self, call: Callable[[], Any], wall_seconds: float) -> float | None:
        return None


class TorchRunner:
    scale = 1.0

    def __init__(self, contender: Torch, shapes: Sequence[Any], pool: Executor) -> None:
        import torch

        # Cases compile one function at many shapes, and past this limit it would silently run eagerly.
        torch.compiler.config.recompile_limit = 256
        self._torch = torch
        self._on_gpu = jax.default_backend() == "gpu"
        self._fn, self._wall_clock, self.checked = contender.build(), contender.wall_clock, contender.checked
        self._borrows, self._arrange = contender.borrows, contender.arrange or (lambda *inputs: inputs)
        if contender.arrange and not contender.borrows:
            self._arrange = Program(contender.arrange, shapes, pool)
        self._warm_up_facts: dict[str, Any] = {}

    def bind(self, inputs: Sequence[Any]) -> Callable[[], Any]:
        if self._borrows:
            tensors = self._arrange(*jax.tree.map(self._as_tensor, jax.block_until_ready(inputs)))
        else:
            arrays = jax.block_until_ready(self._arrange(*inputs))
            tensors = jax.tree.map(lambda array: self._as_tensor(array).clone(), arrays)
        self.wait(tensors)
        return functools.partial(self._fn, *tensors)

    def wait(self, outputs: Any) -> None:
        if self._on_gpu:
            self._torch.cuda.synchronize()

    def warm_up(self, inputs: Sequence[Any]) -> None:
        """Compiles and autotunes, which PyTorch does only on real tensors."""
        if not self._warm_up_facts:
            call = self.bind(inputs)
            start = time.perf_counter()
            with recorded_choices() as choices:
                self.wait(call())
            self._warm_up_facts = {
                "compile_s": time.perf_counter() - start,
                "implementations": implementations(choices),
            }

    def first_call(self, call: Callable[[], Any]) -> tuple[list[jax.Array], dict[str, Any]]:
        cuda = self._torch.cuda
        if self._on_gpu:
            cuda.reset_peak_memory_stats()
        outputs = call()
        self.wait(outputs)
        scratch = (cuda.max_memory_allocated() - cuda.memory_allocated()) / MIB if self._on_gpu else None
        leaves = [jnp.from_dlpack(tensor.detach().contiguous()) for tensor in jax.tree.leaves(outputs)]
        return leaves, {"scratch_mib": scratch, **self._warm_up_facts}

    def kernel_seconds(self, call: Callable[[], Any], wall_seconds: float) -> float | None:
        """The profiler's kernel time for one call, where the wall clock would measure the host."""
        if not self._on_gpu or self._wall_clock or wall_seconds >= _TORCH_SUSPECT_SECONDS:
            return None
        calls = 10
        with self._torch.profiler.profile(activities=[self._torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(calls):
                call()
            self.wait(None)
        on_gpu = [event for event in profile.events() or [] if event.device_type.name == "CUDA"]
        seconds = sum(event.device_time for event in on_gpu) * 1e-6 / calls
        host_bound = wall_seconds < _TORCH_HOST_BOUND_SECONDS or seconds < _BUSY_SHARE * wall_seconds
        return seconds if seconds and host_bound else None

    def _as_tensor(self, array: jax.Array) -> Any:
        tensor = self._torch.from_dlpack(array)
        # PyTorch wants its labels and ids in 64 bits.
        return tensor.long() if tensor.dtype == self._torch.int32 else tensor


Runner = JaxRunner | TorchRunner


def implementations(choices: list[PathChoice]) -> list[str]:
    return sorted({f"{choice.op}: {choice.implementation}" for choice in choices})
