"""The settings in which runs differ, from their records."""

import functools
from collections.abc import Sequence

from ..runs import UNSET, differing_fields, field_text, field_title
from ..seeds import SeedGroup, hidden_differences
from ..tables import Table

_FIRST = 12  # Any more are folded away.


def differences(groups: Sequence[SeedGroup]) -> tuple[list[Table], list[str]]:
    """Returns the section's tables and its notes."""
    unknown = [x for x in groups if not x.runs[0].record["config"]] if len(groups) > 1 else []
    notes = [f"{group.name} has no record of its settings." for group in unknown]
    if len(groups := [group for group in groups if group not in unknown]) < 2:
        return [], notes
    notes += (hidden := hidden_differences(groups))
    if not (rows := _rows(groups)):
        return [], notes if hidden else [*notes, "The runs were trained with the same settings."]
    caption = ""
    if any(UNSET in row.values() for row in rows):
        caption = "A setting that is not set has its default, or no meaning for that run."
    table = functools.partial(Table, labels=len(groups) + 1, explained=())
    tables = [table("Settings that differ", rows[:_FIRST], caption=caption)]
    if rest := rows[_FIRST:]:
        tables.append(table(f"{len(rest)} more that differ", rest, folded=True))
    return tables, notes


def _rows(groups: Sequence[SeedGroup]) -> list[dict[str, str]]:
    def values(group: SeedGroup, name: str) -> str:
        return ", ".join(dict.fromkeys(field_text(run, name) for run in group.runs))

    rows = (
        ({"Config field": field_title(name)}, {group.name: values(group, name) for group in groups})
        for name in differing_fields([run for group in groups for run in group.runs])
    )
    return [title | cells for title, cells in rows if len(set(cells.values())) > 1]
