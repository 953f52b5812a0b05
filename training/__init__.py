"""What surrounds Kauldron's loop: the workdir, checkpoints, resuming and signals."""

from .checkpointer import Checkpointer
from .module import DiffusionModel
from .optimizers import cosine, lora_muon, muon, trapezoid
from .trainer import Trainer

__all__ = ["Checkpointer", "DiffusionModel", "Trainer", "cosine", "lora_muon", "muon", "trapezoid"]
