"""Backbones, objectives, samplers and weights. Importing this needs JAX and etils alone."""

from .checkpoints.pretrained import Pretrained, from_pretrained, pretrained_config
from .lora import LoRA
from .networks.lattice import Lattice
from .networks.transformer.config import GemmaConfig
from .networks.transformer.gemma import Gemma
from .noise import MaskingNoise, UniformNoise
from .objectives.denoising import Denoising
from .objectives.rollout import Rollout
from .samplers.sampler import DDIM, EntropyBound, Margin
from .samplers.search import Search

__all__ = [
    "DDIM",
    "Denoising",
    "EntropyBound",
    "Gemma",
    "GemmaConfig",
    "Lattice",
    "LoRA",
    "Margin",
    "MaskingNoise",
    "Pretrained",
    "Rollout",
    "Search",
    "UniformNoise",
    "from_pretrained",
    "pretrained_config",
]
