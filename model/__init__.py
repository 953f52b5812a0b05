"""Backbones, objectives, samplers and weights. Importing this needs JAX and etils alone."""

from .gemma import Gemma
from .gemma_config import GemmaConfig
from .lattice import Lattice
from .lora import LoRA
from .noise import MaskingNoise, UniformNoise
from .objective import Denoising
from .pretrained import Pretrained, from_pretrained, pretrained_config
from .rollout import Rollout
from .samplers import DDIM, EntropyBound, Margin
from .search import Search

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
