"""Builds a trainer from a config file, or from the record of a run that has a checkpoint."""

import contextlib
import dataclasses
import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from kauldron import konfig

from ...common.errors import UserError
from ...common.hub import is_hub_id
from ...common.trees import Json, callable_name, map_nodes
from ...data.tokenizing.built_in import BUILT_IN
from ...model.checkpoints.pretrained import Unfetched
from ...workdir import record
from ...workdir.folder import Workdir
from ...workdir.record import Record, Settings
from .. import data_checks, warm_start
from ..logs.messages import say
from ..recipe import Recipe
from . import files, from_data, overrides, references

type Flags = Mapping[str, str]  # The value of each `--cfg.FIELD`, as text.

_ONE_JOB = ("stop_after_steps", "evaluate_at_end")  # The next job does not inherit these.


def for_training(name: str | None, flags: Flags) -> tuple[Recipe, Settings]:
    """Returns a trainer, and the settings to record. The job compares them with the run's."""
    if name:
        cfg = files.load(name, flags)
        workdir, derived = Workdir(cfg.workdir), {}
    else:
        if "workdir" not in flags:
            raise UserError("Name a config with --cfg=FILE, or a run with --cfg.workdir=DIR.")
        workdir = Workdir(flags["workdir"])
        cfg, derived = from_record(workdir, flags), require_run(workdir).derived
    from_data.choose_length(cfg, flags)
    recipe = complete(cfg, workdir)
    if not name:
        _check_derived(cfg, workdir, flags)
    settings = references.to_settings(cfg)
    derived = {key: sorted({*x, *settings.derived.get(key, ())}) for key, x in derived.items()}
    settings = dataclasses.replace(settings, derived=settings.derived | derived)
    return recipe, settings


def complete(cfg: konfig.ConfigDict, workdir: Workdir, recipe: Recipe | None = None) -> Recipe:
    """Writes into `cfg` what it leaves to its data, and builds it.

    Args:
      recipe: is returned, if nothing was left.
    """
    before = references.to_json(cfg)
    if workdir.run:
        from_data.keep_recorded(cfg, workdir.run)
    if recipe is None or references.to_json(cfg) != before:
        recipe = build(references.to_json(cfg), workdir)
    while from_data.fill_next(cfg, recipe, is_new=not workdir.run):
        recipe = build(references.to_json(cfg), workdir)
    return recipe


def trained_prompts(workdir: Workdir) -> np.ndarray | None:
    """Returns the keys of a run's training prompts, or None if they cannot be known."""
    if (keys := workdir.trained_prompts()) is not None or not workdir.run:
        return keys
    with contextlib.suppress(UserError):  # Its data may be gone.
        run = workdir.run
        ds = resolve(references.from_json(_with_stored(run.config, run, workdir)["train_ds"]))
        if run.fingerprints.get("data") in (None, ds.source.fingerprint):
            return data_checks.prompt_keys(ds)
    return None


def from_record(workdir: Workdir, flags: Flags, unused: tuple[str, ...] = ()) -> konfig.ConfigDict:
    """Returns a run's config with the flags applied. The caller will not read `unused` fields."""
    run = require_run(workdir)
    config = {name: value for name, value in run.config.items() if name not in _ONE_JOB}
    cfg = references.from_settings(dataclasses.replace(run, config=config))
    ranked_by = config.get("checkpointer", {}).get("best_metric_path")
    if flags.get("checkpointer.best_metric_path", ranked_by) != ranked_by:
        flags = {"checkpointer.best_mode": "None", **flags}  # The mode was another metric's.
    overrides.apply_all(cfg, {**flags, "workdir": str(workdir)})
    _check_derived(cfg, workdir, [*flags, *unused])
    return cfg


def _check_derived(cfg: konfig.ConfigDict, workdir: Workdir, given: Collection[str]) -> None:
    references.check_derived(require_run(workdir), references.to_json(cfg), given)


def require_run(workdir: Workdir) -> Record:
    if workdir.run:
        return workdir.run
    if workdir.checkpoints.steps():
        raise UserError(f"{workdir} has checkpoints but no {record.NAME}. Restore it from a copy.")
    raise UserError(f"{workdir} has no checkpoint. Train there first, with --cfg=FILE.")


def build(config: Json, workdir: Workdir) -> Recipe:
    """Resolves a config, with what it inherits from its run or from the origin of a warm start."""
    source = record.base_source(config)
    is_local = isinstance(source, str) and os.path.isabs(source)
    if workdir.run and is_local and not os.path.isdir(str(source)):
        raise UserError(
            f"There is no checkpoint folder at {source}, which this run began from. If it has "
            "moved, give its new place with --cfg.aux.checkpoint=DIR."
        )
    if not workdir.run and isinstance(origin := config.get("warm_start"), str) and origin:
        workdir = Workdir(warm_start.parse(origin)[0])
    if workdir.run:
        config = _with_stored(config, workdir.run, workdir)
    return _recipe(references.from_json(config))


def for_planning(cfg: konfig.ConfigDict) -> Recipe:
    """Returns a trainer to measure. It fetches no weights, and a tokenizer only to measure data."""
    if cfg.train_ds.get("num_canvases", 1) is None:
        count = None
        try:
            count = from_data.canvases_for(_recipe(cfg)) if cfg.train_ds.get("bagz_path") else None
        except UserError as error:
            say(f"Planning for short answers, since the data cannot be measured: {error}")
        from_data.set_canvases(cfg, count)
    config = references.to_json(cfg)
    for ds in (config.get("train_ds"), config.get("eval_ds")):
        if ds and "tokenizer" in ds and not ds.get("special_tokens"):
            ds["tokenizer"] = "bytes"
    recipe = _recipe(references.from_json(config))
    if (pretrained := recipe.model.pretrained) and is_hub_id(pretrained.source):
        unfetched = Unfetched(pretrained.source, pretrained.commit)
        return recipe.replace(model=recipe.model.clone(pretrained=unfetched))
    return recipe


def resolve(cfg: konfig.ConfigDict) -> Any:
    try:
        return konfig.resolve(cfg)
    except Exception as error:  # Whatever a constructor raised, under a long prefix.
        cause = str(error).rpartition("=====\n")[2].strip()
        raise UserError(cause if isinstance(error, UserError) else f"Bad config: {cause}") from None


def _recipe(cfg: konfig.ConfigDict) -> Recipe:
    if not isinstance(recipe := resolve(cfg), Recipe):
        raise UserError("get_config() must return a diffcanvas.training.Trainer().")
    return recipe


def _with_stored(config: Json, run: Record, workdir: Workdir) -> Json:
    """Points a config at the tokenizer, prompt and Hub commit that a run has stored.

    A branch may move, and a chat template may print the date. A field that names something else
    than the run's is left alone, for `changes.compare` to judge.
    """
    trained = run.config["train_ds"]
    names = [trained.get("tokenizer")]
    if names == [run.base_source]:
        names.append(record.base_source(config))  # The base may have moved.
    is_built_in = run.tokenizer in BUILT_IN
    tokenizer = {
        "__qualname__": "diffcanvas.data:load_tokenizer",
        "__id__": "stored tokenizer",  # All datasets share one.
        "source": run.tokenizer if is_built_in else str(workdir.path / run.tokenizer),
        "special_tokens": run.special_tokens,
    }
    prompt = {"__qualname__": "diffcanvas.data.tokenizing.template:Prompt", **(run.prompt or {})}

    def with_stored(node: Json) -> Json:
        if callable_name(node) in ("Pretrained", "pretrained_config"):
            same = node.get("source", node.get("0")) == run.base_source and "1" not in node
            return {"commit": run.revision} | node if same else node
        is_dataset = "training" in node or "1" in node
        if not (is_dataset and node.get("tokenizer") and node["tokenizer"] in names):
            return node
        if isinstance(node["tokenizer"], str) or not is_built_in:  # A user's class saves no copy.
            node["tokenizer"] = tokenizer
        given = ("prompt_template", "system_prompt", "template_variables")
        own, old = ([each.get(name) or None for name in given] for each in (node, trained))
        if run.prompt and own == old and "prompt_template" in node:
            system = node.get("system_prompt", "") if node["prompt_template"] else ""
            node |= {"prompt_template": prompt, "system_prompt": system, "template_variables": None}
        return node

    return map_nodes(with_stored, config)
