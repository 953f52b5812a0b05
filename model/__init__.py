"""Backbones, objectives, samplers and weights. Importing this needs JAX and etils alone."""

from .gemma import Gemma
from .gemma_config import GemmaConfig
from .lora import LoRA
from .noise import MaskingNoise, UniformNoise
from .objective import Denoising
from .pretrained import Pretrained, from_pretrained, pretrained_config
from .samplers import DDIM, EntropyBound, Margin

__all__ = [
    "DDIM",
    "Denoising",
    "EntropyBound",
    "Gemma",
    "GemmaConfig",
    "LoRA",
    "Margin",
    "MaskingNoise",
    "Pretrained",
    "UniformNoise",
    "from_pretrained",
    "pretrained_config",
]
