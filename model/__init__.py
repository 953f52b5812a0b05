"""Backbones, objectives, samplers and weights. Importing this needs JAX alone."""

from .backbone import Backbone
from .checkpoints.loaded import from_pretrained
from .checkpoints.pretrained import Pretrained, pretrained_config
from .lora import LoRA
from .networks.lattice import Lattice
from .networks.recurrence import Recurrence
from .networks.transformer.config import GemmaConfig
from .networks.transformer.gemma import Gemma
from .networks.transformer.positions import LearnedPositions
from .noise import MaskingNoise, UniformNoise
from .objectives.block_diffusion import BlockDiffusion
from .objectives.denoising import Denoising
from .objectives.elbo import Elbo
from .objectives.objective import Objective
from .objectives.rollout import Rollout
from .samplers import (
    DDIM,
    Autoregressive,
    Confidence,
    EntropyBound,
    Margin,
    Move,
    Sampler,
    Search,
    Speculative,
    View,
)
from .sharding import Mesh

__all__ = [
    "DDIM",
    "Autoregressive",
    "Backbone",
    "BlockDiffusion",
    "Confidence",
    "Denoising",
    "Elbo",
    "EntropyBound",
    "Gemma",
    "GemmaConfig",
    "Lattice",
    "LearnedPositions",
    "LoRA",
    "Margin",
    "MaskingNoise",
    "Mesh",
    "Move",
    "Objective",
    "Pretrained",
    "Recurrence",
    "Rollout",
    "Sampler",
    "Search",
    "Speculative",
    "UniformNoise",
    "View",
    "from_pretrained",
    "pretrained_config",
]
