"""A config from a run's record, and what any config inherits from its run. It needs no trainer."""

import dataclasses
import os
from collections.abc import Collection, Mapping
from typing import Any

from kauldron import konfig

from ...common.errors import UserError
from ...common.storage.files import reach
from ...common.trees import Json, callable_name, map_nodes
from ...data.store import manifest, mixture
from ...data.store.source import BagzSource
from ...data.tokenizing.built_in import BUILT_IN
from ...workdir import record
from ...workdir.folder import Workdir
from ...workdir.record import Record
from .. import compatibility, warm_start
from . import files, overrides, references

type Flags = Mapping[str, str]  # The value of each `--cfg.FIELD`, as text.

_ONE_JOB = ("stop_after_steps", "evaluate_at_end")  # The next job does not inherit these.


def for_job(name: str | None, flags: Flags) -> konfig.ConfigDict:
    """Returns a training job's config: a file's, or else that of the run which it continues."""
    if not name:
        if "workdir" not in flags:
            raise UserError("Name a config with --cfg=FILE, or a run with --cfg.workdir=DIR.")
        return from_record(Workdir(flags["workdir"]), flags)
    cfg = files.load(name, flags)
    if not Workdir(cfg.workdir).run:
        check_base(config := references.to_json(cfg))
        _check_data(config)
    return cfg


def check_base(config: Json) -> None:
    """Refuses a new run's checkpoint if it is missing or too large, before it is downloaded."""
    if isinstance(record.base_source(config), str) and not config.get("warm_start"):
        pretrained = resolve(references.from_json(config["model"]["pretrained"]))
        pretrained.stated_config  # noqa: B018
        compatibility.check_devices(pretrained, config.get("allow_cpu", False))


def _check_data(config: Json) -> None:
    """Opens a new run's data, so that a wrong path is refused at once."""
    ds = config.get("train_ds") or {}
    if isinstance(data := ds.get("bagz_path"), str) and data and not ds.get("file_columns"):
        for path in [part.path for part in mixture.parse(data)] or [data]:
            if not manifest.locate(reach(path), manifest.NAME).exists():  # To verify one is slow.
                BagzSource(path)


def from_record(workdir: Workdir, flags: Flags, unused: tuple[str, ...] = ()) -> konfig.ConfigDict:
    """Returns a run's config with the flags applied. The caller will not read `unused` fields."""
    run = require_run(workdir)
    config = {name: value for name, value in run.config.items() if name not in _ONE_JOB}
    cfg = references.from_settings(dataclasses.replace(run, config=config))
    ranked_by = config.get("checkpointer", {}).get("best_metric_path")
    if flags.get("checkpointer.best_metric_path", ranked_by) != ranked_by:
        flags = {"checkpointer.best_mode": "None", **flags}  # The mode was another metric's.
    overrides.apply_all(cfg, {**flags, "workdir": str(workdir)})
    check_derived(cfg, workdir, [*flags, *unused])
    return cfg


def check_derived(cfg: konfig.ConfigDict, workdir: Workdir, given: Collection[str]) -> None:
    references.check_derived(require_run(workdir), references.to_json(cfg), given)


def require_run(workdir: Workdir) -> Record:
    if workdir.run:
        return workdir.run
    if workdir.checkpoints.steps():
        raise UserError(f"{workdir} has checkpoints but no {record.NAME}. Restore it from a copy.")
    raise UserError(f"{workdir} has no checkpoint. Train there first, with --cfg=FILE.")


def with_inherited(config: Json, workdir: Workdir) -> Json:
    """Adds what a config inherits from its run, or from the origin of a warm start."""
    source = record.base_source(config)
    is_local = isinstance(source, str) and os.path.isabs(source)
    if workdir.run and is_local and not os.path.isdir(str(source)):
        raise UserError(
            f"There is no checkpoint folder at {source}, which this run began from. If it has "
            "moved, give its new place with --cfg.aux.checkpoint=DIR."
        )
    if not workdir.run and isinstance(origin := config.get("warm_start"), str) and origin:
        workdir = Workdir(warm_start.parse(origin)[0])
    return with_stored(config, workdir.run, workdir) if workdir.run else config


def resolve(cfg: konfig.ConfigDict) -> Any:
    try:
        return konfig.resolve(cfg)
    except Exception as error:  # Whatever a constructor raised, under a long prefix.
        cause = str(error).rpartition("=====\n")[2].strip()
        raise UserError(cause if isinstance(error, UserError) else f"Bad config: {cause}") from None


def with_stored(config: Json, run: Record, workdir: Workdir) -> Json:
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

    def pointed(node: Json) -> Json:
        if callable_name(node) in ("Pretrained", "pretrained_config", "pretrained_backbone"):
            same = node.get("source", node.get("0")) == run.base_source and "1" not in node
            node = {"commit": run.revision} | node if same else node
            # A run whose readout is its embedding table keeps that, whatever else the base stores.
            return node | {"may_untie": run.base_config.get("tie_embeddings") == "False"}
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

    return map_nodes(pointed, config)
