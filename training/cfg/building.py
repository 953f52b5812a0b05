"""Builds a trainer from a config file, or from the record of a run that has a checkpoint."""

import contextlib
import dataclasses
import os

import jax
import numpy as np
from kauldron import konfig

from ...common.errors import UserError
from ...common.storage.hub import is_hub_id
from ...common.trees import Json, callable_name, map_nodes
from ...model.checkpoints.pretrained import Unfetched
from ...workdir.folder import Workdir
from ...workdir.record import Settings
from .. import data_checks
from ..logs.messages import say
from ..recipe import Recipe
from . import from_data, recorded, references
from .recorded import Flags, resolve


def for_training(
    cfg: konfig.ConfigDict, flags: Flags, *, is_recorded: bool
) -> tuple[Recipe, Settings]:
    """Returns a trainer, and the settings to record. The job compares them with the run's.

    Args:
      is_recorded: whether `cfg` comes from the run's record, and not from a file.
    """
    workdir = Workdir(cfg.workdir)
    from_data.choose_length(cfg, flags)
    from_data.choose_threshold(cfg, flags)
    recipe, derived = complete(cfg, workdir), {}
    if is_recorded:
        recorded.check_derived(cfg, workdir, flags)
        derived = recorded.require_run(workdir).derived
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
    from_data.choose_dtype(cfg, jax.devices()[0].device_kind)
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
        config = recorded.with_stored(run.config, run, workdir)
        ds = resolve(references.from_json(config["train_ds"]))
        if run.fingerprints.get("data") in (None, ds.source.fingerprint):
            return data_checks.prompt_keys(ds)
    return None


def build(config: Json, workdir: Workdir) -> Recipe:
    """Resolves a config, with what it inherits from its run or from the origin of a warm start."""
    return _recipe(references.from_json(recorded.with_inherited(config, workdir)))


def for_planning(cfg: konfig.ConfigDict, device_kind: str | None = None) -> Recipe:
    """Returns a trainer to measure. It fetches no weights, and a tokenizer only to measure data."""
    from_data.choose_dtype(cfg, device_kind or jax.devices()[0].device_kind)
    if cfg.train_ds.get("num_canvases", 1) is None:
        count = None
        try:
            if cfg.train_ds.get("bagz_path"):
                count = from_data.canvases_for(_unfetched(references.to_json(cfg)))
        except UserError as error:
            say(f"Planning for short answers, since the data cannot be measured: {error}")
        from_data.set_canvases(cfg, count)
    config = references.to_json(cfg)
    for ds in (config.get("train_ds"), config.get("eval_ds")):
        if ds and "tokenizer" in ds and not ds.get("special_tokens"):
            ds["tokenizer"] = "bytes"
    return _unfetched(config)


def _unfetched(config: Json) -> Recipe:
    def without_weights(node: Json) -> Json:
        reads_head = callable_name(node) in ("pretrained_config", "pretrained_backbone")
        is_unread = reads_head and _lacks_weights(str(node.get("source", node.get("0"))))
        return node | {"may_untie": False} if is_unread else node

    recipe = _recipe(references.from_json(map_nodes(without_weights, config)))
    if (pretrained := recipe.model.pretrained) and _lacks_weights(pretrained.source):
        unfetched = Unfetched(pretrained.source, pretrained.commit, may_untie=False)
        return recipe.replace(model=recipe.model.clone(pretrained=unfetched))
    return recipe


def _lacks_weights(source: str) -> bool:
    """Whether a checkpoint is on the Hub, or is a local folder with only a config."""
    if is_hub_id(source):
        return True
    names = os.listdir(source) if os.path.isdir(source) else []
    return "config.json" in names and not any(
        x.endswith((".safetensors", "_METADATA")) for x in names
    )


def _recipe(cfg: konfig.ConfigDict) -> Recipe:
    if not isinstance(recipe := resolve(cfg), Recipe):
        raise UserError("get_config() must return a diffcanvas.training.Trainer().")
    return recipe
