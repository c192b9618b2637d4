"""Reads and writes Hugging Face checkpoints, without torch."""

import contextlib
import os
import pathlib
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from flax_modules.checkpoints.files import optional_import, read_json, write_json
from flax_modules.decoder import config_json
from flax_modules.decoder.config import DecoderConfig
from flax_modules.layers import parameters
from flax_modules.layers.parameters import Weights

_CONFIG, _SINGLE, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_PART = re.compile(r"model-\d+-of-\d+\.safetensors")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
# Older checkpoints store this table, which follows from the configuration.
_DERIVED = ".rotary_emb.inv_freq"
# The host holds one file's tensors at a time.
_FILE_BYTES = 5 * 10**9


class Source:
    """A checkpoint's folder, or its repository on the Hub."""

    def __init__(self, name_or_folder: str | os.PathLike, revision: str | None) -> None:
        self._name, self._revision = os.fspath(name_or_folder), revision
        folder = pathlib.Path(self._name).expanduser()
        self._folder = folder if folder.is_dir() else None
        if folder.is_file():
            raise NotADirectoryError(f"{self._name} is a file; pass the folder that holds {_CONFIG} and the weights.")
        is_name = isinstance(name_or_folder, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self._name)
        if self._folder is None and not is_name:
            raise FileNotFoundError(f"{self._name!r} is neither a folder nor a name such as 'owner/model'.")
        if self._folder is not None and revision is not None:
            raise ValueError(f"{revision=} needs a name on the Hub, but {self._name} is a folder; leave it out.")

    def config(self) -> DecoderConfig:
        path = self._require(_CONFIG)
        entries = read_json(path)
        try:
            return config_json.from_json(entries)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}: {error}") from None

    def load_into(self, slots: Weights, *, tied: bool) -> None:
        """Checks every name and shape, then sends the tensors to their shards one at a time."""
        with contextlib.ExitStack() as stack:
            files = self._open_files(stack)
            # A tied table may be stored under either of its names, or both.
            keys = {_EMBEDDING: _HEAD} if tied and _HEAD in files and _EMBEDDING not in files else {}
            slots = {keys.get(name, name): slot for name, slot in slots.items()}
            if tied and _HEAD in files and _EMBEDDING in files:
                _drop_tied_head(files)
            self._require_names(files, slots)
            for name, (_, storage) in slots.items():
                stored = files[name].get_slice(name)
                shape, expected = tuple(stored.get_shape()), storage.shape[:: -1 if storage.transposed else 1]
                if shape != expected:
                    raise ValueError(f"{self._name}: {name} has shape {shape}, but {_CONFIG} implies {expected}.")
                if stored.get_dtype() not in ("F64", "F32", "F16", "BF16"):
                    raise ValueError(f"{self._name}: {name} has dtype {stored.get_dtype()}; use unquantised weights.")
            for name, (param, storage) in slots.items():
                param.set_value(parameters._stored_value(name, files[name].get_tensor(name), param, storage))

    def _open_files(self, stack: contextlib.ExitStack) -> dict[str, Any]:
        """The open file that holds each tensor."""
        if single := self._find(_SINGLE):
            paths = [single]
        elif index := self._find(_INDEX):
            paths = [self._require(name) for name in _listed_files(index)]
        else:
            raise FileNotFoundError(f"{self._name} has neither {_SINGLE} nor {_INDEX}; only safetensors are read.")
        safetensors, files = optional_import("safetensors"), {}
        for path in paths:
            try:
                file = stack.enter_context(safetensors.safe_open(path, framework="numpy"))
            except safetensors.SafetensorError as error:
                raise ValueError(f"{path} is truncated or damaged ({error}); fetch it again.") from None
            for name in file.offset_keys():
                if name in files:
                    raise ValueError(f"{path} holds {name}, which an earlier file of {_INDEX} holds too.")
                if not name.endswith(_DERIVED):
                    files[name] = file
        return files

    def _require_names(self, found: Collection[str], wanted: Collection[str]) -> None:
        faults = {
            "lacks": [name for name in wanted if name not in found],
            "has no use for": sorted(name for name in found if name not in wanted),
        }
        if told := [f"{fault} {_some(names)}" for fault, names in faults.items() if names]:
            raise ValueError(f"{self._name} does not match its {_CONFIG}: the model {', and '.join(told)}.")

    def _require(self, name: str) -> pathlib.Path:
        if path := self._find(name):
            return path
        raise FileNotFoundError(f"{self._name} has no {name}.")

    def _find(self, name: str) -> pathlib.Path | None:
        if self._folder is not None:
            return self._folder / name if (self._folder / name).is_file() else None
        hub = optional_import("huggingface_hub")
        try:
            return pathlib.Path(hub.hf_hub_download(self._name, name, revision=self._revision))
        except (hub.errors.EntryNotFoundError, hub.errors.HfHubHTTPError) as error:
            # Offline, a file that the repository lacks looks like one that was never fetched.
            if name != _CONFIG and isinstance(error, hub.errors.EntryNotFoundError):
                return None
            raise FileNotFoundError(
                f"{self._name!r} is not a folder, and the Hub did not give its {name}: {error}"
            ) from error


def save(folder: str | os.PathLike, config: DecoderConfig, slots: Weights) -> None:
    """Files appear only once all are written, so a failure leaves an earlier checkpoint as it was."""
    writer, folder = optional_import("safetensors.numpy"), pathlib.Path(folder).expanduser()
    if packed := [name for name, (param, _) in slots.items() if param.dtype == np.uint8]:
        raise ValueError(f"{_some(packed)} is quantised, which {_CONFIG} cannot say; use export_weights or Orbax.")
    groups = list(_groups(slots))
    names = [f"model-{index + 1:05}-of-{len(groups):05}.safetensors" for index in range(len(groups))]
    files = dict(zip(names if len(groups) > 1 else [_SINGLE], groups, strict=True))

    def whole(name: str) -> np.ndarray:
        param, storage = slots[name]
        return parameters._whole_value(param[...], storage)

    if jax.process_index() == 0:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as name:
            draft, size = pathlib.Path(name), 0
            write_json(draft / _CONFIG, config_json.to_json(config, slots[_EMBEDDING][0].dtype.name))
            for file, group in files.items():
                tensors = {name: whole(name) for name in group}
                size += sum(tensor.nbytes for tensor in tensors.values())
                writer.save_file(tensors, draft / file, metadata={"format": "pt"})
                del tensors
                # safetensors makes a file that only its owner can read.
                shutil.copymode(draft / _CONFIG, draft / file)
            if len(files) > 1:
                places = {name: file for file, group in files.items() for name in group}
                write_json(draft / _INDEX, {"metadata": {"total_size": size}, "weight_map": places})
            _publish(draft, folder)
    else:
        for name in slots:
            whole(name)
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("save_pretrained")


def _groups(slots: Weights) -> Iterator[list[str]]:
    group: list[str] = []
    size = 0
    for name, (param, _) in slots.items():
        if group and size + param[...].nbytes > _FILE_BYTES:
            yield group
            group, size = [], 0
        group.append(name)
        size += param[...].nbytes
    yield group


def _publish(draft: pathlib.Path, folder: pathlib.Path) -> None:
    written = {path.name for path in draft.iterdir()}
    for name in sorted(written):
        (draft / name).replace(folder / name)
    # An earlier checkpoint's single file would win over a new index.
    for path in folder.iterdir():
        if path.name not in written and (path.name in (_SINGLE, _INDEX) or _PART.fullmatch(path.name)):
            path.unlink()


def _drop_tied_head(files: dict[str, Any]) -> None:
    head = files.pop(_HEAD)
    if not np.array_equal(head.get_tensor(_HEAD), files[_EMBEDDING].get_tensor(_EMBEDDING)):
        raise ValueError(f"{_HEAD} differs from {_EMBEDDING}; set tie_word_embeddings to false in {_CONFIG}.")


def _listed_files(index: pathlib.Path) -> list[str]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise ValueError(f"{index} needs a 'weight_map' from tensor names to file names.")
    for name in places.values():
        if pathlib.PurePath(name).name != name:
            raise ValueError(f"{index} names {name!r}; the files must lie beside it.")
    return sorted(set(places.values()))


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
