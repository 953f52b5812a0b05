"""The cards, and the tables of what each evaluator found."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence

from ....workdir.results import HARNESS, with_ema
from ... import trade_off
from ...scorers.scores import figure
from .. import paired, terms
from ..runs import Evaluation, Run
from ..sets import ExampleSet, Group
from ..tables import Cell, Table, metric, number, percent, without_intervals


@dataclasses.dataclass(frozen=True)
class Card:
    """A group's first evaluator. `scores` and `by_level` have the rest of its scorer's metrics."""

    evaluation: Evaluation
    data: str
    title: str
    headline: Cell
    facts: dict[str, Cell]
    scores: dict[str, Cell]
    by_level: dict[str, Cell]

    @property
    def headings(self) -> list[str]:
        return [self.title, *self.facts, *self.scores]

    @property
    def levels(self) -> list[str]:
        return [title.rpartition(", ")[2] for title in self.by_level]


def card(examples: ExampleSet, group: Group) -> Card:
    first = group.first
    m, details = first.metrics, first.result.details
    # The scorer's come first, and then the engine's.
    _, *scored = itertools.takewhile(lambda x: x != "examples_per_second", without_intervals(m))
    facts = {
        "Tokens/s": Cell(number(m["output_tokens_per_second"])),
        "Examples/s": Cell(number(m["examples_per_second"])),
        "Tokens/pass": Cell(number(m["tokens_per_forward"])),
        "Parameters": Cell(number(details["parameters"])),
        "Step": Cell(number(first.step)),
        "Layout": Cell("with" if m["layout"] else "without"),
    }
    facts |= {terms.title(x): Cell(number(m[x])) for x in ("unfinished", "trained_on") if x in m}
    return Card(
        evaluation=first,
        data=examples.label,
        title=terms.title(first.headline),
        headline=metric(m, first.headline),
        facts=facts,
        scores={terms.title(x): metric(m, x) for x in scored if not terms.split_level(x)[1]},
        by_level={terms.title(x): metric(m, x) for x in scored if terms.split_level(x)[1]},
    )


def tables(examples: ExampleSet) -> list[Table]:
    shown = [(each, group.first) for group in examples.groups for each in group.evaluations]
    machines = {each.result.details["hardware"] for each, _ in shown}
    rows = [_row(each, first, name_hardware=len(machines) > 1) for each, first in shown]
    caption = "Beneath each rate is its 95% interval."
    if len(machines) == 1:
        caption += f" Speeds are on {min(machines)}."
    if any("Change" in row for row in rows):
        caption += " A change is in percentage points of right answers, from the run's first "
        caption += f"evaluator. {paired.HOW_MARKED}"
    several = [_over_samples(each) for each, _ in shown if "pass_at_k" in each.metrics]
    if several:
        caption += " With several samples, the score here is the first's, and speeds are of all."
    found = [Table("Evaluators", rows, 2, caption)]
    if several:
        found.append(Table("Over several samples", several, 2))
    return [*found, *_trade_offs(examples), *map(_every_figure, examples.groups)]


def _trade_offs(examples: ExampleSet) -> list[Table]:
    """Returns each curve's AUP. All are computed against the same best accuracy."""
    curves = [
        curve
        for group in examples.groups
        for curve in trade_off.curves(
            trade_off.Scored(x, x.metrics, x.settings | {"step": str(x.step)})
            for x in group.evaluations
            if x.headline == examples.groups[0].first.headline
        )
    ]
    if not curves:
        return []
    best = max(trade_off.accuracy(each.metrics) for curve in curves for each in curve)
    rows: list[dict[str, Cell | str]] = []
    for curve in curves:
        first, points = curve[0].key, [each.metrics for each in curve]
        thresholds = sorted((each["threshold"] for each in points), reverse=True)
        rows.append(
            {
                "Run": Cell(first.model, f"step {first.step:,}", colour=first.run.colour),
                "Evaluator": Cell(first.label, f"thresholds {', '.join(map(number, thresholds))}"),
                "AUP": number(trade_off.aup(points, best)),
            }
        )
    caption = (
        f"The best accuracy on these curves is {percent(best)}, and each AUP is based on that."
    )
    return [Table("Accuracy under parallelism", rows, 2, caption)]


def _row(each: Evaluation, first: Evaluation, *, name_hardware: bool) -> dict[str, Cell | str]:
    m, details = each.metrics, each.result.details
    cut = m.get("unfinished")
    pairs = None if each is first else paired.pair(first, each)
    where = f"step {each.step:,}, {details['hardware']}" if name_hardware else f"step {each.step:,}"
    row: dict[str, Cell | str] = {
        "Run": Cell(each.model, where, colour=each.run.colour),
        "Evaluator": Cell(each.label, f"{cut:,} unfinished" if cut else ""),
        terms.title(each.headline): metric(m, each.headline),
    }
    if pairs:
        row["Change"] = dataclasses.replace(pairs.change, note=pairs.p_text)
    return row | {
        "Passes": number(m["denoising_steps"]),
        "Tokens/pass": number(m["tokens_per_forward"]),
        "Examples/s": number(m["examples_per_second"]),
        "Tokens/s": number(m["output_tokens_per_second"]),
        "Latency p50 (ms)": number(m["latency_p50_ms"]),
        "Latency p99 (ms)": number(m["latency_p99_ms"]),
        "Logits": "answer" if m["answer_tokens_only"] else "all",
    }


def _over_samples(each: Evaluation) -> dict[str, Cell | str]:
    names = ("samples", "pass_at_1", "pass_at_k", "majority_accuracy", "distinct_answers")
    figures = {
        terms.title(name): metric(each.metrics, name) for name in names if name in each.metrics
    }
    return {"Run": Cell(each.model, colour=each.run.colour), "Evaluator": each.label, **figures}


def _every_figure(group: Group) -> Table:
    """Lists every metric under its name in `metrics.json`, and every setting."""
    # Numbered, since two evaluations may differ only in something that their labels do not show.
    columns = {f"{i}. {each.label}": each for i, each in enumerate(group.evaluations, 1)}
    rows = collections.defaultdict[str, dict[str, Cell | str]](lambda: dict.fromkeys(columns, ""))
    for column, each in columns.items():
        for name in without_intervals(each.metrics):
            rows[name][column] = metric(each.metrics, name)
    for column, each in columns.items():
        for name, value in each.settings.items():
            rows[f"setting: {name}"][column] = value
    return Table(
        f"Every figure and setting: {group.first.model}",
        [{"Name": name} | row for name, row in rows.items()],
        folded=True,
        explained=[name for name in rows if not name.startswith("setting")],
    )


def other_evaluators(runs: Sequence[Run]) -> list[Table]:
    """Returns a table for each evaluator that has no predictions, such as a task of lm-eval."""
    rows = collections.defaultdict[str, list[dict[str, Cell | str]]](list)
    for run in runs:
        for result in run.results:
            model, data = with_ema(run.name, result.details["ema"]), result.details["dataset"]
            kind = "lm-eval task" if data == HARNESS else "Evaluator"
            for name, m in result.metrics.items():
                if m and name not in result.sampled:
                    file = "" if data in (HARNESS, "eval") else f"on {data}"
                    note = ", ".join(filter(None, (file, result.settings(name))))
                    row: dict[str, Cell | str] = {"Run": Cell(model, note, colour=run.colour)}
                    row["Step"] = number(result.step)
                    rows[f"{kind} {name}"].append(row | {key: figure(x) for key, x in m.items()})
    return [Table(title, each) for title, each in rows.items()]
