"""Writes the trained model as a Hugging Face folder."""

import argparse

import tokenizers

import flax_modules as fm
from examples.tokenizing import TOKENIZER_FILES, tokenizer_files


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
