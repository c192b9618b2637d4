"""Learns a tokenizer or reads a checkpoint's, and turns text into ids."""

import json
import pathlib
import re

import huggingface_hub
import numpy as np
import tokenizers

TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
]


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


def named_end_token(name: str) -> str | None:
    """The token with which a checkpoint's tokenizer ends a document, if its files name one."""
    files = tokenizer_files(name)
    for file in ("tokenizer_config.json", "special_tokens_map.json"):
        try:
            if token := json.loads(files.get(file, b"{}")).get("eos_token"):
                return token if isinstance(token, str) else token["content"]
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"The {file} of --model={name} is damaged: {error!r}") from None
    return None


def encode(tokenizer: tokenizers.Tokenizer, text: str) -> np.ndarray:
    # In pieces of whole lines, because the tokenizer needs some hundred bytes for each character that it holds.
    pieces = (match[0] for match in re.finditer(r"(?s).{1,1000000}[^\n]*\n?", text))
    tokenizer.encode_special_tokens = True  # "<|endoftext|>" in the text is only text
    encodings = (tokenizer.encode(piece, add_special_tokens=False) for piece in pieces)
    return np.concatenate([np.array(encoding.ids, np.int32) for encoding in encodings])
