"""From `--cfg` and its overrides, or a workdir's record, to a trainer."""

import ast
import contextlib
import importlib.util
import inspect
import json
import os
import pathlib
import sys
from collections.abc import Mapping
from typing import Any

from etils import epath
from kauldron import konfig, kontext
from kauldron.konfig import configdict_proxy, py_flag_utils

from ..common.errors import UserError
from ..data.tokenizing.tokenizers import BUILT_IN
from . import record
from .trainer import Trainer

_BUNDLED = pathlib.Path(__file__).parents[1] / "configs"
_MAIN_WORKDIR = "runs/sudoku"
_PATH_FIELDS = ("data", "checkpoint", "tokenizer")
_TRAINED_WITH = ("prompt_template", "num_canvases", "canvas_size")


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
    name, _, argument = name.partition(":")
    path = config_file(name)
    spec: Any = importlib.util.spec_from_file_location(f"config_{path.stem}", path)
    module = importlib.util.module_from_spec(spec)
    if path.parent != _BUNDLED:
        sys.path.append(str(path.parent))  # A user's task may lie beside their config.
    spec.loader.exec_module(module)
    if not hasattr(module, "get_config"):
        raise UserError(f"{path} has no get_config().")
    cfg = module.get_config(argument) if argument else module.get_config()
    inherited = {f"runs/{other.stem}" for other in _BUNDLED.glob("*.py")}
    if not cfg.get("workdir") or cfg.workdir in inherited:
        cfg.workdir = f"runs/{path.stem}"
    for field, text in overrides.items():
        override(cfg, field, text)
    return cfg


def load_run(name: str | None, overrides: Mapping[str, str]) -> konfig.ConfigDict:
    """For use after training: the model and tokenizer come from the workdir's record, if any."""
    if not name and "workdir" not in overrides:
        if record.read(_MAIN_WORKDIR) is None:
            raise UserError("Name a run with --cfg.workdir=DIR, or its config with --cfg=FILE.")
        overrides = {**overrides, "workdir": _MAIN_WORKDIR}
    cfg = load(name, overrides) if name else None
    workdir = epath.Path(overrides["workdir"] if cfg is None else cfg.workdir)
    if (run := record.read(workdir)) is None:
        if cfg is None:
            raise UserError(f"{workdir} has no checkpoint and no {record.NAME}. Train there first.")
        return cfg
    if cfg is None:
        cfg = _from_json(run.config)
        for field, text in overrides.items():
            for target in run.links.get(field.removeprefix("aux."), ()) if "." in field else ():
                override(cfg, target, text)
            override(cfg, field, text)
    trained = _from_json(run.config)
    asked, recorded = (record.settings(json.loads(c.model.to_json())) for c in (cfg, trained))
    if asked != recorded and any(f.startswith(("model.", "aux.checkpoint")) for f in overrides):
        print(
            f"Warning: using the model recorded in {workdir}, not the overrides.", file=sys.stderr
        )
    cfg.model = trained.model
    tokenizer = run.tokenizer if run.tokenizer in BUILT_IN else str(workdir / run.tokenizer)
    keep_prompt_len = not any(field.endswith("prompt_len") for field in overrides)
    for split in ("train_ds", "eval_ds"):
        for field in _TRAINED_WITH + ("prompt_len",) * keep_prompt_len:
            if field in trained[split]:
                _replace(cfg[split], field, trained[split][field])
        _replace(cfg[split], "tokenizer", tokenizer)
        if not cfg[split].get("bagz_path") and trained[split].get("bagz_path"):
            _replace(cfg[split], "bagz_path", trained[split].bagz_path)
    return cfg


def override(cfg: konfig.ConfigDict, field: str, text: str) -> None:
    """Kauldron's own override, but a field that nothing reads is an error."""
    parent_path, _, key = field.rpartition(".")
    try:
        current = None
        if "*" not in field:
            parent = kontext.get_by_path(cfg, parent_path) if parent_path else cfg
            if isinstance(parent, konfig.ConfigDict) and "[" not in key:
                _check_known(parent, key, field)
                current = parent.get(key)
        value = _parse(text, keep_text=isinstance(current, str) or field == "workdir")
        if key in _PATH_FIELDS and isinstance(value, str) and value not in BUILT_IN:
            value = os.path.abspath(value) if os.path.exists(value) else value
        kontext.set_by_path(cfg, field, value)
    except (KeyError, AttributeError, IndexError):
        raise UserError(
            f"Unknown config field cfg.{field}: there is no cfg.{parent_path}."
        ) from None
    except TypeError:
        kind = type(current).__name__
        raise UserError(f"--cfg.{field}={text} has the wrong type; it needs {kind}.") from None


def resolve(cfg: konfig.ConfigDict) -> Trainer:
    if not isinstance(trainer := resolve_part(cfg), Trainer):
        raise UserError("get_config() must return a diffcanvas.training.Trainer().")
    return trainer


def resolve_part(cfg: konfig.ConfigDict) -> Any:
    try:
        return konfig.resolve(cfg)
    except Exception as error:  # Whatever a constructor raised, under a long prefix.
        cause = str(error).rpartition("=====\n")[2].strip()
        raise UserError(cause if isinstance(error, UserError) else f"Bad config: {cause}") from None


def _check_known(parent: konfig.ConfigDict, key: str, field: str) -> None:
    if key in parent or field == f"evals.{key}":
        return
    known = [name for name in parent if not name.startswith("_")]
    if "__qualname__" in parent:
        target: Any = configdict_proxy.import_qualname(parent["__qualname__"])
        target = target.__init__ if inspect.isclass(target) else target
        parameters = inspect.signature(target).parameters
        if key in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values()):
            return
        known = [name for name in parameters if name[0] != "_" and name != "self"]
    raise UserError(f"Unknown config field cfg.{field}. The fields here are: {', '.join(known)}.")


def _parse(text: str, *, keep_text: bool) -> Any:
    if text.startswith("py::"):
        return py_flag_utils.maybe_parse_py_flag_value(text)
    if not keep_text:
        with contextlib.suppress(ValueError, SyntaxError):
            return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    return text


def _replace(node: konfig.ConfigDict, field: str, value: Any) -> None:
    """Assigning would write through a reference, and check the old value's type."""
    if field in node:
        del node[field]
    node[field] = value


def _from_json(config: Any) -> Any:
    """Without the ids that tie equal parts together, so that an override changes just one."""

    def untied(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: untied(value) for key, value in node.items() if key != "__id__"}
        return tuple(map(untied, node)) if isinstance(node, list) else node

    return konfig.ConfigDict(untied(config))
