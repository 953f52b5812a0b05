"""Limits on input size and on waiting. Input over a limit is refused, never truncated."""

import re

from .errors import UserError

MAX_INPUT_TOKENS = 1024
MAX_ANSWER_TOKENS = 2**15  # For `max_tokens`. The engine reserves this much cache for each slot.
RESERVED_ANSWER_TOKENS = 1024  # A long-lived engine has room for at least so long an answer.
DERIVED_ANSWER_TOKENS = 2048  # To train on a longer answer, the user must set the sizes.
MAX_RECORD_BYTES = 2**20  # It also limits a line of a file. A longer line is never read whole.
MAX_SCHEMA_CHARS = 2**16
MAX_JSON_PART = 2**24  # Characters in one item of a JSON text, which may hold many nested rows.
MAX_NESTING = 32  # Levels of lists and objects in a row, the row's own included.
MAX_COLUMNS = 10_000
MAX_TURNS = MAX_INPUT_TOKENS  # Each turn takes at least one token, so more could not fit a prompt.
MAX_EXPANSION = 500  # The largest compression ratio allowed. Real text has 3 to 50.
_ALWAYS_UNPACKED = 2**24
PATIENCE_SECONDS = 60  # An evaluation job waits this long while no training job holds the workdir.


class TooLongError(UserError):
    pass


class TooManyTokensError(TooLongError):
    pass


def too_long(where: str, what: str, length: int, limit: int, unit: str = "tokens") -> TooLongError:
    return (TooManyTokensError if unit.startswith("tokens") else TooLongError)(
        f"{where}: the {what} has {length} {unit}, over the limit of {limit}. "
        "Input is refused, never cut."
    )


def check_length(where: str, what: str, length: int, limit: int, unit: str = "tokens") -> None:
    if length > limit:
        raise too_long(where, what, length, limit, unit)


def check_expansion(path: str, packed: int, unpacked: int) -> None:
    if unpacked > max(_ALWAYS_UNPACKED, MAX_EXPANSION * packed):
        raise TooLongError(
            f"{path} unpacks to over {MAX_EXPANSION} times its size, which is the limit. If it "
            "really holds examples, save it without compression."
        )


def check_text(where: str, text: str) -> None:
    """A Python string can hold half of a surrogate pair, which no tokenizer takes."""
    if found := re.search("[\ud800-\udfff]", text):
        raise UserError(f"{where} has {found[0]!a}, which is only half of a character.")
