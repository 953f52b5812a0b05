"""A training job's logs, in JSON Lines. Each has one row for a step."""

import json
from typing import Any

from etils import epath

from ..common.errors import UserError

type Row = dict[str, Any]

CURVES = "training.jsonl"
HELD_OUT = "validation.jsonl"  # Its figures are named `EVALUATOR.METRIC`.
ATTEMPTS = "attempts.jsonl"  # Some answers that reinforcement learning drew.
VALIDATION = "validation"  # The name of the evaluator that gives the validation loss.
KEYS = "keys"  # In a held-out row: for each evaluator, a hash of its examples and settings.


def read_rows(path: epath.Path, *, may_be_torn: bool = False) -> list[Row]:
    """Reads JSON Lines. A missing file has no rows.

    Args:
      may_be_torn: drop a last line that is not JSON, as a crash or an interrupted copy leaves it.
    """
    lines = path.read_bytes().rstrip().splitlines() if path.exists() else []
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            rows.append(json.loads(line))
        except ValueError:
            if not (may_be_torn and number == len(lines)):
                raise UserError(f"{path} is damaged: line {number} is not JSON.") from None
    return rows
