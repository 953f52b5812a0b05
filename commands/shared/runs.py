"""The first steps of every command that uses a trained run."""

import argparse
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ...common.errors import UserError
from ...data.tokenizing.admission import Admitted
from ...evaluation.predictor import Predictor
from ...inference.run import Run, read
from ...inference.source import Source
from ...model.samplers import Confidence
from . import arguments

if TYPE_CHECKING:
    from ...evaluation.session import Session

_CHOOSE_RECORDS = ("bagz_path", "default_data", "slice_start", "slice_stop", "random_slice")
_ONLY_IN_TRAINING = ("augment", "num_workers")
_ONLY_IN_BATCHES = ("bucket_prompts", "seed", "transforms")  # Samplers read no batches.
_FOR_BATCHES = ("seed", "rng_streams", "train_losses", "train_metrics", "train_summaries")


def open_run(args: argparse.Namespace, source: Source | None = None) -> Run:
    return Run(source or Source(args.cfg, args.overrides, args.source), args.step, ema=args.ema)


def one_sampler(args: argparse.Namespace, run: Run) -> Predictor:
    if not args.eval_name and len(args.sampler or ()) > 1:
        raise UserError("This command takes one --sampler.")
    return run.sampling(args.eval_name)


def one_request(
    args: argparse.Namespace, run: Run, file: str | None, *, need_answers: bool = True
) -> tuple[Predictor, Admitted]:
    """Chooses one evaluator that samples, and admits a file or else its dataset."""
    if not file:
        run.check_has_data()
    (chosen,) = with_flags(args, run, [one_sampler(args, run)], file)
    chosen.decoder()  # Refuses a sampler that does not suit the model.
    need_answers = need_answers and not chosen.ds.task.is_raw_text
    examples = read(file, chosen.ds.task, arguments.reading(args), need_answers=need_answers)
    return chosen, chosen.ds.request(examples)


def session(args: argparse.Namespace, run: Run, also_used: Sequence[str]) -> "Session":
    """Chooses the evaluators of `eval`, and admits their input."""
    names, file = args.eval_names, args.examples
    if not names and (args.sampler or args.thresholds):
        names = list(run.parts.evals)
    elif args.thresholds:
        curve = (n for n, x in run.parts.evals.items() if isinstance(x.sampler, Confidence))
        names = list(dict.fromkeys([*names, *curve]))
    names, task = run.choose(names, for_examples=file is not None)
    examples = read(file, task, arguments.reading(args))
    if not args.follow:
        run.step  # noqa: B018  A step that was not saved is refused before the slow import.
    chosen = with_flags(args, run, run.scoring.choose(names), file, also_used)
    return run.scoring.admit(chosen, examples, file)


def with_flags(
    args: argparse.Namespace,
    run: Run,
    evaluators: list[Any],
    file: str | None,
    also_used: Sequence[str] = (),
) -> list[Any]:
    """Warns of the flags that these evaluators do not use, and gives them those for answers."""
    used = [*also_used, "allow_cpu", "eval_ds", *(f"evals.{each.name}" for each in evaluators)]
    unused = [f"eval_ds.{field}" for field in _ONLY_IN_TRAINING + (_CHOOSE_RECORDS if file else ())]
    unused += [f"evals.{each.name}.run" for each in evaluators]
    if all(isinstance(each, Predictor) for each in evaluators):
        unused += [f"eval_ds.{field}" for field in _ONLY_IN_BATCHES]
    else:
        used += [*_FOR_BATCHES, "checkify_error_categories", "model"]
    if any(getattr(each, "seed", None) == run.parts.seed for each in evaluators):
        used.append("seed")
    warn_of_unused(args, run, used, unused)
    if not (changes := arguments.answers(args)):
        return evaluators
    if not any(isinstance(each, Predictor) for each in evaluators):
        raise UserError(f"--{min(changes)} needs an evaluator that samples.")
    return [each.replace(**changes) if isinstance(each, Predictor) else each for each in evaluators]


def warn_of_unused(
    args: argparse.Namespace, run: Run, used: Sequence[str] = (), unused: Sequence[str] = ()
) -> None:
    if args.step == "best":
        used = [*used, "checkpointer.best_metric_path", "checkpointer.best_mode"]
    for warning in run.source.without_effect(used, unused):
        print(f"Warning: --{warning}", file=sys.stderr)
