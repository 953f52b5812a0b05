"""Any prompts and responses."""

import dataclasses

from ..pairs import column_names
from ..task import Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class Text(Task):
    """`Task` as it is, for any file with columns of prompts and responses."""

    def recognizes(self, path: str) -> bool:
        return bool(column_names(path))
