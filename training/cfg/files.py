"""Runs a config file."""

import ast
import importlib.util
import inspect
import pathlib
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from kauldron import konfig

from ...common.errors import UserError
from . import overrides

_BUNDLED = pathlib.Path(__file__).parents[2] / "configs"
_LARGE = ("runs/sudoku_large", "runs/sudoku_plain_large")  # The workdirs of `:large`.


def load(name: str, flags: Mapping[str, str]) -> konfig.ConfigDict:
    """Returns a file's config with the flags applied.

    Args:
      name: a path or a bundled config's name. Text after a colon is the argument of `get_config`.
      flags: the value of each `--cfg.FIELD`, as text.
    """
    name, _, argument = name.partition(":")
    path = _find(name)
    spec: Any = importlib.util.spec_from_file_location(f"config_{path.stem}", path)
    module = importlib.util.module_from_spec(spec)
    if path.parent != _BUNDLED:
        sys.path.append(str(path.parent))  # A user's task may lie beside their config.
    with konfig.set_lazy_imported_modules():  # What a config names is imported when it is built.
        spec.loader.exec_module(module)
    if not hasattr(module, "get_config"):
        raise UserError(f"{path} has no get_config().")
    cfg = module.get_config(*_arguments(module, argument, flags))
    # A user's config that starts from a bundled one must not train in that one's workdir.
    bundled = {f"runs/{other.stem}" for other in _BUNDLED.glob("*.py")}
    workdir = str(cfg.get("workdir") or "")
    size = "_quick" if workdir.endswith("_quick") else ""
    if workdir in _LARGE:
        size = "_large"
    inherited = workdir.removesuffix(size)
    if not inherited or inherited in bundled:
        cfg.workdir = f"runs/{path.stem}{size}"
    overrides.apply_all(cfg, flags)
    return cfg


def default_workdir(name: str) -> str:
    return f"runs/{_find(name.partition(':')[0]).stem}"


def _find(name: str) -> pathlib.Path:
    bundled = _BUNDLED / f"{name.removeprefix('configs/').removesuffix('.py')}.py"
    for path in (pathlib.Path(name), bundled):
        if path.is_file():
            return path.resolve()
    names = ", ".join(sorted(path.stem for path in _BUNDLED.glob("[a-z]*.py")))
    raise UserError(f"There is no config {name!r}. Give a file's path, or one of: {names}.")


def _arguments(module: ModuleType, argument: str, flags: Mapping[str, str]) -> list[Any]:
    """As in Kauldron, `get_config` takes the text after the colon, or the module's `ConfigArgs`.

    If its parameter is called `warm_start`, that flag can give the text too.
    """
    if "warm_start" in inspect.signature(module.get_config).parameters:
        argument = flags.get("warm_start", argument)
    given = {
        field.removeprefix(overrides.ARGS): overrides.parse_value(text)
        for field, text in flags.items()
        if field.startswith(overrides.ARGS)
    }
    if not hasattr(module, "ConfigArgs"):
        if given or (argument and not inspect.signature(module.get_config).parameters):
            raise UserError(f"This config takes no argument {argument or min(given)!r}.")
        return [argument] if argument else []
    try:
        call: Any = ast.parse(f"f({argument})", mode="eval").body
        named = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
    except (SyntaxError, ValueError):
        named = {}
    if argument and (not named or call.args):
        raise UserError(f"Cannot read {argument!r} after the config. Write name=1,other='text'.")
    if unknown := (named | given).keys() - inspect.signature(module.ConfigArgs).parameters.keys():
        raise UserError(f"The config's ConfigArgs has no field {min(unknown)!r}.")
    return [module.ConfigArgs(**named | given)]
