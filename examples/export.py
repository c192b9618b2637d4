"""Writes the trained model as a Hugging Face folder."""

import argparse
import json

import tokenizers

import flax_modules as fm
from examples.tokenizing import END_OF_TEXT


def export(model: fm.Decoder, tokenizer: tokenizers.Tokenizer, args: argparse.Namespace) -> None:
    if args.lora_rank:
        if args.model:
            fm.save_lora(model, args.export / "adapter", base_model=args.model)
            print(f"Wrote the adapters to {args.export / 'adapter'}")
        fm.merge_lora(model)
    # Otherwise transformers guesses the tokenizer's class from the model's family.
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    if not args.model and "eos_token_id" in model.config.extras:
        settings["eos_token"] = END_OF_TEXT
    files = {"tokenizer_config.json": f"{json.dumps(settings)}\n".encode()}
    files |= (model.config.files or {}) if args.model else {"tokenizer.json": tokenizer.to_str().encode()}
    # In one call, so that no kill leaves these weights beside an earlier export's tokenizer.
    model.save_pretrained(args.export, files=files)
    print(f"Wrote the model and its tokenizer to {args.export}")
