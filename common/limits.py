"""The limits on input. Nothing is ever cut to meet one."""

from .errors import UserError

MAX_INPUT_TOKENS = 1024
MAX_RECORD_BYTES = 2**20  # Also of one line in a file. A longer one is never read whole.


class TooLongError(UserError):
    pass


def check_length(where: str, what: str, length: int, limit: int, unit: str = "tokens") -> None:
    if length > limit:
        raise TooLongError(
            f"{where}: the {what} has {length} {unit}, over the limit of {limit}. "
            "Input is refused, never cut."
        )
