"""From `--cfg` and its overrides, or a workdir's record, to a trainer."""

import importlib.util
import inspect
import os
import pathlib
import sys
from collections.abc import Mapping
from typing import Any

from etils import epath
from kauldron import konfig
from kauldron.konfig import module_configdict

from ..common import editions
from ..common.errors import UserError
from ..common.hub import is_hub_id
from ..common.trees import by_name, is_under
from ..data.tokenizing.built_in import BUILT_IN
from ..model.checkpoints.pretrained import Unfetched
from . import base, preflight, record, settings, warm_start
from . import overrides as overrides_lib
from .trainer import Trainer

_BUNDLED = pathlib.Path(__file__).parents[1] / "configs"
_MAIN_WORKDIR = "runs/sudoku"
_ARGS = "__args__."  # konfig's prefix for the fields of a config's `ConfigArgs`.
TRAINED_WITH = ("prompt_template", "system_prompt", "num_canvases", "canvas_size")


def config_file(name: str) -> pathlib.Path:
    """A path, or the name of a bundled config."""
    for path in (
        pathlib.Path(name),
        _BUNDLED / f"{name.removeprefix('configs/').removesuffix('.py')}.py",
    ):
        if path.is_file():
            return path.resolve()
    bundled = ", ".join(sorted(path.stem for path in _BUNDLED.glob("[a-z]*.py")))
    raise UserError(f"There is no config {name!r}. Give a file's path, or one of: {bundled}.")


def load(name: str, overrides: Mapping[str, str]) -> konfig.ConfigDict:
    if "edition" in overrides:
        raise UserError("cfg.edition follows from the config and the workdir, and cannot be set.")
    name, _, argument = name.partition(":")
    path = config_file(name)
    spec: Any = importlib.util.spec_from_file_location(f"config_{path.stem}", path)
    module = importlib.util.module_from_spec(spec)
    if path.parent != _BUNDLED:
        sys.path.append(str(path.parent))  # A user's task may lie beside their config.
    spec.loader.exec_module(module)
    if not hasattr(module, "get_config"):
        raise UserError(f"{path} has no get_config().")
    cfg = _build(module, argument, overrides)
    inherited = {f"runs/{other.stem}" for other in _BUNDLED.glob("*.py")}
    if not cfg.get("workdir") or cfg.workdir in inherited:
        cfg.workdir = f"runs/{path.stem}"
    for field, text in overrides.items():
        if not field.startswith(_ARGS):
            overrides_lib.apply(cfg, field, text)
    return cfg


def load_for_workdir(name: str, overrides: Mapping[str, str]) -> konfig.ConfigDict:
    """In the edition that its workdir's run began with, or else the run of its warm start."""
    cfg = load(name, overrides)
    if cfg.get("edition", 1) == 1:
        return cfg
    origin = cfg.get("warm_start") and warm_start.parse(cfg.warm_start)[0]
    if not (run := record.read(cfg.workdir) or (origin and record.read(origin))):
        return cfg
    with editions.as_recorded(run.edition):
        return cfg if run.edition == cfg.edition else load(name, overrides)


def load_run(name: str | None, overrides: Mapping[str, str]) -> konfig.ConfigDict:
    """For use after training: the model and tokenizer come from the workdir's record, if any."""
    if not name and "workdir" not in overrides:
        if record.read(_MAIN_WORKDIR) is None:
            raise UserError("Name a run with --cfg.workdir=DIR, or its config with --cfg=FILE.")
        overrides = {**overrides, "workdir": _MAIN_WORKDIR}
    cfg = load_for_workdir(name, overrides) if name else None
    workdir = epath.Path(overrides["workdir"] if cfg is None else cfg.workdir)
    if (run := read_record(workdir, overrides, cfg)) is None:
        if cfg is None:
            raise UserError(f"{workdir} has no checkpoint and no {record.NAME}. Train there first.")
        return cfg
    if cfg is None:
        cfg = settings.from_json(run.config)
        for field, text in overrides.items():
            _apply_to_recorded(cfg, run, field, text)
    if run.format_version == 1 and "seed" not in overrides:
        cfg.seed = 0  # Its evaluators sampled with this, whatever the run's seed.

    trained = settings.from_json(run.config)
    cfg.model = trained.model
    for field in ("best_metric_path", "best_mode"):
        recorded, own = (each.get("checkpointer") or {} for each in (trained, cfg))
        if not own or f"checkpointer.{field}" in overrides:
            continue
        if "checkpointer.best_metric_path" in overrides:  # The mode was another metric's.
            _replace(own, field, None)
        elif field in recorded:
            _replace(own, field, recorded[field])
    tokenizer = run.tokenizer if run.tokenizer in BUILT_IN else str(workdir / run.tokenizer)
    keep_prompt_len = not any(field.endswith("prompt_len") for field in overrides)
    for split in [split for split in ("train_ds", "eval_ds") if cfg.get(split)]:
        recorded = trained.get(split) or trained.train_ds
        for field in TRAINED_WITH + ("prompt_len",) * keep_prompt_len:
            if field in recorded:
                _replace(cfg[split], field, recorded[field])
        _replace(cfg[split], "tokenizer", tokenizer)
        if not cfg[split].get("bagz_path") and recorded.get("bagz_path"):
            _replace(cfg[split], "bagz_path", recorded.bagz_path)
    return cfg


def read_record(
    workdir: epath.PathLike, overrides: Mapping[str, str], cfg: konfig.ConfigDict | None = None
) -> record.Record | None:
    """With a LoRA's base at the place that a flag gives, or that `cfg` gives if the old is gone."""
    if not (run := record.read(workdir)) or not (source := base.source_of(run)):
        return run
    if given := overrides.get("aux.checkpoint"):
        return base.moved(run, given)
    named = (cfg and base.is_gone(source) and cfg.model.get("pretrained")) or {}
    given = named.get("source") or named.get("0") or ""
    return base.moved(run, given) if os.path.isdir(given) else run


def open_run(name: str | None, overrides: Mapping[str, str], *, runs_model: bool = True) -> Trainer:
    """A trainer for use after training."""
    cfg = load_run(name, overrides)
    run = read_record(cfg.workdir, overrides, cfg)
    if run and (source := base.source_of(run)) and base.is_gone(source):
        raise UserError(
            f"There is no checkpoint folder at {source}, which this run's LoRA adapts. If it has "
            "moved, give its new place with --cfg.aux.checkpoint=DIR."
        )
    trainer = resolve(cfg)
    if runs_model:
        preflight.check_devices(trainer)
    trainer = trainer.as_recorded()
    trainer.check_fit()
    return trainer


def effects(
    name: str | None, overrides: Mapping[str, str], run: record.Record | None
) -> dict[str, set[str]]:
    """The settings that each override reaches. One that only repeats the record's is left out."""
    arguments = {field: text for field, text in overrides.items() if field.startswith(_ARGS)}
    with editions.as_recorded(run.edition if run else None):
        cfg = load(name, arguments) if name or run is None else settings.from_json(run.config)  # type: ignore[arg-type]

    def current() -> dict[str, Any]:
        try:
            return by_name(settings.to_json(cfg))
        except (TypeError, ValueError):  # It computes with a field that an override has yet to set.
            return {}

    first = now = current()
    reached = {}
    for field, text in overrides.items():
        if field not in arguments:
            _apply_to_recorded(cfg, None if name else run, field, text)
            before, now = now, current()
            reached[field] = settings.differing(before, now) | {field}
    news = settings.differing(by_name(run.config) if run else first, now)
    return {
        field: names
        for field, names in reached.items()
        if any(is_under(new, names if "*" in field else [field]) for new in news)
    }


def resolve(cfg: konfig.ConfigDict) -> Trainer:
    if not isinstance(trainer := resolve_part(cfg), Trainer):
        raise UserError("get_config() must return a diffcanvas.training.Trainer().")
    return trainer


def resolve_shapes(cfg: konfig.ConfigDict) -> Trainer:
    """A trainer to measure, not to run. Neither a tokenizer nor a Hub's weights are fetched."""
    for split in ("train_ds", "eval_ds"):
        if "tokenizer" in (cfg.get(split) or {}) and not cfg[split].get("special_tokens"):
            _replace(cfg[split], "tokenizer", "bytes")
    trainer = resolve(cfg)
    pretrained = getattr(trainer.model, "pretrained", None)
    if pretrained and is_hub_id(pretrained.source):
        unfetched = Unfetched(pretrained.source, pretrained.commit)
        return trainer.replace(model=trainer.model.clone(pretrained=unfetched))
    return trainer


def resolve_part(cfg: konfig.ConfigDict) -> Any:
    try:
        return konfig.resolve(cfg)
    except Exception as error:  # Whatever a constructor raised, under a long prefix.
        cause = str(error).rpartition("=====\n")[2].strip()
        raise UserError(cause if isinstance(error, UserError) else f"Bad config: {cause}") from None


def _build(module: Any, argument: str, overrides: Mapping[str, str]) -> konfig.ConfigDict:
    """konfig calls `get_config`, with the text after a colon or with its `ConfigArgs`."""
    builder = module_configdict.ModuleConfigDict(module=module, cli_str_arg=argument)
    given = {
        field.removeprefix(_ARGS): text
        for field, text in overrides.items()
        if field.startswith(_ARGS)
    }
    known = inspect.signature(module.ConfigArgs).parameters if hasattr(module, "ConfigArgs") else {}
    named = module_configdict._parse_kv_string_to_dict(argument) if known else {}
    if known and argument and not named:  # konfig would go on with the defaults.
        raise UserError(f"Cannot read {argument!r} after the config. Write name=1,other='text'.")
    if unknown := (given.keys() | named.keys()) - known.keys():
        raise UserError(f"The config's ConfigArgs has no field {min(unknown)!r}.")
    for name, text in given.items():
        builder["__args__"][name] = overrides_lib.parse_value(text)
    return builder.get_module_config()


def _apply_to_recorded(
    cfg: konfig.ConfigDict, run: record.Record | None, field: str, text: str
) -> None:
    """A recorded config has lost its references, so a field of `aux` is passed on by hand."""
    if run and field.startswith("aux."):
        for target in run.links.get(field.removeprefix("aux."), ()):
            overrides_lib.apply(cfg, target, text)
    overrides_lib.apply(cfg, field, text)


def _replace(node: konfig.ConfigDict, field: str, value: Any) -> None:
    """Assigning would write through a reference, and check the old value's type."""
    if field in node:
        del node[field]
    node[field] = value
