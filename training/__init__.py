"""The trainer, its loop and step, optimizers and logging."""

from .checkpointer import Checkpointer
from .module import DiffusionModel
from .number_features import NumberFeatures
from .optimizers import chain, cosine, lora_muon, muon, trapezoid
from .trainer import Trainer

__all__ = [
    "Checkpointer",
    "DiffusionModel",
    "NumberFeatures",
    "Trainer",
    "chain",
    "cosine",
    "lora_muon",
    "muon",
    "trapezoid",
]
