"""What reading and writing Hugging Face's folders needs: JSON files, and the packages of the `hub` extra."""

import importlib
import json
import pathlib
from typing import Any

import numpy as np


def read_json(path: pathlib.Path) -> dict[str, Any]:
    try:
        entries = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}); repair it or fetch it again.") from None
    if not isinstance(entries, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    return entries


def write_json(path: pathlib.Path, entries: dict[str, Any]) -> None:
    text = json.dumps(entries, indent=2, sort_keys=True, ensure_ascii=False, default=_python_value)
    path.write_text(text + "\n", encoding="utf-8")


def _python_value(value: object) -> Any:
    if not isinstance(value, np.generic | np.ndarray):
        raise TypeError(f"{value!r} cannot be written as JSON; pass numbers, strings, lists and dicts.")
    return value.tolist()


def optional_import(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"Checkpoints need {module}; install 'pallas-kernels[hub]'.") from error
