"""Makes the model, the tokenizer and the data that a run starts from."""

import argparse
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import tokenizers
from flax import nnx

import flax_modules as fm
from examples import packing
from examples.chats import ChatTemplate
from examples.records import Chat, Record, read_records
from examples.text import batch_at, read_text
from examples.tokenizing import END_OF_TEXT, any_of, encode, named_end_token, new_tokenizer, pretrained_tokenizer

_DROPOUT = re.compile("(dropout|pdrop)$")


class Data(NamedTuple):
    tokens: np.ndarray
    """All that the batches are drawn from."""
    batch_at: Callable[[int], dict[str, np.ndarray]]
    """A step's arguments for `Decoder.loss`."""


def load(args: argparse.Namespace) -> tuple[fm.Decoder, tokenizers.Tokenizer, Data]:
    if not tokenizers.__version__.startswith("0."):
        raise ValueError(f"tokenizers {tokenizers.__version__} has another API; install 'tokenizers<1'.")
    # A bad file should stop the run before a model is downloaded.
    records = read_records(args.records) if args.records else []
    text = "" if records else read_text(args.text)
    plain = [record for record in records if isinstance(record, Record)]
    if (has_chats := len(plain) < len(records)) and not args.model:
        raise ValueError(f"{args.records} holds chats, and a new model has no chat template; pass a --model with one.")

    options = {"dtype": args.dtype, "remat": args.remat, "tiled_mlp": args.tiled_mlp, "lora_rank": args.lora_rank}
    options |= {"fp8": args.fp8, "fp8_head": args.fp8_head, "quantize": args.quantize}
    model = fm.Decoder.from_pretrained(args.model, **options) if args.model else None
    if model is None:
        tokenizer, end = new_tokenizer(text or "\n".join(record.text for record in plain)), None
        if records:
            tokenizer.add_special_tokens([END_OF_TEXT])
            end = tokenizer.token_to_id(END_OF_TEXT)
    else:
        if not args.lora_rank and jax.tree.leaves(nnx.state(model, nnx.LoRAParam)):
            fm.merge_lora(model)
            print("The adapter in --model is merged into its weights.")
        if rates := [f"{key}={rate}" for key, rate in model.config.extras.items() if _DROPOUT.search(key) and rate]:
            print(f"--model has {' and '.join(rates)}, but it is trained without dropout.")
        tokenizer = pretrained_tokenizer(model.config.files or {})
        end = end_of_document(model.config, tokenizer) if plain else None
    template = ChatTemplate(model.config) if model is not None and has_chats else None
    data = packed_rows(records, tokenizer, end, args, template) if records else windows(text, tokenizer, args)
    if model is None:
        model = new_model(tokenizer.get_vocab_size(), end, options)

    if (top := (data.tokens[:, 0] if records else data.tokens).max()) >= model.config.vocab_size:
        raise ValueError(f"The tokenizer gives id {top}, but the model has {model.config.vocab_size} tokens.")
    size = f"{sum(leaf.size for leaf in jax.tree.leaves(model)) / 1e6:.1f}M parameters"
    if args.quantize:
        size = f"{sum(leaf.nbytes for leaf in jax.tree.leaves(model)) / 2**20:,.0f} MiB with {args.quantize} matrices"
    print(f"Model: {size}, {args.dtype}, on {jax.devices()[0].device_kind} {args.mesh or ''}")
    return model, tokenizer, data


def new_model(vocab_size: int, end: int | None, options: dict[str, Any]) -> fm.Decoder:
    hidden, heads = (128, 4) if jax.default_backend() == "cpu" else (512, 8)
    config = fm.DecoderConfig(
        vocab_size=vocab_size,
        hidden_size=hidden,
        intermediate_size=3 * hidden,
        num_hidden_layers=2,
        num_attention_heads=heads,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        extras={} if end is None else {"eos_token_id": end},
    )
    return jax.jit(lambda: fm.Decoder(config, rngs=nnx.Rngs(0), **options))()


def windows(text: str, tokenizer: tokenizers.Tokenizer, args: argparse.Namespace) -> Data:
    tokens = encode(tokenizer, text)
    if len(tokens) < args.sequence:
        raise ValueError(f"The text has {len(tokens)} tokens; pass a longer one, or a --sequence below that.")
    print(f"Text: {args.text or 'the Python language reference'}, {len(tokens):,} tokens")
    if args.text and args.text.suffix == ".jsonl":
        print("It is read as plain text, braces and all; pass it as --records to train on its records.")
    return Data(tokens, lambda step: {"ids": batch_at(step, tokens, args.batch, args.sequence)})


def packed_rows(
    records: Sequence[Record | Chat],
    tokenizer: tokenizers.Tokenizer,
    end: int | None,
    args: argparse.Namespace,
    template: ChatTemplate | None = None,
) -> Data:
    def tokenized(record: Record | Chat) -> list[packing.Document]:
        if isinstance(record, Record):
            return [packing.tokenize(record, tokenizer, end)]
        assert template
        return template.documents(record)

    tokenizer.encode_special_tokens = not args.special_tokens
    special = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
    if special and not args.special_tokens:
        spelt, plain = any_of(special), (record for record in records if isinstance(record, Record))
        if first := next(((each.line, match[0]) for each in plain if (match := spelt.search(each.text))), None):
            print(f"Line {first[0]} spells out {first[1]}, which is read as plain text without --special-tokens.")
    documents = packing.documents_of(args.records, records, tokenized, args.sequence)
    packed = packing.pack(documents, args.sequence)

    _, labels, segment_ids = packed.swapaxes(0, 1)
    print(f"Records: {len(records):,} in {args.records}, {(labels != packing.IGNORED).sum():,} tokens to predict")
    print(f"Packed into {len(packed):,} rows of {args.sequence}, {(segment_ids != packing.PADDING).mean():.1%} full")
    if (taken := args.steps * args.batch) < len(packed):
        print(f"Only {taken:,} rows will be trained on; --steps={math.ceil(len(packed) / args.batch)} takes them all.")
    return Data(packed, lambda step: packing.rows_at(step, packed, args.batch))


def end_of_document(config: fm.DecoderConfig, tokenizer: tokenizers.Tokenizer) -> int | None:
    """The tokenizer's word comes first, since `config.json` may list every token that stops generation."""
    name = named_end_token(config.files or {})
    if name and (end := tokenizer.token_to_id(name)) is not None:
        return end
    stops = config.extras.get("eos_token_id")
    if (end := stops[0] if stops and isinstance(stops, list) else stops) in range(config.vocab_size):
        return end
    print("--model names no token that ends a document, so the records get none.")
    return None
