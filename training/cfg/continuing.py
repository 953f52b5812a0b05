"""The start of a config that goes on from another run, and so needs that run's model and data."""

import dataclasses
from typing import Any

from kauldron import konfig

from ...common.errors import UserError
from ...common.trees import callable_name
from ...workdir.folder import Workdir
from ...workdir.record import Settings
from ..warm_start import Origin
from . import files, references

_INHERITED = (
    *("__qualname__", "seed", "model", "train_ds", "eval_ds", "evals", "train_losses"),
    *("mesh", "sharding", "microbatches", "allow_cpu"),
)
_PLACES = ("checkpoint", "tokenizer")  # Flags can still say where these have moved.
_OF_DATA = ("bagz_path", "default_data", "slice_start", "slice_stop", "split_files")


class NoOriginError(UserError):
    pass


def from_run(warm_start: str) -> tuple[konfig.ConfigDict, Origin]:
    """Returns a trainer with a run's model, datasets and evaluators, and the weights to start from.

    It has no workdir, optimizer or number of steps.
    """
    if not (origin := Origin.of(warm_start, None)):
        raise NoOriginError(
            "This config goes on from a trained run. Name it with --cfg.warm_start=DIR, or for "
            "kauldron.main with --cfg=FILE:DIR. To resume, give only --cfg.workdir."
        )
    if not (run := Workdir(origin.workdir).run):
        raise UserError(f"warm_start names {origin.workdir}, which has no checkpoint.")
    if not any("sampler" in each for each in (run.config.get("evals") or {}).values()):
        raise UserError(f"warm_start names {origin.workdir}, which has no evaluator that samples.")
    return _inherited(run, warm_start=warm_start), origin


def _inherited(run: Settings, **fields: Any) -> konfig.ConfigDict:
    config = {name: run.config[name] for name in _INHERITED if name in run.config}
    if run.config.get("reinforcement"):  # Its losses are weighed against a reward.
        config.pop("train_losses", None)
    aux = {name: x for name, x in (run.config.get("aux") or {}).items() if name in _PLACES}
    links = {
        f"aux.{name}": [
            field
            for field in run.links.get(f"aux.{name}", ())
            if field.partition(".")[0] in config or field.removeprefix("aux.") in aux
        ]
        for name in aux
    }
    config |= {"aux": aux, **fields}
    return references.from_settings(dataclasses.replace(run, config=config, links=links))


def from_pretrained(name: str) -> konfig.ConfigDict:
    """As `from_run`, but for the untuned checkpoint that a config file names."""
    cfg = files.load(name, {})
    if not cfg.model.get("pretrained"):
        raise UserError(f"{name} has no pretrained weights. Train it, and give its workdir.")
    return _inherited(references.to_settings(cfg))


def undistilled(ds: konfig.ConfigDict) -> dict[str, Any]:
    """Returns the fields that name a dataset's records. A distillation's are its prompts'."""
    while callable_name(dict(own := ds.get("default_data") or {})) == "OwnAnswers":
        if own.get("data"):
            ds = konfig.ConfigDict({"bagz_path": own["data"]})
        elif run := Workdir(own["workdir"]).run:
            ds = references.from_json(run.config["train_ds"])
        else:
            break
    return {name: ds.get(name, () if name == "split_files" else None) for name in _OF_DATA}
