"""The limits on input and on waiting. Nothing is ever cut to meet one."""

from .errors import UserError

MAX_INPUT_TOKENS = 1024
MAX_RECORD_BYTES = 2**20  # Also of one line in a file. A longer one is never read whole.
PATIENCE_SECONDS = 60  # An evaluation job waits this long while no training job holds the workdir.


class TooLongError(UserError):
    pass


def check_length(where: str, what: str, length: int, limit: int, unit: str = "tokens") -> None:
    if length > limit:
        raise TooLongError(
            f"{where}: the {what} has {length} {unit}, over the limit of {limit}. "
            "Input is refused, never cut."
        )
