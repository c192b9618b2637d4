"""Makes the model, the tokenizer and the tokens that a run starts from."""

import argparse

import jax
import numpy as np
import tokenizers
from flax import nnx

import flax_modules as fm
from examples.text import read_text
from examples.tokenizing import encode, new_tokenizer, pretrained_tokenizer


def load(args: argparse.Namespace) -> tuple[fm.Decoder, tokenizers.Tokenizer, np.ndarray]:
    if not tokenizers.__version__.startswith("0."):
        raise ValueError(f"tokenizers {tokenizers.__version__} has another API; install 'tokenizers<1'.")
    text = read_text(args.text)
    options = {"dtype": args.dtype, "remat": args.remat, "tiled_mlp": args.tiled_mlp, "lora_rank": args.lora_rank}
    model = fm.Decoder.from_pretrained(args.model, **options) if args.model else None
    tokenizer = new_tokenizer(text) if model is None else pretrained_tokenizer(model.config.files or {})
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
    size = sum(leaf.size for leaf in jax.tree.leaves(model))
    print(f"Text: {args.text or 'the Python language reference'}, {len(tokens):,} tokens")
    print(f"Model: {size / 1e6:.1f}M parameters, {args.dtype}, on {jax.devices()[0].device_kind} {args.mesh or ''}")
    return model, tokenizer, tokens
