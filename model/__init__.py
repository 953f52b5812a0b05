"""Backbones, objectives, samplers and weights. Importing this needs JAX alone."""

from .backbone import Backbone
from .checkpoints.loaded import from_pretrained
from .checkpoints.pretrained import Pretrained, pretrained_config
from .lora import LoRA
from .networks.lattice import Lattice
from .networks.transformer.config import GemmaConfig
from .networks.transformer.gemma import Gemma
from .noise import MaskingNoise, UniformNoise
from .objectives.denoising import Denoising
from .objectives.objective import Objective
from .objectives.rollout import Rollout
from .samplers import DDIM, EntropyBound, Margin, Move, Sampler, Search, View
from .sharding import Mesh

__all__ = [
    "DDIM",
    "Backbone",
    "Denoising",
    "EntropyBound",
    "Gemma",
    "GemmaConfig",
    "Lattice",
    "LoRA",
    "Margin",
    "MaskingNoise",
    "Mesh",
    "Move",
    "Objective",
    "Pretrained",
    "Rollout",
    "Sampler",
    "Search",
    "UniformNoise",
    "View",
    "from_pretrained",
    "pretrained_config",
]
