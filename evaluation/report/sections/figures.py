"""The cards, and the tables of what each evaluator found."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence

from ....workdir.results import HARNESS
from ... import trade_off
from ...scorers.scores import figure
from .. import paired, terms
from ..pooled import Pooled, pool
from ..seeds import SeedGroup
from ..sets import ExampleSet, Model
from ..tables import Cell, Table, metric, number, percent, without_intervals

_OVER_SEEDS = "A row of several seeds has their mean ± their standard deviation."

type Row = dict[str, Cell | str]


@dataclasses.dataclass(frozen=True)
class Card:
    """A model's first evaluator. `scores` and `by_level` have the rest of its scorer's metrics."""

    evaluation: Pooled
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


def card(examples: ExampleSet, model: Model) -> Card:
    each = model.leading
    m, cell = each.metrics, each.cell
    # The scorer's come first, and then the engine's.
    _, *scored = itertools.takewhile(lambda x: x != "examples_per_second", without_intervals(m))
    facts = {
        title: cell(terms.SPEEDS[title]) for title in ("Tokens/s", "Examples/s", "Tokens/pass")
    }
    facts |= {
        "Parameters": Cell(number(each.first.result.details["parameters"])),
        "Step": Cell(each.steps),
        "Layout": Cell("with" if m["layout"] else "without"),
    }
    facts |= {terms.title(x): cell(x) for x in ("unfinished", "trained_on") if x in m}
    return Card(
        evaluation=each,
        data=examples.label,
        title=terms.title(each.headline),
        headline=cell(each.headline),
        facts=facts,
        scores={terms.title(x): cell(x) for x in scored if not terms.split_level(x)[1]},
        by_level={terms.title(x): cell(x) for x in scored if terms.split_level(x)[1]},
    )


def tables(examples: ExampleSet) -> list[Table]:
    shown = examples.evaluations
    machines = {machine for each in shown for machine in each.machines}
    changes = {
        each: change
        for model in examples.models
        for each in model.current[1:]
        if (change := paired.change(model.leading, each))
    }
    rows = [_row(each, changes.get(each), name_hardware=len(machines) > 1) for each in shown]
    sentences = []
    if any(each.count == 1 for each in shown):
        sentences.append("Beneath a rate is its 95% interval.")
    if pooled := [each for each in shown if each.count > 1]:
        sentences.append(_OVER_SEEDS)
    if len(machines) == 1:
        sentences.append(f"Speeds are on {min(machines)}.")
    if changes:
        sentences += [
            "A change is in percentage points of right answers, from the run's first evaluator.",
            paired.how_marked(changes.values()),
        ]
    if several := [_over_samples(each) for each in shown if "pass_at_k" in each.metrics]:
        sentences.append(
            "With several samples, the score here is the first's, and speeds are of all."
        )
    found = [Table("Evaluators", rows, 2, " ".join(sentences))]
    if pooled:
        found.append(_each_seed(pooled))
    if several:
        found.append(Table("Over several samples", several, 2))
    return [*found, *_trade_offs(examples), *map(_every_figure, examples.models)]


def _trade_offs(examples: ExampleSet) -> list[Table]:
    """Returns each curve's AUP. All are computed against the same best accuracy."""
    curves = [
        curve
        for model in examples.models
        for curve in trade_off.curves(
            trade_off.Scored(x, x.metrics, x.settings | {"step": x.steps})
            for x in model.evaluations
            if x.headline == examples.models[0].leading.headline
        )
    ]
    if not curves:
        return []
    best = max(trade_off.accuracy(each.metrics) for curve in curves for each in curve)
    rows: list[Row] = []
    for curve in curves:
        first, points = curve[0].key, [each.metrics for each in curve]
        thresholds = sorted((each["threshold"] for each in points), reverse=True)
        rows.append(
            {
                "Run": _run(first, f"step {first.steps}"),
                "Evaluator": Cell(first.label, f"thresholds {', '.join(map(number, thresholds))}"),
                "AUP": number(trade_off.aup(points, best)),
            }
        )
    caption = (
        f"The best accuracy on these curves is {percent(best)}, and each AUP is based on that."
    )
    if any(each.key.count > 1 for curve in curves for each in curve):
        caption += " With several seeds, it is the AUP of their mean curve."
    return [Table("Accuracy under parallelism", rows, 2, caption)]


def _run(each: Pooled, note: str = "") -> Cell:
    return Cell(each.model, note, colour=each.group.colour)


def _seeds(each: Pooled) -> Row:
    return {"Seeds": str(each.count)} if len(each.group.runs) > 1 else {}


def _row(each: Pooled, change: paired.Change | None, *, name_hardware: bool) -> Row:
    cut = each.metrics.get("unfinished")
    where = f"step {each.steps}, {each.hardware}" if name_hardware else f"step {each.steps}"
    row: Row = {
        "Run": _run(each, where),
        "Evaluator": Cell(each.label, f"{number(cut)} unfinished" if cut else ""),
        **_seeds(each),
        terms.title(each.headline): each.cell(each.headline),
    }
    if change:
        row["Change"] = dataclasses.replace(change.cell, note=change.p_text)
    row |= {title: _narrow(each.cell(name)) for title, name in terms.SPEEDS.items()}
    return row | {"Logits": "answer" if each.metrics["answer_tokens_only"] else "all"}


def _narrow(cell: Cell) -> Cell:
    """Puts a spread beneath its mean."""
    mean, _, spread = cell.text.partition(" ± ")
    return Cell(mean, f"± {spread}") if spread else cell


def _each_seed(pooled: Sequence[Pooled]) -> Table:
    rows: list[Row] = [
        {
            "Run": Cell(each.model, f"step {each.step:,}", colour=each.run.colour),
            "Evaluator": own.label,
            "Seed": str(each.run.seed),
            terms.title(each.headline): metric(each.metrics, each.headline),
            **{x: metric(each.metrics, terms.SPEEDS[x]) for x in ("Tokens/pass", "Tokens/s")},
        }
        for own in pooled
        for each in own.members
    ]
    return Table("Each seed", rows, 2, "Beneath a rate is its 95% interval.", folded=True)


def _over_samples(each: Pooled) -> Row:
    names = ("samples", "pass_at_1", "pass_at_k", "majority_accuracy", "distinct_answers")
    figures = {terms.title(name): each.cell(name) for name in names if name in each.metrics}
    return {"Run": _run(each), "Evaluator": each.label, **figures}


def _every_figure(model: Model) -> Table:
    """Lists every metric under its name in `metrics.json`, and every setting."""
    # Numbered, since two evaluations may differ only in something that their labels do not show.
    columns = {f"{i}. {each.label}": each for i, each in enumerate(model.evaluations, 1)}
    rows = collections.defaultdict[str, Row](lambda: dict.fromkeys(columns, ""))
    for column, each in columns.items():
        for name in without_intervals(each.metrics):
            rows[name][column] = each.cell(name)
    for column, each in columns.items():
        for name, value in each.settings.items():
            rows[f"setting: {name}"][column] = value
    return Table(
        f"Every figure and setting: {model.leading.model}",
        [{"Name": name} | row for name, row in rows.items()],
        folded=True,
        explained=[name for name in rows if not name.startswith("setting")],
    )


def other_evaluators(seeded: Sequence[SeedGroup]) -> list[Table]:
    """Returns a table for each evaluator that has no predictions, such as a task of lm-eval."""
    by_title = collections.defaultdict(list)
    for group in seeded:
        pooled = pool(group, (each for run in group.runs for each in run.other_evaluations))
        for each in sorted(pooled, key=lambda each: each.first.step):
            kind = "lm-eval task" if each.first.dataset == HARNESS else "Evaluator"
            by_title[f"{kind} {each.name}"].append(each)

    def row(each: Pooled) -> Row:
        notes = [] if each.first.dataset in (HARNESS, "eval") else [f"on {each.first.dataset}"]
        notes += [f"{name}={value}" for name, value in each.settings.items()]
        figures = {name: each.cell(name, figure) for name in without_intervals(each.metrics)}
        return {"Run": _run(each, ", ".join(notes)), "Step": each.steps, **_seeds(each), **figures}

    return [
        Table(title, list(map(row, own)), caption=_OVER_SEEDS if _has_seeds(own) else "")
        for title, own in by_title.items()
    ]


def _has_seeds(evaluations: Sequence[Pooled]) -> bool:
    return any(each.count > 1 for each in evaluations)
