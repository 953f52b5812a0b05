"""The trainer, its loop and step, optimizers and logging."""

import importlib
import typing

if typing.TYPE_CHECKING:
    from .checkpointer import Checkpointer
    from .module import DiffusionModel
    from .number_features import NumberFeatures
    from .optimizers import (
        chain,
        cosine,
        drafts_only,
        lora_muon,
        muon,
        skip_zero_gradients,
        trapezoid,
    )
    from .rl.settings import Reinforcement
    from .threshold_search import ThresholdSearch
    from .trainer import Trainer

__all__ = [
    "Checkpointer",
    "DiffusionModel",
    "NumberFeatures",
    "Reinforcement",
    "ThresholdSearch",
    "Trainer",
    "chain",
    "cosine",
    "drafts_only",
    "lora_muon",
    "muon",
    "skip_zero_gradients",
    "trapezoid",
]
_CLASSES = {
    "Checkpointer": "checkpointer",
    "DiffusionModel": "module",
    "NumberFeatures": "number_features",
    "Reinforcement": "rl.settings",
    "ThresholdSearch": "threshold_search",
    "Trainer": "trainer",
}


def __getattr__(name: str) -> typing.Any:
    """Imports each name on first use. Kauldron's trainer takes seconds, which `predict` saves."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_CLASSES.get(name, 'optimizers')}", __name__), name)
