"""Flax NNX layers on the ops of `pallas_kernels`, for one device or a mesh of them."""

from flax_modules.acceleration.swap import AccelerationReport, accelerate
from flax_modules.checkpoints.expert_tensors import FusedExperts, InterleavedExperts, SeparateExperts
from flax_modules.checkpoints.packed_tensors import PackedProjections
from flax_modules.checkpoints.publish import dry_run
from flax_modules.checkpoints.tensors import LoraWeights
from flax_modules.checkpoints.translations import Renamed
from flax_modules.decoder import Decoder, DecoderConfig
from flax_modules.decoder.blocks import Carry, DecoderBlock, PostNorm, PreNorm, Sandwich, Stem
from flax_modules.decoder.family import Family, register_family
from flax_modules.decoder.rope import RopeSpec
from flax_modules.decoder.spec import BlockSpec, DecoderSpec, ExpertsSpec, MLPSpec
from flax_modules.layers.attention_fn import AttentionFn, SegmentMask
from flax_modules.layers.casting import cast_kernels
from flax_modules.layers.experts.balancing import balance_experts
from flax_modules.layers.experts.layer import MixtureOfExperts
from flax_modules.layers.experts.routers import Sigmoid, Softmax
from flax_modules.layers.linear import Linear, TiledLinear
from flax_modules.layers.mixers.attention import Attention, AttentionSpec
from flax_modules.layers.mixers.delta_net import DeltaNetSpec, GatedDeltaNet
from flax_modules.layers.mixers.latent import LatentAttention, LatentSpec
from flax_modules.layers.mixers.mixer import Context, Mixer
from flax_modules.layers.mlp import MLP, GatedMLP
from flax_modules.layers.norm import NormSpec, RMSNorm
from flax_modules.layers.nvfp4 import Nvfp4Linear
from flax_modules.layers.options import LayerOptions
from flax_modules.layers.parameters import Layer
from flax_modules.layers.vocabulary.layers import Embedding, LMHead
from flax_modules.lora.manage import add_lora, export_lora, load_lora, merge_lora, remove_lora, save_lora, stack_lora
from pallas_kernels.internal import RouterStatistics

__all__ = [
    "MLP",
    "AccelerationReport",
    "Attention",
    "AttentionFn",
    "AttentionSpec",
    "BlockSpec",
    "Carry",
    "Context",
    "Decoder",
    "DecoderBlock",
    "DecoderConfig",
    "DecoderSpec",
    "DeltaNetSpec",
    "Embedding",
    "ExpertsSpec",
    "Family",
    "FusedExperts",
    "GatedDeltaNet",
    "GatedMLP",
    "InterleavedExperts",
    "LMHead",
    "LatentAttention",
    "LatentSpec",
    "Layer",
    "LayerOptions",
    "Linear",
    "LoraWeights",
    "MLPSpec",
    "Mixer",
    "MixtureOfExperts",
    "NormSpec",
    "Nvfp4Linear",
    "PackedProjections",
    "PostNorm",
    "PreNorm",
    "RMSNorm",
    "Renamed",
    "RopeSpec",
    "RouterStatistics",
    "Sandwich",
    "SegmentMask",
    "SeparateExperts",
    "Sigmoid",
    "Softmax",
    "Stem",
    "TiledLinear",
    "accelerate",
    "add_lora",
    "balance_experts",
    "cast_kernels",
    "dry_run",
    "export_lora",
    "load_lora",
    "merge_lora",
    "register_family",
    "remove_lora",
    "save_lora",
    "stack_lora",
]
