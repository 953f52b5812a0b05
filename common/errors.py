"""The errors for a mistake that the user can mend."""

from collections.abc import Iterator


class UserError(ValueError):
    """Names a cause and a remedy. Commands print it without a traceback."""


class CheckpointError(UserError):
    """Pretrained weights that are missing, damaged or of a kind that is not supported."""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error, then the one that it was raised from, and so on."""
    while error is not None:
        yield error
        error = error.__cause__


def first_line(error: BaseException) -> str:
    """Of a library's message, without the locations that TensorStore adds in brackets."""
    line = str(error).strip().partition("\n")[0].partition(" [source locations")[0]
    return line[:300] or type(error).__name__
