"""The layout of a transformers folder: which files hold the weights, and which travel with them."""

import contextlib
import pathlib
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from flax_modules.checkpoints import publish
from flax_modules.checkpoints.files import ADAPTER_CONFIG, CONFIG, json_bytes, parsing, read_json
from flax_modules.checkpoints.sources import Folder

type Fetch = Callable[[], np.ndarray]

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PART = re.compile(r"model-\d+-of-\d+\.safetensors")
# Older checkpoints store this table, which follows from the configuration.
_DERIVED = ".rotary_emb.inv_freq"
# The host holds one file's tensors at a time.
_FILE_BYTES = 5 * 10**9

_GENERATION = "generation_config.json"
_USUAL_COMPANIONS = (
    _GENERATION,
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
    "chat_template.jinja",
    "chat_template.json",
)
# The Python files are those that an `auto_map` may name. They are copied, and never run.
_OTHER_COMPANIONS = re.compile(
    r"additional_chat_templates/[^/]+\.jinja|tokenizer\.model\.v\w+|tokenizer\.[\d.]+\.json|[^/]+\.tiktoken"
    r"|(tokenization|configuration|modeling)_\w+\.py"
)


class Tensor(Protocol):
    """A tensor that is read only on request. `dtype` is safetensors' name."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> str: ...

    @property
    def read(self) -> Fetch: ...


class Derived(NamedTuple):
    """A `Tensor` that is made from stored ones."""

    shape: tuple[int, ...]
    dtype: str
    read: Fetch


class _Stored:
    def __init__(self, file: Any, key: str) -> None:
        self._file, self._key = file, key
        header = file.get_slice(key)
        self.shape, self.dtype = tuple(header.get_shape()), header.get_dtype()

    def read(self) -> np.ndarray:
        return self._file.get_tensor(self._key)


def open_tensors(source: Folder, entries: Mapping[str, Any], stack: contextlib.ExitStack) -> dict[str, Tensor]:
    """The tensors by their names in a causal language model. `entries` are those of the configuration."""
    tensors: dict[str, Tensor] = {}
    for path in _weight_files(source, entries.get("transformers_weights")):
        with parsing(path) as safetensors:
            file = stack.enter_context(safetensors.safe_open(path, framework="numpy"))
        for key in file.offset_keys():
            # A model that was saved without its head lacks the prefix.
            name = f"model.{key}" if key.startswith(("embed_tokens.", "layers.", "norm.", "rotary_emb.")) else key
            if name in tensors:
                raise ValueError(f"{path} holds {key}, which an earlier file of {_INDEX} holds too.")
            if not name.endswith(_DERIVED):
                tensors[name] = _Stored(file, key)
    return tensors


def is_companion(name: object) -> bool:
    return name in _USUAL_COMPANIONS or (isinstance(name, str) and bool(_OTHER_COMPANIONS.fullmatch(name)))


def read_companions(source: Folder) -> dict[str, bytes]:
    """The tokenizer, the chat templates and the settings for generation."""
    names = sorted({*_USUAL_COMPANIONS, *filter(is_companion, source.names())})
    return {name: path.read_bytes() for name in names if (path := source.find(name))}


def write(
    folder: pathlib.Path,
    entries: dict[str, Any],
    kept: Mapping[str, bytes],
    given: Mapping[str, bytes],
    sizes: Mapping[str, int],
    fetch: Callable[[str], np.ndarray],
) -> None:
    """Writes a checkpoint. Every process must call it.

    Args:
      kept: The companions that came with the model. `given` are the caller's, which win.
      sizes: Each tensor's bytes. `fetch` gives its value.
    """
    companions = {**kept, **given}
    for name, content in companions.items():
        if not is_companion(name):
            raise ValueError(f"files holds {name!r}; it takes files such as {', '.join(_USUAL_COMPANIONS)}.")
        if not isinstance(content, bytes):
            raise TypeError(f"files[{name!r}] is a {type(content).__name__}; pass bytes.")
    groups = list(_groups(sizes))
    names = [f"model-{index + 1:05}-of-{len(groups):05}.safetensors" for index in range(len(groups))]
    parts = dict(zip(names if len(groups) > 1 else [_SINGLE], groups, strict=True))
    files: dict[str, publish.Content] = {CONFIG: json_bytes(entries), **companions}
    files |= {file: ((name, fetch(name)) for name in group) for file, group in parts.items()}
    if len(parts) > 1:
        places = {name: file for file, group in parts.items() for name in group}
        files[_INDEX] = json_bytes({"metadata": {"total_size": sum(sizes.values())}, "weight_map": places})
    publish.save(folder, files, lambda: _stale_and_skipped(folder, companions, bool(given)))


def _stale_and_skipped(
    folder: pathlib.Path, companions: Mapping[str, bytes], are_given: bool
) -> tuple[list[str], list[str]]:
    present = Folder(folder).names()
    if ADAPTER_CONFIG in present:
        raise ValueError(
            f"{folder} holds an adapter, which transformers would apply to the model saved beside it: a second time, "
            "if it is merged. Save the model and the adapter to separate folders."
        )
    # An earlier checkpoint's single file would win over a new index.
    stale = [name for name in present if name in (_SINGLE, _INDEX) or _PART.fullmatch(name)]
    theirs = [name for name in present if is_companion(name) and not name.endswith(".py")]
    # A tokenizer's files go together, since one that was left from another would change it.
    if CONFIG not in present and not are_given:  # so the user put them there for this model
        has_tokenizer = any(name != _GENERATION for name in theirs)
        return stale, [name for name in companions if name in present or (has_tokenizer and _is_tokenizers(name))]
    replaced = theirs if any(map(_is_tokenizers, companions)) else [name for name in theirs if name in companions]
    lost = [name for name in replaced if (folder / name).read_bytes() != companions.get(name)]
    if lost and not are_given:
        warnings.warn(f"The model's own files replace {', '.join(lost)} in {folder}.", stacklevel=7)
    return stale + replaced, []


def _is_tokenizers(companion: str) -> bool:
    return companion != _GENERATION and not companion.endswith(".py")


def _groups(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    group: list[str] = []
    total = 0
    for name, size in sizes.items():
        if group and total + size > _FILE_BYTES:
            yield group
            group, total = [], 0
        group.append(name)
        total += size
    yield group


def _weight_files(source: Folder, named: object) -> list[pathlib.Path]:
    if named is None:
        path = source.find(_SINGLE) or source.find(_INDEX)
    elif _is_plain_name(named) and str(named).endswith((".safetensors", ".safetensors.index.json")):
        path = source.require(str(named))
    else:
        raise ValueError(f"{source.label}: transformers_weights={named!r} must name a safetensors file or index there.")
    if path is None:
        raise source.lacks(f"{_SINGLE} or {_INDEX}; only safetensors are read, not pytorch_model.bin or GGUF")
    if path.suffix != ".json":
        return [path]
    places = read_json(path).get("weight_map")
    if not isinstance(places, dict) or not all(map(_is_plain_name, places.values())):
        raise ValueError(f"{path} needs a 'weight_map' from tensor names to the names of files that lie beside it.")
    return [source.require(name) for name in sorted(set(places.values()))]


def _is_plain_name(name: object) -> bool:
    return isinstance(name, str) and pathlib.PurePath(name).name == name
