"""Any prompts and responses."""

import dataclasses

from ..task import Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class Text(Task):
    """`Task` as it is, for any file that no other task claims."""

    def recognizes(self, path: str) -> bool:
        return True
