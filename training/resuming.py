"""Whether a job may go on from a workdir's last checkpoint. Nothing here writes."""

import ast
from collections.abc import Sequence
from typing import Any

from etils import epath
from kauldron import kd

from ..common.errors import UserError
from ..common.trees import by_name, is_under
from ..data.tokenizing.template import Prompt
from . import migrations, settings
from .base import SOURCE
from .record import Record
from .saved import array_shapes, stored_shapes

# Changing these does not change what is learnt. What follows from `aux` is compared where it lands.
_HARMLESS = (
    "allow_cpu",
    "aux",
    "checkpointer",
    "eval_ds",
    "evals",
    "evaluate_at_end",
    "log_metrics_every",
    "log_summaries_every",
    "mesh",
    "microbatches",
    "sharding",
    "stop_after_steps",
    "tracker",
    "train_ds.num_workers",
    "validate_every",
    "validation_examples",
    "warm_start",
    "workdir",
    "xm_job",
)
_SCORING = ("eval_ds", "evals", "microbatches", "validation_examples")
_PROMPT = ("train_ds.prompt_template", "train_ds.system_prompt")
_CAUSES = {
    "params": "the weights of another model",
    "opt_state": "the state of another optimizer",
    "collections": "episodes of another objective, batch size or prompt length",
}
_REMEDY = "Undo the change, or choose a new --cfg.workdir."


def identity_of(trainer: Any) -> dict[str, str]:
    """The settings that give a run's saved weights their meaning."""
    data = {
        "tokenizer": trainer.train_ds.loaded_tokenizer.fingerprint[:16],
        "train_ds.canvas_size": str(trainer.train_ds.canvas_size),
    }
    return _with_absolute_source(trainer.model.identity() | data)


def _with_absolute_source(identity: dict[str, str]) -> dict[str, str]:
    if SOURCE not in identity:
        return identity
    return identity | {SOURCE: repr(settings.absolute(ast.literal_eval(identity[SOURCE])))}


def identity_changes(run: Record, trainer: Any, but: Sequence[str] = ()) -> str:
    """Every field counts, whichever side has it.

    A field that the record lacks was added since, and the run had its default. One that only the
    record has was renamed or removed, and its value would be lost: that needs a migration.
    """
    new = identity_of(trainer)
    added = {name: value for name, value in trainer.model.defaults().items() if name in new}
    old = _with_absolute_source(added | run.identity)
    names = [name for name in settings.differing(old, new) if not is_under(name, but)]
    return settings.describe_changes(old, new, names)


def check_identity(run: Record, trainer: Any) -> None:
    if changed := identity_changes(run, trainer):
        raise UserError(
            f"{trainer.workdir} holds a run of another model or tokenizer:\n{changed}\n{_REMEDY}"
        )


def how_to_branch(workdir: epath.Path) -> str:
    return f"To start a new run from its weights, add --cfg.warm_start={workdir} and a new workdir."


def changed_settings(run: Record, config: dict[str, Any], prompt: Prompt) -> str:
    same_prompt = run.prompt is not None and Prompt(**run.prompt) == prompt
    old, new = by_name(run.config), by_name(config)
    extension = (old["num_train_steps"], new["num_train_steps"])
    names = [
        name
        for name in settings.differing(old, new)
        if not is_under(name, _HARMLESS + _PROMPT * same_prompt)
        and not ("steps" in name and (old.get(name), new.get(name)) == extension)
    ]
    return settings.describe_changes(old, new, names)


def changed_scoring(run: Record, config: dict[str, Any]) -> str:
    """Those that change what evaluators find, and not what is learnt."""
    old, new = by_name(run.config), by_name(config)
    names = [name for name in settings.differing(old, new) if is_under(name, _SCORING)]
    return settings.describe_changes(old, new, names)


def check_state(shapes: kd.train.TrainState, workdir: epath.Path, step: int, changed: str) -> None:
    """The checkpoint must hold exactly the arrays that this job would restore."""
    stored = stored_shapes(workdir, step)
    if migrations.lacks_prompt_lengths(stored):
        shapes = migrations.without_prompt_lengths(shapes)
    parts = {name.partition("/")[0] for name in settings.differing(stored, array_shapes(shapes))}
    if causes := [cause for part, cause in _CAUSES.items() if part in parts]:
        remedy = _REMEDY if "params" in parts else f"{_REMEDY}\n{how_to_branch(workdir)}"
        raise UserError(
            f"Step {step} of {workdir} holds {' and '.join(causes)}, so this job cannot resume "
            f"from it. {remedy}" + f"\nThese settings differ:\n{changed}" * bool(changed)
        )
