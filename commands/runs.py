"""The first steps of every command that uses a trained model."""

import argparse
import sys
from collections.abc import Sequence

from ..common.errors import UserError
from ..common.files import reach
from ..data.batcher import read_examples
from ..data.source import BagzSource
from ..data.task import Examples, Task, concatenate
from ..evaluation.evaluator import Evaluator
from ..evaluation.session import Session
from ..training import Trainer, configuration, preflight, record, settings

_FROM_THE_RECORD = (*configuration.TRAINED_WITH, "tokenizer", "special_tokens")
_CHOOSE_RECORDS = ("bagz_path", "default_data", "slice_start", "slice_stop")
_ONLY_IN_TRAINING = ("augment", "num_workers")
_ONLY_IN_BATCHES = ("bucket_prompts", "seed", "transforms")  # Samplers read no batches.


def open_run(args: argparse.Namespace, *, runs_model: bool = True) -> Trainer:
    trainer = configuration.resolve(configuration.load_run(args.cfg, args.overrides))
    if runs_model:
        preflight.check_devices(trainer)
    trainer = trainer.as_recorded()
    trainer.check_fit()
    return trainer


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
    must_sample = just_one or file is not None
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
    warn_of_unused(args, trainer, used, unused)
    examples = _read(file, evaluators[0].ds.task, need_answers) if file else None
    return Session(evaluators, examples, file)


def warn_of_unused(
    args: argparse.Namespace, trainer: Trainer, used: Sequence[str] = (), unused: Sequence[str] = ()
) -> None:
    """Names each override that reaches no field under `used`, or only those under `unused`.

    It is no error, so that a script can give every command the flags that it trained with.
    """
    run = record.read(trainer.workdir)
    used = [
        *used,
        "workdir",
        "sharding",
        "mesh",
        *(() if run else ("model", "train_ds", "init_transform")),
    ]
    unused = [*unused, *(f"eval_ds.{field}" for field in _FROM_THE_RECORD if run)]
    for field, reached in configuration.effects(args.cfg, args.overrides, run).items():
        if not any(
            settings.is_under(n, used) and not settings.is_under(n, unused) for n in reached
        ):
            print(
                f"Warning: --cfg.{field} has no effect here. This command does not use it, or uses "
                f"what is recorded in {trainer.workdir}.",
                file=sys.stderr,
            )


def _read(file: str, task: Task, need_answers: bool) -> Examples:
    if file.endswith(".bagz") or reach(file).is_dir():
        source = BagzSource(file, "eval")
        return read_examples(source, task, range(len(source)))
    return concatenate(list(task.read(file, need_answers=need_answers)))
