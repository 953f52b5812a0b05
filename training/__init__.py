"""What surrounds Kauldron's loop: the workdir, checkpoints, resuming and signals."""

from .checkpointer import Checkpointer
from .module import DiffusionModel
from .number_features import NumberFeatures
from .optimizers import cosine, lora_muon, muon, trapezoid
from .trainer import Trainer

__all__ = [
    "Checkpointer",
    "DiffusionModel",
    "NumberFeatures",
    "Trainer",
    "cosine",
    "lora_muon",
    "muon",
    "trapezoid",
]
