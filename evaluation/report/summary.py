"""The table that ends an experiment: a row for each run or group of seeds, set and evaluator."""

import dataclasses
from collections.abc import Sequence

from ..scorers.scores import ends_of, figure
from . import terms
from .pooled import Pooled, pool
from .runs import UNSET, Evaluation, field_text, field_title
from .seeds import MOST_SETTINGS, SeedGroup, differing_settings, hidden_differences
from .sets import group_by_set
from .tables import Table

_SPEEDS = {terms.SPEEDS[title]: title for title in ("Tokens/pass", "Examples/s", "Tokens/s")}
_CAVEATS = ("unfinished", "trained_on", "too_long")  # Counts that qualify a score.

type Value = str | float | None


@dataclasses.dataclass(frozen=True)
class _Line:
    pooled: Pooled
    examples: str

    @property
    def layout(self) -> str:
        if "layout" not in (metrics := self.pooled.metrics):
            return ""
        return "with" if metrics["layout"] else "without"


class Summary:
    """Has each evaluator's latest step, as the page's tables do."""

    def __init__(self, seeded: Sequence[SeedGroup]) -> None:
        self._lines = [_Line(x, own.label) for own in group_by_set(seeded) for x in own.evaluations]
        self._lines += [line for group in seeded for line in _without_predictions(group)]
        self._fields = differing_settings([group.runs[0] for group in seeded])
        self._unscored = [run.name for group in seeded for run in group.runs if not run.results]
        self._seeded = seeded

    def __len__(self) -> int:
        return len(self._lines)

    def records(self) -> list[dict[str, Value]]:
        """Returns the rows for a program: one unrounded value in each column."""
        unscored: list[dict[str, Value]] = [{"run": name, "seeds": 0} for name in self._unscored]
        return [*map(self._record, self._lines), *unscored]

    def table(self) -> Table:
        """Returns the rows for a reader. What all of them share stands in the caption instead."""
        facts = {
            "Examples": [line.examples for line in self._lines],
            "Step": [line.pooled.steps for line in self._lines],
            "Layout": [line.layout for line in self._lines],
            "Hardware": [line.pooled.hardware for line in self._lines],
        }
        shared = {name: each[0] for name, each in facts.items() if len(set(each)) == 1}
        rows, labels = [], 0
        for index, line in enumerate(self._lines):
            each = line.pooled
            row = {"Run": each.model, **self._unnamed_settings(each), "Evaluator": each.label}
            row |= {name: own[index] for name, own in facts.items() if name not in shared}
            labels = len(row)
            score = each.cell(each.headline, figure)
            row["Seeds"] = str(each.count)
            row[terms.title(each.headline)] = (
                f"{score.text} ({score.note})" if score.note else score.text
            )
            row |= {title: each.cell(x).text for x, title in _SPEEDS.items() if x in each.metrics}
            row |= {terms.title(x): each.cell(x).text for x in _CAVEATS if each.metrics.get(x)}
            rows.append(row)
        return Table("Results", rows, labels, self._caption(shared))

    def _unnamed_settings(self, each: Pooled) -> dict[str, str]:
        """A group of seeds is often named by its settings, which then need no columns."""
        run, are_named = each.group.runs[0], all(x.is_named_by_settings for x in self._seeded)
        if are_named or len(self._fields) > MOST_SETTINGS:
            return {}
        return {field_title(name): field_text(run, name) for name in self._fields}

    def _caption(self, shared: dict[str, str]) -> str:
        sentences = [f"{name}: {value}." for name, value in shared.items() if value]
        every = [line.pooled for line in self._lines]
        if any(each.count > 1 for each in every):
            sentences.append("Over seeds, a figure is the mean ± the standard deviation.")
        if any(each.count == 1 and ends_of(each.metrics, each.headline) for each in every):
            sentences.append("In brackets is the 95% interval.")
        if len(self._fields) > MOST_SETTINGS:
            sentences.append(
                f"The runs differ in {len(self._fields)} settings, which the CSV lists."
            )
        sentences += hidden_differences(self._seeded)
        if self._unscored:
            sentences.append(f"No results yet: {', '.join(self._unscored)}.")
        return " ".join(sentences)

    def _record(self, line: _Line) -> dict[str, Value]:
        each, run = line.pooled, line.pooled.group.runs[0]

        def setting(name: str) -> Value:
            value = run.fields.get(name, UNSET)
            return value if type(value) in (int, float) else field_text(run, name)

        steps = {member.step for member in each.members}
        ends = ends_of(each.metrics, each.headline) if each.count == 1 else None
        record: dict[str, Value] = {
            "run": each.model,
            **{f"cfg.{field_title(name)}": setting(name) for name in self._fields},
            "examples": line.examples,
            "evaluator": each.label,
            "step": min(steps) if len(steps) == 1 else each.steps,
            "seeds": each.count,
            "metric": each.headline,
            "score": each.metrics[each.headline],
            "score_sd": each.spread(each.headline),
            **dict(zip(("score_low", "score_high"), ends or (None, None), strict=True)),
        }
        for name in _SPEEDS:
            is_known = name in each.metrics and not each.is_mixed(name)
            record[name] = each.metrics[name] if is_known else None
            record[f"{name}_sd"] = each.spread(name) if is_known else None
        record |= {name: each.metrics.get(name) for name in _CAVEATS}
        folders = "; ".join(str(member.run.folder) for member in each.members)
        return record | {"layout": line.layout, "hardware": each.hardware, "folders": folders}


def _without_predictions(group: SeedGroup) -> list[_Line]:
    """Returns the latest of each evaluator that does not sample, such as a likelihood."""
    every = (each for run in group.runs for each in run.other_evaluations)
    latest = {(x.run, x.name, x.dataset, x.ema, *x.settings.items()): x for x in every}
    return [_Line(each, _source(each.first)) for each in pool(group, latest.values())]


def _source(evaluation: Evaluation) -> str:
    """Such a result has no fingerprint of its examples, so only their place is known."""
    if evaluation.dataset != "eval":
        return evaluation.dataset
    path = evaluation.run.fields.get("eval_ds.bagz_path")
    return f"held out of {path}" if path else "the config's own data"
