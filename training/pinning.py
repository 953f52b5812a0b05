"""What a run keeps from its first job, whatever its tokenizer, config or the Hub say by now.

Each function gives the trainer with that put back, or the same trainer if nothing would change.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from kauldron import konfig

from ..common.errors import UserError
from ..common.hub import at_revision
from ..data.batching.pipeline import CanvasDataset
from ..data.tokenizing.template import Prompt
from . import settings
from .record import Record
from .wiring import datasets_of


def edition(trainer: Any, run: Record) -> Any:
    """For a config that was built without regard to its workdir, as `kauldron.main` builds it."""
    if run.edition >= trainer.edition:
        return trainer
    recorded = settings.from_json(run.config).model
    model = konfig.resolve(recorded)
    if type(model.backbone) is not type(trainer.model.backbone):
        return trainer  # Another config's run, which its identity refuses.
    cfg = settings.from_json(settings.to_json(trainer.raw_cfg))
    cfg.model, cfg.edition = recorded, run.edition
    return trainer.replace(model=model, edition=run.edition, raw_cfg=cfg)


def inherited(trainer: Any, run: Record, *, own_tokens: bool = True) -> Any:
    """What goes with a run's weights. With `own_tokens`, a config's special tokens hold."""
    pinned = revision(trainer, run)
    if own_tokens and trainer.train_ds.special_tokens:
        return pinned
    return special_tokens(pinned, run.special_tokens)


def revision(trainer: Any, run: Record) -> Any:
    model, commit = trainer.model, run.revision
    if not commit or not (latest := model.pretrained) or latest.commit:
        return trainer
    if run.identity.get("model.pretrained.source") != repr(latest.source):
        return trainer  # Another checkpoint, which the run's identity refuses.
    pinned, backbone = dataclasses.replace(latest, commit=commit), model.backbone
    if getattr(backbone, "config", None) == latest.config != pinned.config:
        backbone = dataclasses.replace(backbone, config=pinned.config)

    def pin(ds: CanvasDataset) -> CanvasDataset:
        own = ds.tokenizer == latest.source
        return dataclasses.replace(ds, tokenizer=at_revision(latest.source, commit)) if own else ds

    return _with_datasets(trainer, pin, model=model.clone(pretrained=pinned, backbone=backbone))


def special_tokens(trainer: Any, tokens: Mapping[str, Any]) -> Any:
    tokenizer = trainer.train_ds.loaded_tokenizer
    try:
        same = tokenizer.with_special(tokens).special_ids == tokenizer.special_ids
    except UserError:  # Another vocabulary altogether, which the run's identity refuses.
        return trainer
    datasets = [trainer.train_ds, *datasets_of(trainer.evals.values())]
    if same and not any(ds.special_tokens for ds in datasets):
        return trainer
    return _with_datasets(trainer, lambda ds: dataclasses.replace(ds, special_tokens=tokens))


def prompt(trainer: Any, recorded: Mapping[str, Any] | None) -> Any:
    """In place of a chat template's. A config that spells its prompt out gets that one."""
    if not recorded or trainer.train_ds.prompt_template:
        return trainer

    def pin(ds: CanvasDataset) -> CanvasDataset:
        if ds.prompt_template or ds.system_prompt != trainer.train_ds.system_prompt:
            return ds
        return dataclasses.replace(ds, prompt_template=Prompt(**recorded), system_prompt="")

    return _with_datasets(trainer, pin)


def _with_datasets(
    trainer: Any, change: Callable[[CanvasDataset], CanvasDataset], **fields: Any
) -> Any:
    made: dict[CanvasDataset, CanvasDataset] = {}  # Evaluators that shared one still do.

    def changed(ds: Any) -> Any:
        return made.setdefault(ds, change(ds)) if isinstance(ds, CanvasDataset) else ds

    evals = {
        name: evaluator.replace(ds=changed(evaluator.ds)) if hasattr(evaluator, "ds") else evaluator
        for name, evaluator in trainer.evals.items()
    }
    datasets = {"train_ds": changed(trainer.train_ds), "eval_ds": changed(trainer.eval_ds)}
    return trainer.replace(**datasets, evals=evals, **fields)
