"""What a job tells its user."""

import sys

import jax
import tqdm


def say(message: str) -> None:
    """Once, however many processes there are, and above any progress bar."""
    if jax.process_index() == 0:
        tqdm.tqdm.write(message, sys.stderr)
