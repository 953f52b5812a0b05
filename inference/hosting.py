"""Running inside someone else's program, such as a notebook, without changing its settings."""

import contextlib
import logging
import os
from collections.abc import Iterator

from ..common.phases import Phase

# These hide the notes that TensorFlow prints when it is imported.
QUIET = {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0"}


@contextlib.contextmanager
def as_a_guest() -> Iterator[None]:
    """Abseil configures the root logger at its first message, unless that has a handler."""
    from ..common.storage import buckets  # `--help` imports this module, and must be quick.

    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        with buckets.explaining():
            yield
    finally:
        logging.root.removeHandler(placeholder)


@contextlib.contextmanager
def importing_the_trainer() -> Iterator[None]:
    """Names that wait, and keeps TensorFlow quiet during it."""
    added = {} if os.environ.get("DIFFCANVAS_VERBOSE") else QUIET
    added = {name: value for name, value in added.items() if name not in os.environ}
    os.environ.update(added)
    try:
        with Phase("importing Kauldron"):
            yield
    finally:
        for name in added:
            del os.environ[name]
