"""What a job shows of its reinforcement learning, beside the curves."""

import html
import math
from collections.abc import Mapping, Sequence

from ...evaluation import terminal
from ...evaluation.publishing import Outcome
from ...evaluation.scorers.scores import printable
from ...workdir import logs
from ...workdir.folder import Workdir
from ..recipe import Recipe

_SAMPLES = 20  # About so many steps of a run keep a sample.
_COSTS = {"denoising_steps": "steps", "tokens_per_forward": "tokens/forward"}


class SampleLog:
    """Keeps some attempts for TensorBoard and the report. `first` is the job's first step."""

    def __init__(self, recipe: Recipe, workdir: Workdir, first: int) -> None:
        self._recipe, self._workdir = recipe, workdir
        self._rows = [row for row in workdir.attempts() if row["step"] < first]

    def add(self, step: int, sample: logs.Row) -> None:
        last = self._recipe.num_train_steps
        if self._rows and step < min(last, self._rows[-1]["step"] + last // _SAMPLES):
            return
        self._rows.append({"step": step, **sample})
        self._workdir.write_log(logs.ATTEMPTS, self._rows)
        lines = [f"Prompt: {printable(sample['prompt'])}"]
        lines += [f"Reward {x['reward']:g}: {printable(x['answer'])}" for x in sample["attempts"]]
        text = html.escape("\n".join(lines))
        self._recipe.writer.write_texts(step, {"attempts": f"<pre>{text}</pre>"})


def print_before_and_after(
    workdir: Workdir, start: int, step: int, outcomes: Sequence[Outcome], keys: Mapping[str, str]
) -> None:
    """Compares the closing evaluation with that of step `start`, if its settings were the same."""
    before = next((row for row in workdir.held_out() if row["step"] == start), {})
    rows = []
    for each in outcomes:
        if each.sampler and before.get(logs.KEYS, {}).get(each.name) == keys[each.name]:
            headline = next(iter(each.metrics))
            earlier = {name: before.get(f"{each.name}.{name}", math.nan) for name in each.metrics}
            for label, metrics in (("before", earlier), ("after", each.metrics)):
                costs = (f"{metrics[name]:.2f}" for name in _COSTS)
                rows.append(
                    [each.name, label, headline, *terminal.shown(metrics, headline), *costs]
                )
    if rows and start < step:
        terminal.print_table(
            f"Before reinforcement learning, at step {start:,}, and after it, at step {step:,}",
            ["evaluator", "when", "metric", "value", "95% interval", *_COSTS.values()],
            rows,
            labels=3,
        )
