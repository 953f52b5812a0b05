"""The settings in which runs differ, from their records."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ....common.trees import by_name, is_under
from ..runs import Run
from ..tables import Table

_FIRST = 12  # Any more are folded away.
_UNSET = "not set"
_WEIGHTIEST = ("aux", "schedules", "seed", "num_train_steps", "warm_start", "model", "optimizer")


def differences(runs: Sequence[Run]) -> tuple[list[Table], list[str]]:
    """Returns the section's tables and its notes."""
    unknown = [run for run in runs if not run.record["config"]] if len(runs) > 1 else []
    notes = [f"{run.name} has no record of its settings." for run in unknown]
    if len(runs := [run for run in runs if run not in unknown]) < 2:
        return [], notes
    if not (rows := _rows(runs)):
        return [], [*notes, "The runs were trained with the same settings."]
    caption = ""
    if any(_UNSET in row.values() for row in rows):
        caption = "A setting that is not set has its default, or no meaning for that run."
    table = functools.partial(Table, labels=len(runs) + 1, explained=())
    tables = [table("Settings that differ", rows[:_FIRST], caption=caption)]
    if rest := rows[_FIRST:]:
        tables.append(table(f"{len(rest)} more that differ", rest, folded=True))
    return tables, notes


def _rows(runs: Sequence[Run]) -> list[dict[str, str]]:
    values = {
        run: by_name(run.record["config"] | {"versions": run.record["versions"]}) for run in runs
    }
    copies = {run: list(_copies(run.record)) for run in runs}
    rows = []
    for name in sorted(dict.fromkeys(name for own in values.values() for name in own), key=_rank):
        each = [own.get(name, _UNSET) for own in values.values()]
        repeats = all(is_under(name, copies[run]) for run in runs if name in values[run])
        if name != "workdir" and not repeats and any(value != each[0] for value in each):
            field = name.removesuffix(".__qualname__").removesuffix(".__const__")
            written = {run.name: _written(value) for run, value in zip(runs, each, strict=True)}
            rows.append({"Config field": field} | written)
    return rows


def _rank(name: str) -> int:
    return next(
        (i for i, field in enumerate(_WEIGHTIEST) if is_under(name, [field])), len(_WEIGHTIEST)
    )


def _copies(record: Mapping[str, Any]) -> Iterator[str]:
    """Yields the fields that only follow another, or that hold an object for the second time."""
    for followers in record["links"].values():
        yield from followers
    seen = set()

    def visit(node: dict[str, Any], path: str) -> Iterator[str]:
        for key, child in node.items():
            if not isinstance(child, dict):
                continue
            if (identity := child.get("__id__", path + key)) in seen:
                yield path + key
            else:
                seen.add(identity)
                yield from visit(child, f"{path}{key}.")

    yield from visit(record["config"], "")


def _written(value: object) -> str:
    return value if value and isinstance(value, str) else json.dumps(value, ensure_ascii=False)
