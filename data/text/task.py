"""The task for free-form prompts and responses."""

import dataclasses

from ..task import Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class Text(Task):
    """The fallback task. It reads any file that no other task recognises, as plain text."""

    def recognizes(self, path: str) -> bool:
        return True
