"""Trains one model in our decoder in bfloat16, and in transformers in bfloat16 and in float32.

With --fp8 the others are our decoder with every projection in FP8, with its head too, and with both until the last
tenth of the steps. All start from the same weights, see the same batches, and keep float32 weights in AdamW. They run
side by side on one GPU, once for each seed. The command fails if, on average, our curve is over twice as far from
transformers' bfloat16 curve as that is from its float32 one, or if an FP8 run ends 0.5% away from bfloat16.
"""

import argparse
import dataclasses
import functools
import json
import multiprocessing
import os
import pathlib
import sysconfig
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from benchmarks import results
from benchmarks.model import peers, steps
from benchmarks.runners import implementations
from examples.text import batch_at, read_text
from examples.tokenizing import encode, new_tokenizer, pretrained_tokenizer
from flax_modules import Decoder, DecoderConfig
from pallas_kernels.dispatch import recorded_choices

OURS, THEIRS, EXACT = "ours, bfloat16", "transformers, bfloat16", "transformers, float32"
FP8, FP8_HEAD, FP8_FIRST = "ours, FP8", "ours, FP8 with the head", "ours, FP8 with the head, then bfloat16"
FP8_OPTIONS: dict[str, dict[str, Any]] = {FP8: {"fp8": "always"}, FP8_HEAD: {"fp8": "always", "fp8_head": "always"}}
FP8_OPTIONS[FP8_FIRST] = FP8_OPTIONS[FP8_HEAD] | {"fp8_share": 0.9}
_LINES = {
    EXACT: ("#8f9aa8", 4),
    THEIRS: ("#3f6fb5", 2),
    OURS: ("#d1410c", 0.8),
    FP8: ("#4c9f8b", 0.5),
    FP8_HEAD: ("#7d55b0", 0.5),
    FP8_FIRST: ("#c99a1e", 0.5),
}
_STEPS, _FP8_STEPS, _LAST_STEPS = 200, 1000, 50
# Folders of the standard library that hold tables, or that differ between installations.
_NOT_TEXT = "encodings", "pydoc_data", "site-packages", "test"
_HERE = pathlib.Path(__file__).parent
_BETAS, _EPSILON, _DECAY, _CLIP = (0.9, 0.95), 1e-8, 0.1, 1.0


@dataclasses.dataclass(frozen=True)
class Run:
    config: DecoderConfig = steps.SMOLLM2_135M
    steps: int = _STEPS
    batch: int = 8
    sequence: int = 256
    peak_rate: float = 1e-4
    fp8: bool = False
    checkpoint: str | None = None  # by default, the weights are random
    # One seed's distances are largely chance.
    seeds: tuple[int, ...] = (0, 1, 2, 3, 4)

    def settings(self) -> dict[str, Any]:
        model = self.checkpoint or f"SmolLM2-135M's shape, {self.config.num_hidden_layers} layers"
        return {"model": model} | {name: getattr(self, name) for name in ("batch", "peak_rate", "sequence", "seeds")}

    def rates(self) -> np.ndarray:
        """A linear warm-up over a tenth of the steps, under a cosine decay."""
        progress = (np.arange(self.steps) + 1) / self.steps
        return np.float32(self.peak_rate) * np.minimum(1, 10 * progress) * (0.55 + 0.45 * np.cos(np.pi * progress))

    def weights(self, shapes: dict[str, tuple[int, ...]], seed: int) -> dict[str, np.ndarray]:
        if self.checkpoint:
            return _on_host(self.checkpoint).export_weights()
        random = np.random.default_rng(seed)
        return {
            name: random.standard_normal(shape, np.float32) * np.float32(self.config.initializer_range)
            if len(shape) == 2
            else np.ones(shape, np.float32)
            for name, shape in sorted(shapes.items())
        }


def _on_host(checkpoint: str) -> Decoder:
    with jax.default_device("cpu"):
        return Decoder.from_pretrained(checkpoint, param_dtype=jnp.float32)


def in_our_decoder(run: Run, batches: np.ndarray, dtype: str, **options: Any) -> dict[str, Any]:
    with recorded_choices() as choices:
        curves, unrounded = zip(*map(our_training(run, dtype, **options), run.seeds, batches), strict=True)
    found = {"losses": curves} | ({"without_fp8": unrounded} if run.fp8 else {})
    return found | {"implementations": implementations(choices), "environment": results.environment()}


def our_training(
    run: Run, dtype: str, fp8_share: float = 1, **options: Any
) -> Callable[[int, np.ndarray], tuple[list[float], ...]]:
    """A function from a seed and its batches to the losses, and with `run.fp8` to the last ones without FP8 too.

    The `options` hold for the first `fp8_share` of the steps.
    """

    def abstract(**options: Any) -> Decoder:
        return nnx.eval_shape(lambda: Decoder(run.config, dtype=jnp.dtype(dtype), **options, rngs=nnx.Rngs(0)))

    def loss_with_options(model: Decoder, ids: jax.Array) -> jax.Array:
        return jax.tree.unflatten(with_options, jax.tree.leaves(model)).loss(ids)

    model, with_options = abstract(), jax.tree.structure(abstract(**options))
    rates = jnp.asarray(run.rates(), jnp.float32)
    adamw = optax.adamw(lambda step: rates[step], *_BETAS, eps=_EPSILON, weight_decay=_DECAY)
    rule = optax.chain(optax.clip_by_global_norm(_CLIP), adamw)

    def update(model: Decoder, state: Any, gradients: Decoder) -> tuple[Any, Any]:
        changes, state = rule.update(gradients, state, model)
        return optax.apply_updates(model, changes), state

    shapes = {
        name: storage.shape[:: -1 if storage.transposed else 1] for name, (_, storage, *_) in model._params().items()
    }
    blank_state = jax.eval_shape(rule.init, model)
    jit = functools.partial(jax.jit, compiler_options=steps.CUBLAS_ONLY)
    early, late = (jit(jax.value_and_grad(loss)) for loss in (loss_with_options, Decoder.loss))
    evaluate = jit(Decoder.loss)
    # Two programs, so that they compile at the same time.
    lowered = jax.jit(update, donate_argnums=(0, 1)).lower(model, blank_state, model)
    updating = ThreadPoolExecutor(1).submit(lowered.compile)

    def curve(seed: int, batches: np.ndarray) -> tuple[list[float], ...]:
        trained, losses, unrounded = nnx.clone(model), [], []
        trained.load_weights(run.weights(shapes, seed))
        state = jax.tree.map(lambda leaf: jax.device_put(np.zeros(leaf.shape, leaf.dtype)), blank_state)
        for step, ids in enumerate(batches):
            if run.fp8 and step >= len(batches) - _LAST_STEPS:
                unrounded.append(evaluate(trained, ids))
            loss, gradients = (early if step < fp8_share * len(batches) else late)(trained, ids)
            trained, state = updating.result()(trained, state, gradients)
            losses.append(loss)
        return [float(loss) for loss in losses], [float(loss) for loss in unrounded]

    return curve


def in_transformers(run: Run, batches: np.ndarray, dtype: str) -> dict[str, Any]:
    return {
        "losses": [_transformers_curve(run, own, dtype, seed) for seed, own in zip(run.seeds, batches, strict=True)]
    }


def _transformers_curve(run: Run, batches: np.ndarray, dtype: str, seed: int) -> list[float]:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = peers.empty_model(run.config)
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    masters = {name: torch.tensor(weight, device=device) for name, weight in run.weights(shapes, seed).items()}
    peers.assign_weights(model, {name: master.to(getattr(torch, dtype), copy=True) for name, master in masters.items()})
    wide, narrow = list(masters.values()), [model.get_parameter(name) for name in masters]
    gradients = [torch.empty_like(master) for master in wide]
    for master, gradient in zip(wide, gradients, strict=True):
        master.grad = gradient
    optimizer = torch.optim.AdamW(wide, betas=_BETAS, eps=_EPSILON, weight_decay=_DECAY, fused=True)
    losses = []
    for ids, rate in zip(torch.tensor(batches, device=device).long(), run.rates(), strict=True):
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        torch._foreach_copy_(gradients, torch.autograd.grad(loss, narrow))
        torch.nn.utils.clip_grad_norm_(wide, _CLIP)
        optimizer.param_groups[0]["lr"] = float(rate)
        optimizer.step()
        with torch.no_grad():
            torch._foreach_copy_(narrow, wide)
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def batches_of(run: Run) -> np.ndarray:
    """`[seeds, steps, batch, sequence]`. A seed draws the starting weights or, from a checkpoint, the batches."""
    text = read_text(None)
    if run.steps > _STEPS:
        # The model would learn the example's text by heart.
        library = pathlib.Path(sysconfig.get_path("stdlib"))
        modules = (path for pattern in ("*.py", "*/*.py") for path in sorted(library.glob(pattern)))
        text += "".join(path.read_text("utf-8", "ignore") for path in modules if path.parent.name not in _NOT_TEXT)
    tokens = encode(pretrained_tokenizer(run.config.files or {}) if run.checkpoint else new_tokenizer(text), text)
    firsts = (seed * run.steps if run.checkpoint else 0 for seed in run.seeds)
    return np.array(
        [[batch_at(first + i, tokens, run.batch, run.sequence) for i in range(run.steps)] for first in firsts]
    )


def measure(run: Run) -> dict[str, Any]:
    batches = batches_of(run)
    with ProcessPoolExecutor(4, multiprocessing.get_context("spawn")) as pool:
        futures = {OURS: pool.submit(in_our_decoder, run, batches, "bfloat16")}
        if run.fp8:
            for name, options in FP8_OPTIONS.items():
                futures[name] = pool.submit(in_our_decoder, run, batches, "bfloat16", **options)
        else:
            futures[THEIRS] = pool.submit(in_transformers, run, batches, "bfloat16")
            futures[EXACT] = pool.submit(in_transformers, run, batches, "float32")
        return run.settings() | {name: future.result() for name, future in futures.items()}


def gap(record: dict[str, Any], first: str, second: str) -> np.ndarray:
    return np.abs(np.subtract(record[first]["losses"], record[second]["losses"]))


def final_losses(record: dict[str, Any], name: str) -> np.ndarray:
    """For each seed, the mean over the last steps."""
    return np.asarray(record[name]["losses"])[:, -_LAST_STEPS:].mean(axis=1)


def draw(record: dict[str, Any], path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    curves, gaps = figure.subplots(1, 2)
    baseline = THEIRS if THEIRS in record else OURS
    for name, (colour, width) in _LINES.items():
        if name in record:
            curves.plot(record[name]["losses"][0], color=colour, linewidth=width, label=name)
        if name in record and name != baseline:
            gaps.semilogy(gap(record, name, baseline).mean(axis=0), color=colour, linewidth=1, label=name)
    seeds = record["seeds"]
    titles = f"Training loss, seed {seeds[0]}", f"Distance from {baseline}, mean of {len(seeds)} seeds"
    for axes, title in zip((curves, gaps), titles, strict=True):
        axes.set_title(title, fontsize=10)
        axes.set_xlabel("step")
        axes.legend(frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{record['model']}, {record[OURS]['environment']['device']}", fontsize=10)
    figure.savefig(path, dpi=130)


def report(record: dict[str, Any]) -> None:
    """Prints the comparisons that `record` holds, and exits if one fails."""
    for first, second in (OURS, THEIRS), (OURS, EXACT), (THEIRS, EXACT), *((name, OURS) for name in FP8_OPTIONS):
        if first in record and second in record:
            paired, gaps = final_losses(record, first) - final_losses(record, second), gap(record, first, second)
            error = paired.std(ddof=1) / len(paired) ** 0.5 if len(paired) > 1 else np.nan
            print(
                f"{first} against {second}: mean distance {gaps.mean():.4f}, largest {gaps.max():.2f}; "
                f"ends {paired.mean():+.4f} (standard error {error:.4f}) from {final_losses(record, second).mean():.3f}"
            )
            if "without_fp8" in record[first] and first != OURS:
                ends = (np.mean(record[name]["without_fp8"]) for name in (first, second))
                print(f"Run without FP8, its weights end {np.subtract(*ends):+.4f} from there.")
    if THEIRS in record and not gap(record, OURS, THEIRS).mean() <= 2 * gap(record, THEIRS, EXACT).mean():
        raise SystemExit("Our curve is too far from transformers'.")
    for name in record.keys() & FP8_OPTIONS:
        if not abs(final_losses(record, name).mean() / final_losses(record, OURS).mean() - 1) <= 0.005:
            raise SystemExit(f'"{name}" ends too far from bfloat16.')


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fp8", action="store_true", help="compare with FP8, in place of transformers")
    parser.add_argument("--steps", type=int, help=f"default: {_STEPS}, or {_FP8_STEPS} with --fp8")
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--model", help="start from this checkpoint, a folder or a name on the Hub")
    start.add_argument("--layers", type=int, default=steps.SMOLLM2_135M.num_hidden_layers, help="of the random model")
    parser.add_argument("--seed", type=int, nargs="+", default=Run.seeds, help="of the weights, or --model's batches")
    parser.add_argument("--peak-rate", type=float, default=Run.peak_rate, help="at 3e-4 the loss has spikes")
    parser.add_argument("--json", type=pathlib.Path, help="where the losses go; default: beside this file")
    parser.add_argument("--plot", type=pathlib.Path, help="default: in docs")
    parser.add_argument("--report", action="store_true", help="redraw from the JSON file, without training")
    args = parser.parse_args(argv)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    name = "convergence" + "_fp8" * args.fp8 + "_tuned" * bool(args.model)
    path = args.json or _HERE / f"{name}.json"
    if not args.report:
        config = dataclasses.replace(steps.SMOLLM2_135M, num_hidden_layers=args.layers)
        run = Run(
            _on_host(args.model).config if args.model else config,
            args.steps or (_FP8_STEPS if args.fp8 else _STEPS),
            peak_rate=args.peak_rate,
            fp8=args.fp8,
            checkpoint=args.model,
            seeds=tuple(args.seed),
        )
        path.write_text(json.dumps(measure(run)) + "\n", encoding="utf-8")
    record = json.loads(path.read_text(encoding="utf-8"))
    draw(record, args.plot or _HERE.parents[1] / "docs" / f"{name}.png")
    report(record)


if __name__ == "__main__":
    main()
