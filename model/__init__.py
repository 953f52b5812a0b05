"""Backbones, objectives, samplers and weights. Importing this needs JAX alone."""

from .backbone import Abilities, Backbone, Capable
from .checkpoints.loaded import from_pretrained
from .checkpoints.pretrained import Pretrained, pretrained_backbone, pretrained_config
from .lora import LoRA
from .networks.lattice import Lattice
from .networks.recurrence import Recurrence
from .networks.transformer.bidirectional import Bidirectional
from .networks.transformer.block_causal import BlockCausal
from .networks.transformer.config import GemmaConfig
from .networks.transformer.gemma import Gemma
from .networks.transformer.positions import LearnedPositions
from .noise import MaskingNoise, UniformNoise
from .objectives.block_diffusion import BlockDiffusion
from .objectives.denoising import Denoising
from .objectives.elbo import Elbo
from .objectives.masked import MaskedBlocks, MaskedDiffusion
from .objectives.objective import Objective
from .objectives.rollout import Rollout
from .samplers import (
    DDIM,
    Autoregressive,
    CheckedSearch,
    Confidence,
    EntropyBound,
    Margin,
    MostConfident,
    Move,
    Sampler,
    Search,
    Speculative,
    View,
)
from .sharding import Mesh

__all__ = [
    "DDIM",
    "Abilities",
    "Autoregressive",
    "Backbone",
    "Bidirectional",
    "BlockCausal",
    "BlockDiffusion",
    "Capable",
    "CheckedSearch",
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
    "MaskedBlocks",
    "MaskedDiffusion",
    "MaskingNoise",
    "Mesh",
    "MostConfident",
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
    "pretrained_backbone",
    "pretrained_config",
]
