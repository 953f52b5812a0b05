"""Whether a job may go on from a workdir's last checkpoint. Nothing here writes."""

import ast
from typing import Any

from etils import epath
from kauldron import kd

from ..common.errors import UserError
from ..data.tokenizing.template import Prompt
from . import migrations, settings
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
    "train_ds.num_workers",
    "workdir",
    "xm_job",
)
_PROMPT = ("train_ds.prompt_template", "train_ds.system_prompt")
_SOURCE = "model.pretrained.source"
_CAUSES = {
    "params": "the weights of another model",
    "opt_state": "the state of another optimizer",
    "collections": "episodes of another objective, batch size or prompt length",
}
_REMEDY = "Undo the change, or choose a new --cfg.workdir."


def with_absolute_source(identity: dict[str, str]) -> dict[str, str]:
    if _SOURCE not in identity:
        return identity
    return identity | {_SOURCE: repr(settings.absolute(ast.literal_eval(identity[_SOURCE])))}


def check_identity(
    run: Record, identity: dict[str, str], defaults: dict[str, str], workdir: epath.Path
) -> None:
    """Every field counts, whichever side has it.

    A field that the record lacks was added since, and the run had its default. One that only the
    record has was renamed or removed, and its value would be lost: that needs a migration.
    """
    added = {name: value for name, value in defaults.items() if name in identity}
    old, new = with_absolute_source(added | run.identity), with_absolute_source(identity)
    if changed := settings.describe_changes(old, new, settings.differing(old, new)):
        raise UserError(
            f"{workdir} holds a run of another model or tokenizer:\n{changed}\n{_REMEDY}"
        )


def changed_settings(run: Record, config: dict[str, Any], prompt: Prompt) -> str:
    same_prompt = run.prompt is not None and Prompt(**run.prompt) == prompt
    old, new = settings.by_name(run.config), settings.by_name(config)
    extension = (old["num_train_steps"], new["num_train_steps"])
    names = [
        name
        for name in settings.differing(old, new)
        if not settings.is_under(name, _HARMLESS + _PROMPT * same_prompt)
        and not ("steps" in name and (old.get(name), new.get(name)) == extension)
    ]
    return settings.describe_changes(old, new, names)


def check_state(shapes: kd.train.TrainState, workdir: epath.Path, step: int, changed: str) -> None:
    """The checkpoint must hold exactly the arrays that this job would restore."""
    stored = stored_shapes(workdir, step)
    if migrations.lacks_prompt_lengths(stored):
        shapes = migrations.without_prompt_lengths(shapes)
    parts = {name.partition("/")[0] for name in settings.differing(stored, array_shapes(shapes))}
    if causes := [cause for part, cause in _CAUSES.items() if part in parts]:
        raise UserError(
            f"Step {step} of {workdir} holds {' and '.join(causes)}, so this job cannot resume "
            f"from it. {_REMEDY}" + f" These settings differ:\n{changed}" * bool(changed)
        )
