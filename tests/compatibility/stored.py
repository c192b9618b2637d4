"""The models whose files are kept in `release/`, and the calls whose outputs are kept beside them.

As a script it writes that folder, with the checkout on `PYTHONPATH`. It was run at b5d845b, and is not to be run again:
a later release gets a folder of its own.
"""

import pathlib
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy
from flax import nnx

import flax_modules as fm
import pallas_kernels as pk

X = np.sin(np.arange(2 * 3 * 16, dtype=np.float32) ** 2).reshape(2, 3, 16)
IDS = np.arange(14, dtype=np.int32).reshape(2, 7) ** 2 % 19
ADAPTER_IDS = np.array([1, 0], np.int32)

_SIZES = {"vocab_size": 19, "hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_hidden_layers": 1}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_WINDOWS = {"num_hidden_layers": 2, "sliding_window": 3, "layer_types": ("sliding_attention", "full_attention")}
FAMILIES = {
    "llama": {"rope_scaling": {"rope_type": "llama3", **_LLAMA3}, "attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 3, "activation": "gelu_exact", "num_key_value_heads": 1, "pad_token_id": 1},
    "qwen2": {"tie_word_embeddings": True, "rope_scaling": {"rope_type": "linear", "factor": 2.0}, **_WINDOWS},
    "qwen3": {"rope_scaling": _YARN, "rope_theta": 100.0, "head_dim": 6, "rms_norm_eps": 1e-2},
    "gemma2": {
        "activation": "gelu_tanh",
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 5,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 2.0,
        **_WINDOWS,
    },
}


def decoder(family, **options):
    config = fm.DecoderConfig(model_type=family, **_SIZES | FAMILIES[family])
    return fm.Decoder(config, rngs=nnx.Rngs(0), **options)


def layer(kind, *sizes, **options):
    return lambda: kind(*sizes, rngs=nnx.Rngs(0), **options)


def quantised_linear(lora_rank=None, **scales):
    return fm.Nvfp4Linear(fm.Linear(16, 4, lora_rank=lora_rank, rngs=nnx.Rngs(0)), **scales)


def quantised_mlp():
    mlp = fm.MLP(16, 32, activation="relu2", rngs=nnx.Rngs(0))
    mlp.down_proj = fm.Nvfp4Linear(mlp.down_proj, global_scale=200.0)
    return mlp


def stacked_layers():
    return nnx.vmap(lambda rngs: fm.GatedMLP(16, 4, lora_rank=2, rngs=rngs))(nnx.Rngs(0).split(2))


def stacked_adapters():
    mlp = fm.GatedMLP(16, 4, rngs=nnx.Rngs(0))
    a, b = X.reshape(6, 16), X.reshape(24, 4)
    sources = [{"up_proj": fm.LoraWeights(a[:r], b[r : r + 4, :r], 3.0)} for r in (1, 2)]
    fm.stack_lora(mlp, sources)
    return mlp


class StockMLP(nnx.Module):
    def __init__(self, rngs):
        self.gate_proj, self.up_proj = nnx.Linear(16, 4, rngs=rngs), nnx.Linear(16, 4, rngs=rngs)
        self.down_proj = nnx.Linear(4, 16, rngs=rngs)

    def __call__(self, x):
        return self.down_proj(nnx.silu(self.gate_proj(x)) * self.up_proj(x))


def accelerated():
    model = nnx.Sequential(nnx.RMSNorm(16, rngs=nnx.Rngs(0)), StockMLP(nnx.Rngs(0)))
    assert len(fm.accelerate(model, gated_mlps=[StockMLP]).swapped) == 2
    return model


NVFP4_LAYERS = {
    "nvfp4": quantised_linear,
    "nvfp4_calibrated": lambda: quantised_linear(global_scale=900.0, pre_quant_scale=2 + X[0, 0]),
    "nvfp4_mlp": quantised_mlp,
}
LAYERS = {
    "norm": layer(fm.RMSNorm, 16, offset=1.0, casting_mode="gemma"),
    "linear": layer(fm.Linear, 16, 4),
    "linear_bfloat16": layer(fm.Linear, 16, 4, param_dtype=jnp.bfloat16),
    "linear_lora": layer(fm.Linear, 16, 4, lora_rank=2, lora_alpha=5),
    "tiled_linear": layer(fm.TiledLinear, 16, 4, num_shards=2),
    "gated_mlp": layer(fm.GatedMLP, 16, 4, use_bias=True),
    "gated_mlp_lora": layer(fm.GatedMLP, 16, 4, lora_rank=2),
    "mlp_lora": layer(fm.MLP, 16, 4, activation="relu2", lora_rank=2),
    "embedding": layer(fm.Embedding, 19, 5),
    "head_lora": layer(fm.LMHead, 19, 16, lora_rank=2),
    "nvfp4_lora": lambda: quantised_linear(lora_rank=2),
    **NVFP4_LAYERS,
    "stacked_layers": stacked_layers,
    "stacked_adapters": stacked_adapters,
    "accelerated": accelerated,
    **{family: lambda family=family: decoder(family) for family in FAMILIES},
    "llama_lora": lambda: decoder("llama", lora_rank=2),
}
# Saved from a mesh of four devices.
SHARDED_LAYERS = {
    "column": layer(fm.Linear, 16, 4, parallel="column", fsdp_axis="fsdp", lora_rank=2),
    "row": layer(fm.Linear, 16, 4, parallel="row"),
    "split_mlp": layer(fm.GatedMLP, 16, 4, axis="model", fsdp_axis="fsdp"),
    "split_embedding": layer(fm.Embedding, 19, 5, parallel="vocab"),
    "row_head": layer(fm.LMHead, 19, 16, parallel="row"),
}
# Adapter folders: each is for the llama folder, with these (targets, rank, alpha).
ADAPTERS = {
    "everywhere": [(None, 2, 4.0)],
    "mixed": [(["q_proj", "down_proj"], 1, 3.0), (["v_proj", "lm_head"], 3, 2.0)],
}


@jax.jit(static_argnums=0)
def _call(kind, model):
    match kind:
        case "stacked_layers":
            return nnx.vmap(lambda mlp: mlp(X))(model)
        case "stacked_adapters":
            return model(X, adapter_ids=ADAPTER_IDS)
    return model(IDS if isinstance(model, fm.Decoder | fm.Embedding) else X)


def output(model, name=""):
    return np.asarray(_call(name if name.startswith("stacked") else "", model), np.float32)


def quantised_arrays():
    return {order: pk.quantize_nvfp4(X, swizzled=order == "swizzled") for order in ("swizzled", "plain")}


def _trained(model, random):
    """Gives biases, scales and second factors values that show in the output, and leaves the padding zero."""

    def noise(array):
        return array + random.normal(0, 0.3, array.shape).astype(array.dtype)

    if hasattr(model, "export_weights"):
        weights = model.export_weights().items()
        model.load_weights({key: w if "scale" in key or w.dtype == np.uint8 else noise(w) for key, w in weights})
    for path, factor in nnx.to_flat_state(nnx.state(model, nnx.LoRAParam)):
        if path[-1] == "lora_b" and not factor[...].any():
            factor[...] = noise(factor[...]) * (np.arange(factor.shape[-1]) < _SIZES["vocab_size"])
    return model


def _write(folder):
    random, outputs = np.random.default_rng(0), {}
    with ocp.StandardCheckpointer() as checkpointer:
        models = {name: _trained(build(), random) for name, build in LAYERS.items()}
        outputs |= {f"orbax/{name}": output(model, name) for name, model in models.items()}
        checkpointer.save(folder / "orbax/layers", {name: nnx.state(model) for name, model in models.items()})
        with jax.set_mesh(jax.make_mesh((2, 2), ("fsdp", "model"))):
            sharded = {name: _trained(build(), random) for name, build in SHARDED_LAYERS.items()}
            outputs |= {f"orbax/{name}": output(model) for name, model in sharded.items()}
        checkpointer.save(folder / "orbax/sharded", {name: nnx.state(model) for name, model in sharded.items()})
        arrays = quantised_arrays()
        outputs |= {f"orbax/{order}": np.asarray(pk.dequantize_nvfp4(array)) for order, array in arrays.items()}
        checkpointer.save(folder / "orbax/arrays", arrays)
    # Orbax only looks whether these exist, and they name the folder in which they were written.
    for mark in folder.glob("orbax/*/commit_success.txt"):
        mark.write_bytes(b"")

    for family in FAMILIES:
        models[family].save_pretrained(folder / "models" / family)
        outputs[f"models/{family}"] = output(models[family])
    with mock.patch("flax_modules.decoder.checkpoint._FILE_BYTES", 800):
        narrow = fm.Decoder.from_pretrained(folder / "models/llama", param_dtype=jnp.bfloat16)
        narrow.save_pretrained(folder / "models/llama_bfloat16_in_several_files")
    outputs["models/llama_bfloat16_in_several_files"] = output(
        fm.Decoder.from_pretrained(folder / "models/llama_bfloat16_in_several_files")
    )

    for name, groups in ADAPTERS.items():
        model = fm.Decoder.from_pretrained(folder / "models/llama")
        for targets, rank, alpha in groups:
            fm.add_lora(model, rank, alpha=alpha, targets=targets, rngs=nnx.Rngs(1))
        adapters = fm.export_lora(model).items()
        fm.load_lora(model, {key: w._replace(b=random.normal(0, 0.3, w.b.shape)) for key, w in adapters})
        fm.save_lora(model, folder / "adapters" / name)
        outputs[f"adapters/{name}"] = output(model)
    fm.save_lora(models["mlp_lora"], folder / "adapters/mlp")

    (folder / "nvfp4").mkdir()
    for name in NVFP4_LAYERS:
        safetensors.numpy.save_file(models[name].export_weights(), folder / f"nvfp4/{name}.safetensors")
    safetensors.numpy.save_file(
        {key: np.ascontiguousarray(y) for key, y in outputs.items()}, folder / "outputs.safetensors"
    )


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    _write(pathlib.Path(sys.argv[1]).resolve())
