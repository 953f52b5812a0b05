"""The first steps of every command that uses a trained run."""

import argparse
import sys
from collections.abc import Sequence

from ..common.errors import UserError
from ..data.tokenizing.admission import Admitted
from ..evaluation.evaluator import Evaluator
from ..evaluation.session import Session
from ..inference.run import Run
from ..inference.source import Source
from . import arguments

_CHOOSE_RECORDS = ("bagz_path", "default_data", "slice_start", "slice_stop", "random_slice")
_ONLY_IN_TRAINING = ("augment", "num_workers")
_ONLY_IN_BATCHES = ("bucket_prompts", "seed", "transforms")  # Samplers read no batches.
_FOR_BATCHES = ("seed", "rng_streams", "train_losses", "train_metrics", "train_summaries")


def open_run(args: argparse.Namespace, source: Source | None = None) -> Run:
    return Run(source or Source(args.cfg, args.overrides), args.step, ema=args.ema)


def admit(
    args: argparse.Namespace,
    run: Run,
    names: list[str] | None,
    file: str | None,
    *,
    just_one: bool = False,
    need_answers: bool = True,
    also_used: Sequence[str] = (),
) -> Session:
    """Chooses the evaluators, warns of flags that they do not use, and admits their input."""
    if not names and args.sampler:
        if len(args.sampler) > 1 and just_one:
            raise UserError("This command takes one --sampler.")
        names = [name for name, each in run.recipe.evals.items() if isinstance(each, Evaluator)]
    evaluators = run.choose(names, must_sample=just_one or file is not None)

    used = [*also_used, "allow_cpu", "eval_ds", *(f"evals.{each.name}" for each in evaluators)]
    unused = [f"eval_ds.{field}" for field in _ONLY_IN_TRAINING + (_CHOOSE_RECORDS if file else ())]
    unused += [f"evals.{each.name}.run" for each in evaluators]
    if all(isinstance(each, Evaluator) for each in evaluators):
        unused += [f"eval_ds.{field}" for field in _ONLY_IN_BATCHES]
    else:
        used += [*_FOR_BATCHES, "checkify_error_categories", "model"]
    if any(getattr(each, "seed", None) == run.recipe.seed for each in evaluators):
        used.append("seed")
    warn_of_unused(args, run, used, unused)
    if args.max_tokens:
        if not any(isinstance(each, Evaluator) for each in evaluators):
            raise UserError("--max_tokens needs an evaluator that samples.")
        evaluators = [
            each.replace(max_tokens=args.max_tokens) if isinstance(each, Evaluator) else each
            for each in evaluators
        ]
    return run.admit(evaluators, file, arguments.reading(args), need_answers=need_answers)


def only_request(session: Session) -> tuple[Evaluator, Admitted]:
    (evaluator,) = session.evaluators
    return evaluator, session.requests[evaluator.name]


def warn_of_unused(
    args: argparse.Namespace, run: Run, used: Sequence[str] = (), unused: Sequence[str] = ()
) -> None:
    if args.step == "best":
        used = [*used, "checkpointer.best_metric_path", "checkpointer.best_mode"]
    for warning in run.source.without_effect(used, unused):
        print(f"Warning: --{warning}", file=sys.stderr)
