"""What a job tells its user."""

import sys

import jax
import tqdm


def say(message: str) -> None:
    """Prints above any progress bar, and only once if there are several processes."""
    if jax.process_index() == 0:
        tqdm.tqdm.write(message, sys.stderr)
