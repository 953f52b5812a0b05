"""The first steps of every command that uses a trained model."""

import argparse

from etils import epath

from ..common.errors import UserError
from ..data.batcher import read_examples
from ..data.source import BagzSource
from ..data.task import Examples, Task, concatenate
from ..evaluation import session
from ..training import Trainer, configuration


def open_run(args: argparse.Namespace) -> Trainer:
    trainer = configuration.resolve(configuration.load_run(args.cfg, args.overrides))
    trainer.check_fit()
    return trainer


def admit(
    trainer: Trainer,
    names: list[str] | None,
    file: str | None,
    *,
    need_answers: bool = True,
) -> list[session.Request]:
    """With no names: every evaluator or, on a user's file, the first."""
    names = names or list(trainer.evals)[: 1 if file else None]
    if not names:
        raise UserError("The config has no evaluators.")
    for name in names:
        if name not in trainer.evals:
            raise UserError(
                f"There is no evaluator {name!r}; there are {', '.join(trainer.evals)}."
            )
    evaluators = [trainer.evals[name] for name in names]
    examples = _read(file, evaluators[0].ds.task, need_answers) if file else None
    return session.admit(evaluators, examples, file)


def _read(file: str, task: Task, need_answers: bool) -> Examples:
    if file.endswith(".bagz") or epath.Path(file).is_dir():
        source = BagzSource(file, "eval")
        return read_examples(source, task, range(len(source)))
    return concatenate(list(task.read(file, need_answers=need_answers)))
