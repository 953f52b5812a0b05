"""Errors for mistakes that the user can fix."""

from collections.abc import Iterator


class UserError(ValueError):
    """Names a cause and a remedy. Commands print it without a traceback."""


class CheckpointError(UserError):
    """Pretrained weights that are missing, damaged or of a kind that is not supported."""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields an error and then its chain of `__cause__`s."""
    while error is not None:
        yield error
        error = error.__cause__


def first_line(error: BaseException) -> str:
    """Returns the first line of an error's message, without TensorStore's source locations."""
    line = str(error).strip().partition("\n")[0].partition(" [source locations")[0]
    return line[:300] or type(error).__name__
