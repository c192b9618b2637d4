"""Reads a text, and draws batches from its tokens.

The default text is the Python language reference, as the standard library ships it in `pydoc_data`. It is copyright the
Python Software Foundation, under the PSF License.
"""

import json
import pathlib
import re
from pydoc_data.topics import topics

import numpy as np

LINE_END = re.compile(r"\r*\n|\r")


def decode(path: pathlib.Path) -> str:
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
    return text


def read_text(path: pathlib.Path | None) -> str:
    if path is None:
        return "\n".join(topics.values())
    # Joining files leaves byte-order marks in the middle too.
    text = LINE_END.sub("\n", decode(path).replace("\ufeff", ""))
    if not text.strip():
        raise ValueError(f"{path} is empty; pass a file with text in it.")
    return text


def batch_at(step: int, tokens: np.ndarray, batch: int, sequence: int) -> np.ndarray:
    """Depends on the step alone, so that a resumed run sees what an unbroken one would."""
    windows = np.lib.stride_tricks.sliding_window_view(tokens, sequence)
    return windows[np.random.default_rng(step).integers(len(windows), size=batch)]
