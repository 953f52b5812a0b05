"""JSON files that carry a format version."""

import json
from collections.abc import Callable
from typing import Any

from etils import epath

from ..errors import UserError


def read_versioned[T](
    path: epath.Path,
    latest: int,
    parse: Callable[[int, dict[str, Any]], T],
    remedy: str = "",
    kind: type[UserError] = UserError,
) -> T:
    """`parse(version, other fields)`. A file that it cannot take apart is a `kind` of error."""
    try:
        fields = json.loads(path.read_bytes())
        version = fields.pop("format_version")
        if version in range(1, latest + 1):
            return parse(version, fields)
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise kind(f"{path} is damaged ({error!r}). {remedy}".strip()) from None
    raise UserError(f"{path} has format version {version}; upgrade diffcanvas to read it.")


def read_plain(path: epath.Path) -> Any:
    """Reads a JSON file that has no version of its own."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error!r}).") from None
