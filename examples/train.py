"""Trains a Llama-style language model: a small new one, or a Hugging Face checkpoint.

The default text is the Python language reference, as the standard library ships it in `pydoc_data`. It is copyright the
Python Software Foundation, under the PSF License.
"""

import argparse
import contextlib
import hashlib
import json
import logging
import math
import os
import pathlib
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pydoc_data.topics import topics
from typing import Any

import huggingface_hub
import jax
import numpy as np
import optax
import tokenizers
from flax import nnx
from rich import progress

if not __package__:  # run as a script; the wheel leaves `examples` out
    sys.path[0] = str(pathlib.Path(__file__).resolve().parents[1])

import flax_modules as fm
from examples import processes

CPU_DEFAULTS = {"batch": 8, "sequence": 64, "dtype": "float32"}
ACCELERATOR_DEFAULTS = {"batch": 32, "sequence": 256, "dtype": "bfloat16"}
MESH_AXES = ("data", "fsdp", "model")
SAVE_EVERY = 100
TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
]


def read_text(path: pathlib.Path | None) -> str:
    if path is None:
        return "\n".join(topics.values())
    data = path.read_bytes()
    try:
        text = data.decode(encoding := json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = len((error.object[: error.start].decode(error.encoding) + ".").splitlines())
        raise ValueError(
            f"{path} is not {error.encoding.upper()} text, from line {line} on; save it as UTF-8."
        ) from None
    # An encoding that names a byte order was guessed from NULs, not read from a mark.
    if "\0" in text or encoding.endswith(("-le", "-be")):
        raise ValueError(f"{path} holds NUL characters, so it is binary, or UTF-16 with no mark; save it as UTF-8.")
    # Joining files leaves byte-order marks in the middle too.
    text = re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", ""))
    if not text.strip():
        raise ValueError(f"{path} is empty; pass a file with text in it.")
    return text


def new_tokenizer(text: str) -> tokenizers.Tokenizer:
    """Byte-pair encoding, learnt from `text`."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(text.splitlines(keepends=True), vocab_size=4096, show_progress=False)
    return tokenizers.Tokenizer.from_str(tokenizer.to_str())


def tokenizer_files(name: str) -> dict[str, bytes]:
    """The files of a checkpoint that describe its text, which an export passes on."""
    folder = pathlib.Path(name).expanduser()
    if not folder.is_dir():
        folder = pathlib.Path(huggingface_hub.snapshot_download(name, allow_patterns=TOKENIZER_FILES))
    return {file: (folder / file).read_bytes() for file in TOKENIZER_FILES if (folder / file).is_file()}


def pretrained_tokenizer(name: str) -> tokenizers.Tokenizer:
    try:
        tokenizer = tokenizers.Tokenizer.from_buffer(tokenizer_files(name)["tokenizer.json"])
    except (KeyError, ValueError) as error:
        raise ValueError(f"--model={name} needs a tokenizer.json, and it is missing or damaged: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def encode(tokenizer: tokenizers.Tokenizer, text: str) -> np.ndarray:
    # In pieces of whole lines, because the tokenizer needs some hundred bytes for each character that it holds.
    pieces = (match[0] for match in re.finditer(r"(?s).{1,1000000}[^\n]*\n?", text))
    tokenizer.encode_special_tokens = True  # "<|endoftext|>" in the text is only text
    encodings = (tokenizer.encode(piece, add_special_tokens=False) for piece in pieces)
    return np.concatenate([np.array(encoding.ids, np.int32) for encoding in encodings])


def batch_at(step: int, tokens: np.ndarray, batch: int, sequence: int) -> np.ndarray:
    """Depends on the step alone, so that a resumed run sees what an unbroken one would."""
    windows = np.lib.stride_tricks.sliding_window_view(tokens, sequence)
    return windows[np.random.default_rng(step).integers(len(windows), size=batch)]


def load(args: argparse.Namespace) -> tuple[fm.Decoder, tokenizers.Tokenizer, np.ndarray]:
    if not tokenizers.__version__.startswith("0."):
        raise ValueError(f"tokenizers {tokenizers.__version__} has another API; install 'tokenizers<1'.")
    text = read_text(args.text)
    options = {"dtype": args.dtype, "remat": args.remat, "tiled_mlp": args.tiled_mlp, "lora_rank": args.lora_rank}
    model = fm.Decoder.from_pretrained(args.model, **options) if args.model else None
    tokenizer = pretrained_tokenizer(args.model) if args.model else new_tokenizer(text)
    tokens = encode(tokenizer, text)
    if len(tokens) < args.sequence:
        raise ValueError(f"The text has {len(tokens)} tokens; pass a longer one, or a --sequence below that.")
    if model is None:
        hidden, heads = (128, 4) if jax.default_backend() == "cpu" else (512, 8)
        config = fm.DecoderConfig(
            vocab_size=tokenizer.get_vocab_size(),
            hidden_size=hidden,
            intermediate_size=3 * hidden,
            num_hidden_layers=2,
            num_attention_heads=heads,
            num_key_value_heads=2,
            tie_word_embeddings=True,
        )
        model = jax.jit(lambda: fm.Decoder(config, rngs=nnx.Rngs(0), **options))()
    if tokens.max() >= model.config.vocab_size:
        raise ValueError(f"The tokenizer gives id {tokens.max()}, but the model has {model.config.vocab_size} tokens.")
    return model, tokenizer, tokens


# cuBLAS is as fast on these products, and XLA then has none of its own to tune while compiling.
@jax.jit(donate_argnums=(0, 1), compiler_options={"xla_gpu_enable_triton_gemm": False})
def train_step(model: fm.Decoder, optimizer: nnx.Optimizer, ids: Any) -> tuple[fm.Decoder, nnx.Optimizer, jax.Array]:
    loss, gradients = nnx.value_and_grad(fm.Decoder.loss, argnums=nnx.DiffState(0, optimizer.wrt))(model, ids)
    optimizer.update(model, gradients)
    return model, optimizer, loss


@jax.jit
def checksum(model: fm.Decoder) -> jax.Array:
    """Tells checkpoints of one architecture apart. Integer sums come out the same on every mesh."""
    weights = nnx.state(model, nnx.Not(nnx.LoRAParam))
    return jax.tree.reduce(jax.lax.add, [leaf.view(np.uint32).sum() for leaf in jax.tree.leaves(weights)])


class Checkpoints:
    """Saves the model and the optimiser with Orbax, and restores them on whichever mesh they are on now."""

    def __init__(self, folder: pathlib.Path, settings: dict[str, Any]) -> None:
        import orbax.checkpoint as ocp  # slow, and most runs do without

        self.args, self.folder, self.settings = ocp.args, folder, settings
        # After a failure in the background, all of several processes would wait 20 minutes for each other.
        options = ocp.CheckpointManagerOptions(
            max_to_keep=2, cleanup_tmp_directories=True, enable_async_checkpointing=jax.process_count() == 1
        )
        self.manager = ocp.CheckpointManager(folder.resolve(), options=options)

    def save(self, step: int, *modules: Any) -> None:
        state = self.args.StandardSave(nnx.to_pure_dict(nnx.state(modules)))
        self.manager.save(step, args=self.args.Composite(state=state, settings=self.args.JsonSave(self.settings)))

    def restore(self, *modules: Any) -> int:
        """Updates `modules` in place, and returns how many steps they have taken."""
        step = self.manager.latest_step()
        processes.require_same({"the newest step in --checkpoints": step})
        if step is None:
            return 0
        saved = self._read(step, "settings", self.args.JsonRestore())
        for name, value in self.settings.items():
            if saved.get(name) != value:
                raise ValueError(
                    f"{self.folder} holds a run whose {name} is {saved.get(name)}, and this one's is {value}; "
                    "pass the same, or another folder."
                )
        state = nnx.state(modules)
        nnx.replace_by_pure_dict(state, self._read(step, "state", self.args.StandardRestore(nnx.to_pure_dict(state))))
        nnx.update(modules, state)
        return step

    def _read(self, step: int, item: str, how: Any) -> Any:
        try:
            return self.manager.restore(step, args=self.args.Composite(**{item: how}))[item]
        except Exception as error:  # Orbax raises nothing narrower
            raise ValueError(
                f"{self.folder / str(step)} cannot be restored ({str(error)[:200]}). If it is damaged, move it away to "
                "resume from the step before; if it is no checkpoint, pass another folder."
            ) from error


@contextlib.contextmanager
def printing_implementations() -> Iterator[None]:
    """Prints what each op tells the `pallas_kernels` logger while it is traced."""
    logger, messages = logging.getLogger("pallas_kernels"), dict[str, None]()

    def collect(record: logging.LogRecord) -> bool:
        messages[record.getMessage()] = None
        return record.levelno > logging.INFO  # Orbax installs a handler, which would print each line again

    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addFilter(collect)
    try:
        yield
    finally:
        logger.removeFilter(collect)
        logger.setLevel(level)
    print("".join(f"  {message}\n" for message in messages), end="")


def train(args: argparse.Namespace, stack: contextlib.ExitStack) -> None:
    model, tokenizer, tokens = load(args)
    rate = args.learning_rate or ((2e-4 if args.lora_rank else 2e-5) if args.model else 0.5 / model.config.hidden_size)
    schedule = optax.warmup_cosine_decay_schedule(0, rate, args.steps // 10, args.steps + 1)
    update_rule = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule))
    trained = nnx.LoRAParam if args.lora_rank else nnx.Param
    optimizer = jax.jit(lambda model: nnx.Optimizer(model, update_rule, wrt=trained))(model)
    size = sum(leaf.size for leaf in jax.tree.leaves(model))
    print(f"Text: {args.text or 'the Python language reference'}, {len(tokens):,} tokens")
    print(f"Model: {size / 1e6:.1f}M parameters, {args.dtype}, on {jax.devices()[0].device_kind} {args.mesh or ''}")

    done, checkpoints = 0, None
    if args.checkpoints or jax.process_count() > 1:
        settings = {f"--{name}": getattr(args, name) for name in ("batch", "sequence", "dtype")}
        settings["--lora-rank"] = args.lora_rank
        settings |= {"--learning-rate": rate, "text's digest": hashlib.sha256(tokens.data).hexdigest()[:12]}
        settings |= {"model": repr(model.config), "padded vocabulary": model.embed_tokens.vocab_size_padded}
        settings["--model's checksum"] = int(checksum(model)) if args.model else None
        processes.require_same(settings)
    if args.checkpoints:
        checkpoints = Checkpoints(args.checkpoints, settings)
        stack.callback(checkpoints.manager.close)
        if (done := checkpoints.restore(model, optimizer)) > args.steps:
            raise ValueError(f"{args.checkpoints} holds step {done}; pass at least --steps={done}, or another folder.")
        if done:
            print(f"Resumed from step {done} of {args.steps}")

    losses, start = [], time.perf_counter()
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    with progress.Progress(*columns, transient=True) as bar:
        for step in bar.track(range(done + 1, args.steps + 1), total=args.steps, completed=done):
            is_first, ids = step == done + 1, batch_at(step, tokens, args.batch, args.sequence)
            if is_first:
                print("Compiling the training step", flush=True)
            with printing_implementations() if is_first else contextlib.nullcontext():
                model, optimizer, loss = train_step(model, optimizer, ids)
            # Reading the loss waits for the device, so it is done only now and then.
            if is_first or step % max(1, args.steps // 10) == 0 or step == args.steps:
                losses.append(float(loss))
                start = time.perf_counter() if is_first else start
                speed = (step - done - 1) * ids.size / (time.perf_counter() - start + 1e-9)
                print(
                    f"step {step:>5}   loss {losses[-1]:.4f}", f"  {speed:,.0f} tokens/s" if speed else "", flush=True
                )
                if not math.isfinite(losses[-1]):
                    raise ValueError(f"The loss is {losses[-1]}; pass a --learning-rate below {rate}.")
            is_due = step % (args.save_every or SAVE_EVERY) == 0
            if checkpoints and (is_due or step == args.steps) and math.isfinite(loss):
                checkpoints.save(step, model, optimizer)
    print(f"The training loss went from {losses[0]:.2f} to {losses[-1]:.2f}." if losses else "No steps are left.")
    if args.export:
        export(model, tokenizer, args)


def export(model: fm.Decoder, tokenizer: tokenizers.Tokenizer, args: argparse.Namespace) -> None:
    if args.lora_rank:
        if args.model:
            fm.save_lora(model, args.export / "adapter", base_model=args.model)
            print(f"Wrote the adapters to {args.export / 'adapter'}")
        fm.merge_lora(model)
    model.save_pretrained(args.export)
    # Otherwise transformers guesses the tokenizer's class from the model's family.
    files = {"tokenizer_config.json": b'{"tokenizer_class": "PreTrainedTokenizerFast"}\n'}
    files |= tokenizer_files(args.model) if args.model else {"tokenizer.json": tokenizer.to_str().encode()}
    for name in TOKENIZER_FILES:
        if name in files:
            (args.export / name).write_bytes(files[name])
        else:  # an earlier export's would describe another tokenizer
            (args.export / name).unlink(missing_ok=True)
    print(f"Wrote the model and its tokenizer to {args.export}")


def mesh_shape(text: str) -> dict[str, int]:
    parts = [re.fullmatch(rf"\s*({'|'.join(MESH_AXES)})\s*=\s*([1-9]\d*)\s*", part) for part in text.split(",")]
    shape = {part[1]: int(part[2]) for part in parts if part}
    if len(shape) != len(parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as data=2,fsdp=2,model=2")
    return shape


def make_mesh(shape: dict[str, int], batch: int) -> jax.sharding.Mesh:
    count = math.prod(shape.values())
    if jax.process_count() > 1 and count != jax.device_count():
        raise ValueError(
            f"--mesh has {count} devices; it must have all {jax.device_count()} of the processes' devices."
        )
    if count > jax.device_count():
        raise ValueError(
            f"--mesh needs {count} devices, and there are {jax.device_count()}; JAX_PLATFORMS=cpu simulates them."
        )
    if batch % (sharing := count // shape.get("model", 1)):
        raise ValueError(f"--batch={batch} cannot be shared by {sharing} devices; pass a multiple of {sharing}.")
    return jax.make_mesh(tuple(shape.values()), tuple(shape), devices=jax.devices()[:count])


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


def check_folders(args: argparse.Namespace) -> None:
    """A mistake here should stop the run before the training, not after it."""
    if args.save_every and not args.checkpoints:
        raise ValueError("--save-every has nowhere to save; pass --checkpoints as well.")
    if args.lora_rank and args.model and args.export and args.export.resolve() == pathlib.Path(args.model).resolve():
        raise ValueError("--export would overwrite the --model that the adapters belong to; pass another folder.")
    for folder in filter(None, (args.export, args.checkpoints)):
        folder.mkdir(parents=True, exist_ok=True)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add, count = parser.add_argument, above(0, int)
    add("--model", type=location, metavar="NAME_OR_FOLDER", help="a Hugging Face checkpoint to start from")
    add("--text", type=local_path, metavar="FILE", help="a UTF-8 file to train on")
    add("--mesh", type=mesh_shape, metavar="SHAPE", help="such as data=2,fsdp=2,model=2; a CPU simulates the devices")
    add("--steps", type=count, default=300, help="default: %(default)s")
    add("--batch", type=count, help="sequences a step; default: 32, or 8 on a CPU")
    add("--sequence", type=above(1, int), help="tokens a sequence; default: 256, or 64 on a CPU")
    add("--learning-rate", type=above(0, float), help="its peak; default: 0.5 / hidden size, or 2e-5 with --model")
    add("--lora-rank", type=count, metavar="RANK", help="train only adapters; with --model, the rate's default is 2e-4")
    add("--dtype", choices=("bfloat16", "float32"), help="to compute in; default: bfloat16, or float32 on a CPU")
    add("--remat", action="store_true", help="recompute each block in the backward pass, to save memory")
    add("--tiled-mlp", action="store_true", help="work through each MLP in tiles, to save memory")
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


def start_jax(args: argparse.Namespace) -> None:
    check_processes(args)
    if args.mesh and (args.processes or not args.coordinator):
        with contextlib.suppress(RuntimeError):  # JAX is running already, with the devices that it has
            jax.config.update("jax_num_cpu_devices", math.ceil(math.prod(args.mesh.values()) / (args.processes or 1)))
    if args.coordinator:
        processes.join(args.coordinator, args.processes, args.process_id)
    if jax.process_count() > 1:
        args.mesh = args.mesh or {"data": jax.device_count()}
    defaults = CPU_DEFAULTS if jax.default_backend() == "cpu" else ACCELERATOR_DEFAULTS
    vars(args).update({name: value for name, value in defaults.items() if getattr(args, name) is None})


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(argv)
    try:
        start_jax(args)
        with processes.acting_as_one(), contextlib.ExitStack() as stack:
            same = {f"--{name}": getattr(args, name) for name in ("mesh", "steps", "remat")}
            same |= {"--tiled-mlp": args.tiled_mlp, "--save-every": args.save_every}
            same |= {f"having --{name}": bool(getattr(args, name)) for name in ("model", "checkpoints", "export")}
            processes.require_same(same)
            check_folders(args)
            if args.mesh:
                stack.enter_context(jax.set_mesh(make_mesh(args.mesh, args.batch)))
            train(args, stack)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: error: {error}\n")


if __name__ == "__main__":
    main()
