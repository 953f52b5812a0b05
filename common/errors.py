"""Errors for mistakes that the user can fix."""

import contextlib
import re
from collections.abc import Iterator

_NO_ROOM = re.compile("No space left on device|Disk quota exceeded|File too large")


class UserError(ValueError):
    """Names a cause and a remedy. Commands print it without a traceback."""


class CheckpointError(UserError):
    """Pretrained weights that are missing, damaged or of a kind that is not supported."""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields an error and then its chain of `__cause__`s."""
    while error is not None:
        yield error
        error = error.__cause__


@contextlib.contextmanager
def explaining_a_full_disk() -> Iterator[None]:
    """Bagz and safetensors raise no `OSError` for a failed write, so its text must tell."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or not (cause := _NO_ROOM.search(str(error))):
            raise
        raise UserError(
            f"A file could not be written: {cause[0]}. Free some disk space, or write to another "
            "disk, and run the same command again."
        ) from None


def first_line(error: BaseException) -> str:
    """Returns the first line of an error's message, without TensorStore's source locations."""
    line = str(error).strip().partition("\n")[0].partition(" [source locations")[0]
    return line[:300] or type(error).__name__
