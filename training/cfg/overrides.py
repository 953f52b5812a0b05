"""Applies `--cfg.FIELD=VALUE` flags as konfig's own flag does, with the refusals that it lacks.

konfig's flag reads `sys.argv` and nothing else. A test holds this module to the same results.
"""

import ast
import inspect
import pkgutil
import typing
from collections.abc import Mapping
from typing import Any

from kauldron import konfig, kontext

from ...common.errors import UserError
from ...common.ranges import Share, check_value
from . import shorthand, stand_ins

ARGS = "__args__."  # The prefix of the fields of a config's `ConfigArgs`.
SAMPLERS = "samplers"  # This is no field. It stands for `--sampler`, with one value or a list.
THRESHOLDS = "thresholds"  # Likewise, for the list of `--thresholds`.
_EPOCHS = "aux.epochs"  # Every config takes this field.
_OPEN = ("evals", "train_losses", "train_metrics", "train_summaries")  # Any name is a new entry.
_TEXT = ("workdir", "warm_start", "tracker", "aux.data", "aux.checkpoint", "aux.tokenizer")
# In these text fields, `None` unsets the value that a config or a record has.
_OPTIONAL = ("warm_start", "tracker", "checkpointer.best_metric_path", "checkpointer.best_mode")


def apply_all(cfg: konfig.ConfigDict, flags: Mapping[str, str]) -> None:
    # The checkpoint chooses the parts that other flags change, so it comes first.
    for field, text in sorted(flags.items(), key=lambda flag: flag[0] != "aux.checkpoint"):
        if not field.startswith(ARGS):
            _apply(cfg, field, text)


def parse_value(text: str) -> Any:
    """Reads a Python literal, or Abseil's `true` or `false`. Anything else is text."""
    try:
        return ast.literal_eval(text.capitalize() if text in ("true", "false") else text)
    except (SyntaxError, ValueError):
        return text


def _apply(cfg: konfig.ConfigDict, field: str, text: str) -> None:
    """Unlike konfig, it refuses an unknown field, and keeps a text field's value as text."""
    parent_path, _, key = field.rpartition(".")
    current, named = None, None
    if field == SAMPLERS:
        listed = parse_value(text) if text.startswith("[") else [text]
        return shorthand.set_samplers(cfg, listed)
    if field == THRESHOLDS:
        listed = parse_value(text)
        listed = listed if isinstance(listed, list | tuple) else [listed]
        for each in listed:
            check_value("A threshold", each, Share)
        return shorthand.set_thresholds(cfg, list(map(float, listed)))
    try:
        if (parent_path in _OPEN or field == _EPOCHS) and not cfg.get(parent_path):
            cfg[parent_path] = {}
        if "*" not in field:
            parent = kontext.get_by_path(cfg, parent_path) if parent_path else cfg
            if isinstance(parent, konfig.ConfigDict) and "[" not in key:
                _check_known(parent, key, field)
                key = _as_given(parent, key)
                current, named = parent.get(key), parent
        is_text = isinstance(current, str) or (field in _TEXT and text != "None")
        is_text &= not (field in _OPTIONAL and text == "None")
        is_object = isinstance(current, konfig.ConfigDict) and "__qualname__" in current
        short = not is_text and shorthand.names_an_object(text)
        short = short and (is_object or (named is not None and _takes_an_object(named, key)))
        value = shorthand.spelt_out(text) if short else text if is_text else parse_value(text)
        path = f"{parent_path}.{key}" if parent_path else key
        kontext.set_by_path(cfg, path, shorthand.parse_object(value))
    except UserError:
        raise
    except (KeyError, AttributeError, IndexError):
        raise UserError(
            f"Unknown config field cfg.{field}: there is no cfg.{parent_path}."
        ) from None
    except TypeError:
        kind = type(current).__name__
        raise UserError(f"--cfg.{field}={text} has the wrong type; it needs {kind}.") from None
    except Exception as error:  # From the grammars of paths and of `py::`, or a pattern's misses.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"Cannot apply --cfg.{field}={text}: {cause}") from None


def _parameters(node: konfig.ConfigDict, key: str = "") -> Mapping[str, inspect.Parameter]:
    """Asks the node's stand-in, unless that lacks the field `key`."""
    light = stand_ins.of(node)
    name = light.qualname if light and key not in light.lacks else node["__qualname__"]
    target: Any = pkgutil.resolve_name(name)
    return inspect.signature(target.__init__ if inspect.isclass(target) else target).parameters


def _as_given(parent: konfig.ConfigDict, key: str) -> str:
    """Returns an argument's position in place of its name, if the config passes it by position."""
    if key in parent or "0" not in parent or "__qualname__" not in parent:
        return key
    names = [name for name in _parameters(parent) if name != "self"]
    return str(names.index(key)) if key in names and str(names.index(key)) in parent else key


def _takes_an_object(parent: konfig.ConfigDict, key: str) -> bool:
    """Whether a field is unset, and its type is a class that no literal could be."""
    if parent.get(key) is not None or "__qualname__" not in parent:
        return False
    kind = getattr(_parameters(parent, key).get(key), "annotation", None)
    return any(
        inspect.isclass(each) and each.__module__.startswith(("diffcanvas.", "kauldron."))
        for each in typing.get_args(kind) or [kind]
    ) and str not in typing.get_args(kind)


def _check_known(parent: konfig.ConfigDict, key: str, field: str) -> None:
    if key in parent or field == _EPOCHS or field.rpartition(".")[0] in _OPEN:
        return
    known = [name for name in parent if not name.startswith("_")]
    if "__qualname__" in parent:
        parameters, light = _parameters(parent), stand_ins.of(parent)
        known = [name for name in parameters if name[0] != "_" and name != "self"]
        known += light.lacks if light else ()
        if key in known or any(p.kind == p.VAR_KEYWORD for p in parameters.values()):
            return
    raise UserError(f"Unknown config field cfg.{field}. The fields here are: {', '.join(known)}.")
