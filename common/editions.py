"""Which edition of its recipe a bundled config gives.

A recipe may change its model between releases. A run must go on as it began, so its config is then
built for the edition that the run recorded, even where a user's config starts from the bundled one.
"""

import contextlib
import contextvars
from collections.abc import Iterator

_recorded = contextvars.ContextVar[int | None]("edition", default=None)


def recorded() -> int | None:
    """That of the run whose config is being built. None asks for the latest."""
    return _recorded.get()


@contextlib.contextmanager
def as_recorded(edition: int | None) -> Iterator[None]:
    token = _recorded.set(edition)
    try:
        yield
    finally:
        _recorded.reset(token)
