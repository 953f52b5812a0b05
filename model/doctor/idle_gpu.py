"""Finds out why JAX runs on the CPU although the machine has an NVIDIA GPU.

JAX falls back to the CPU without an error, and gives its reason only to a logger.
"""

import importlib.util
import logging
import logging.handlers
import os
import re
import subprocess
from typing import NamedTuple

import jax

_QUERY = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
_DEVICE_FILE = "/dev/nvidiactl"
# The oldest driver and compute capability for each of our extras, the newest CUDA first.
_EXTRAS = {"cuda": (580, 7.5), "cuda12": (525, 5.2)}


class Card(NamedTuple):
    name: str
    driver: int
    capability: float

    @property
    def extra(self) -> str | None:
        """The extra of the newest CUDA that it can run."""
        runs = (n for n, (d, c) in _EXTRAS.items() if self.driver >= d and self.capability >= c)
        return next(runs, None)


def start_jax() -> list[str]:
    """Starts JAX's backends, and returns what it logged about CUDA meanwhile."""
    logger, records = (
        logging.getLogger("jax._src.xla_bridge"),
        logging.handlers.BufferingHandler(99),
    )
    disabled, level, propagate = logging.root.manager.disable, logger.level, logger.propagate
    logging.disable(logging.NOTSET)
    logger.addHandler(records)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        jax.devices()
    finally:
        logger.removeHandler(records)
        logger.setLevel(level)
        logger.propagate = propagate
        logging.disable(disabled)
    lines = (
        f"{each.getMessage()} {each.exc_info[1] if each.exc_info else ''}"
        for each in records.buffer
    )
    return [" ".join(line.split())[:500] for line in lines if re.search("cuda", line, re.I)]


def chosen_off() -> str | None:
    """Returns the setting by which the user has asked for no GPU, if there is one."""
    if (platforms := jax.config.jax_platforms) and not re.search("cuda|gpu", platforms):
        return f"JAX_PLATFORMS={platforms}"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES={visible}"
    return None


def explain(logged: list[str]) -> str | None:
    """Returns the cause and its remedy, or None if no GPU is idle. `logged` is from `start_jax`."""
    if jax.default_backend() != "cpu":
        return None
    if not (card := _first_card()) and not os.path.exists(_DEVICE_FILE):
        return None
    idle = f"JAX runs on the CPU, and not on this machine's {card.name if card else 'NVIDIA GPU'}."
    if setting := chosen_off():
        return f"{idle} {setting} asks for that."
    if not card:
        remedy = "nvidia-smi does not work, so check the driver."
    elif not card.extra:
        remedy = (
            f"It has driver {card.driver} and compute capability {card.capability}. JAX needs at "
            f"least {' and '.join(map(str, _EXTRAS['cuda12']))}."
        )
    elif not _has_plugin("12") and not (card.extra == "cuda" and _has_plugin("13")):
        remedy = f'Install the CUDA that suits it: pip install ".[{card.extra}]"'
    else:
        remedy = "CUDA is installed. Check that LD_LIBRARY_PATH has the driver, and no other CUDA."
    return "\n".join([f"{idle} {remedy}", *(f"JAX said: {line}" for line in logged)])


def _first_card() -> Card | None:
    try:
        listed = subprocess.run(_QUERY, capture_output=True, text=True, timeout=8).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.match(r"(.+), (\d+)[\d.]*, (\d+\.\d+)", listed)
    return Card(found[1], int(found[2]), float(found[3])) if found else None


def _has_plugin(version: str) -> bool:
    return importlib.util.find_spec(f"jax_cuda{version}_plugin") is not None
