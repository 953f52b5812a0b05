"""The first steps of every command that uses a trained model."""

import argparse
import sys
from collections.abc import Sequence

from ..common.errors import UserError
from ..data import registry
from ..data.importing import user_input
from ..evaluation.evaluator import Evaluator
from ..evaluation.session import Session
from ..training import Trainer, configuration
from ..training.unused import complaints

_CHOOSE_RECORDS = ("bagz_path", "default_data", "slice_start", "slice_stop")
_ONLY_IN_TRAINING = ("augment", "num_workers")
_ONLY_IN_BATCHES = ("bucket_prompts", "seed", "transforms")  # Samplers read no batches.


def open_run(args: argparse.Namespace, *, runs_model: bool = True) -> Trainer:
    return configuration.open_run(args.cfg, args.overrides, runs_model=runs_model)


def admit(
    args: argparse.Namespace,
    trainer: Trainer,
    names: list[str] | None,
    file: str | None,
    *,
    just_one: bool = False,
    need_answers: bool = True,
) -> Session:
    """With no names: all evaluators or, for `just_one` or a file, the first that samples."""
    sampling = [name for name, e in trainer.evals.items() if isinstance(e, Evaluator)]
    if len(sampling) > 1 and trainer.evals[sampling[0]].optional:  # type: ignore[attr-defined]
        set_up = {field.split(".")[1] for field in args.overrides if field.startswith("evals.")}
        if sampling[1] in set_up and sampling[0] not in set_up:
            sampling.append(sampling.pop(0))
    must_sample = just_one or file is not None
    if not names and getattr(args, "sampler", None):
        if len(sampling) > 1 and (just_one or not need_answers):
            raise UserError("This command takes one --sampler.")
        names = sampling
    if not (names := names or (sampling[:1] if must_sample else list(trainer.evals))):
        raise UserError(f"The config has no evaluators{' that sample' * bool(trainer.evals)}.")
    evaluators = trainer.evaluators(names)
    if must_sample and (others := [name for name in names if name not in sampling]):
        raise UserError(f"{others[0]} samples no answers. Choose among: {', '.join(sampling)}.")

    used = ["allow_cpu", "eval_ds", *(f"evals.{name}" for name in names)]
    unused = [f"eval_ds.{field}" for field in _ONLY_IN_TRAINING + _CHOOSE_RECORDS * bool(file)]
    unused += [f"evals.{name}.run" for name in names]
    if set(names) - set(sampling):
        used += ["seed", "rng_streams", "train_losses", "train_metrics", "train_summaries"]
        used += ["checkify_error_categories"]
    else:
        unused += [f"eval_ds.{field}" for field in _ONLY_IN_BATCHES]
    if any(getattr(evaluator, "seed", None) == trainer.seed for evaluator in evaluators):
        used += ["seed"]
    if getattr(args, "follow", False):
        used += ["num_train_steps"]
    if hasattr(args, "follow"):
        used += ["tracker"]
    warn_of_unused(args, trainer, used, unused)
    columns = args.prompt_column, args.response_column
    if any(columns) and (not file or user_input.is_dataset(file)):
        raise UserError("--prompt_column and --response_column need a file of examples to read.")
    if not file:
        return Session(evaluators)
    task = registry.with_columns(evaluators[0].ds.task, *columns)
    return Session(evaluators, user_input.read(file, task, need_answers), file)


def warn_of_unused(
    args: argparse.Namespace, trainer: Trainer, used: Sequence[str] = (), unused: Sequence[str] = ()
) -> None:
    if getattr(args, "step", None) == "best":
        used = [*used, "checkpointer.best_metric_path", "checkpointer.best_mode"]
    for complaint in complaints(args.cfg, args.overrides, trainer.workdir, used, unused):
        print(f"Warning: --{complaint}", file=sys.stderr)
