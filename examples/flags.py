"""The example's flags, and the checks that stop a mistaken run before it trains."""

import argparse
import math
import os
import pathlib
import re
from collections.abc import Callable
from typing import Any

CPU_DEFAULTS = {"batch": 8, "sequence": 64, "dtype": "float32"}
ACCELERATOR_DEFAULTS = {"batch": 32, "sequence": 256, "dtype": "bfloat16"}
MESH_AXES = ("data", "fsdp", "expert", "context", "model")
SAVE_EVERY = 100


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Trains a Llama-style language model: a small new one, or a Hugging Face checkpoint."
    )
    add, count = parser.add_argument, above(0, int)
    add("--model", type=location, metavar="NAME_OR_FOLDER", help="a Hugging Face checkpoint to start from")
    add_data = parser.add_mutually_exclusive_group().add_argument
    add_data("--text", type=local_path, metavar="FILE", help="a UTF-8 file; default: the Python language reference")
    add_data("--records", type=local_path, metavar="FILE", help="JSON Lines: text, prompt and completion, or messages")
    add("--special-tokens", action="store_true", help="with --records: read those in texts and pairs as tokens")
    add("--mesh", type=mesh_shape, metavar="SHAPE", help="such as data=2,fsdp=2,model=2; a CPU simulates the devices")
    add("--steps", type=count, default=300, help="default: %(default)s")
    add("--batch", type=count, help="sequences a step; default: 32, or 8 on a CPU")
    add("--accumulate", type=count, default=1, metavar="PARTS", help="work through each batch in this many parts")
    add("--sequence", type=above(1, int), help="tokens a sequence; default: 256, or 64 on a CPU")
    add("--learning-rate", type=above(0, float), help="its peak; default: 0.5 / hidden size, or 2e-5 with --model")
    add("--lora-rank", type=count, metavar="RANK", help="train only adapters; with --model, the rate's default is 2e-4")
    add("--dtype", choices=("bfloat16", "float32"), help="to compute in; default: bfloat16, or float32 on a CPU")
    add("--remat", action="store_true", help="recompute each block in the backward pass, to save memory")
    add("--tiled-mlp", action="store_true", help="work through each MLP in tiles, to save memory")
    add("--fp8", action="store_true", help="run the projections in FP8 where they are large enough to gain")
    add("--fp8-head", action="store_true", help="the same for the head")
    add("--quantize", choices=("fp8", "nvfp4"), help="with --model and --lora-rank: keep the frozen matrices so")
    add("--checkpoints", type=local_path, metavar="FOLDER", help="save here, and resume from here")
    add("--save-every", type=count, metavar="STEPS", help=f"with --checkpoints; default: {SAVE_EVERY}")
    add("--export", type=local_path, metavar="FOLDER", help="write the trained model here, for transformers")
    add("--coordinator", metavar="HOST:PORT", help="run as one of several processes: process 0's address, or auto")
    add("--processes", type=count, metavar="COUNT", help="with --coordinator: how many run this command")
    add("--process-id", type=int, metavar="INDEX", help="with --coordinator: which of them this is, from 0")
    return parser


def check_processes(args: argparse.Namespace) -> None:
    """`jax.distributed` would wait five minutes before it reported most of these."""
    given = (args.processes is not None) + (args.process_id is not None)
    if args.coordinator is None:
        if given:
            raise ValueError("--processes and --process-id have nobody to join; pass --coordinator as well.")
    elif args.coordinator != "auto":
        if not (port := re.fullmatch(r"[^/\s]+:(\d+)", args.coordinator)) or not 0 < int(port[1]) < 2**16:
            raise ValueError(f"--coordinator={args.coordinator} is no address; pass HOST:PORT, or auto.")
        if given < 2:
            raise ValueError("--coordinator with an address needs --processes and --process-id; pass both.")
    if given == 2 and args.process_id not in range(args.processes):
        raise ValueError(f"--process-id={args.process_id} is out of range; pass 0 to {args.processes - 1}.")


def check_files(args: argparse.Namespace) -> None:
    """A mistake here should stop the run before the training, not after it."""
    if args.special_tokens and not args.records:
        raise ValueError("--special-tokens has no effect on a text; pass --records as well.")
    if args.quantize and not (args.model and args.lora_rank):
        raise ValueError("--quantize freezes a checkpoint's matrices, so it needs --model and --lora-rank.")
    if args.save_every and not args.checkpoints:
        raise ValueError("--save-every has nowhere to save; pass --checkpoints as well.")
    if args.lora_rank and args.model and args.export and args.export.resolve() == pathlib.Path(args.model).resolve():
        raise ValueError("--export would overwrite the --model that the adapters belong to; pass another folder.")
    for folder in filter(None, (args.export, args.checkpoints)):
        folder.mkdir(parents=True, exist_ok=True)


def mesh_shape(text: str) -> dict[str, int]:
    parts = [re.fullmatch(rf"\s*({'|'.join(MESH_AXES)})\s*=\s*([1-9]\d*)\s*", part) for part in text.split(",")]
    shape = {part[1]: int(part[2]) for part in parts if part}
    if len(shape) != len(parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as data=2,fsdp=2,model=2")
    return shape


def above(least: int, kind: type) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is out of range; pass more than {least}")
        return kind(text)

    return number


def location(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("it is empty; pass a name, or leave the flag out")
    # The shell leaves a "~" alone after "=".
    return os.path.expanduser(text)


def local_path(text: str) -> pathlib.Path:
    return pathlib.Path(location(text))
