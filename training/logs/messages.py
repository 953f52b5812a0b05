"""What a job tells its user."""

import jax

from ...common import phases


def say(message: str) -> None:
    """Prints above any progress bar, and only once if there are several processes."""
    if jax.process_index() == 0:
        phases.say(message)
