"""Running inside someone else's program, such as a notebook, without changing its settings."""

import contextlib
import logging
from collections.abc import Iterator

from ..common import buckets


@contextlib.contextmanager
def as_a_guest() -> Iterator[None]:
    """Abseil configures the root logger at its first message, unless that has a handler."""
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        with buckets.explaining():
            yield
    finally:
        logging.root.removeHandler(placeholder)
