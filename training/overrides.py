"""One `--cfg.FIELD=VALUE`. konfig parses and sets it; this adds the refusals that it lacks."""

import inspect
import typing
from collections.abc import Mapping
from typing import Any

from kauldron import konfig, kontext
from kauldron.konfig import configdict_proxy, module_configdict
from ml_collections.config_flags import config_flags

from ..common.errors import UserError
from . import shorthand

# konfig's flag reads `sys.argv` and nothing else, so its two stages are called here directly.
# `tests/test_kauldron.py` holds them to what the flag itself gives.
parse_value = config_flags._LiteralParser().parse
_set_all = module_configdict._apply_overrides

_OPEN = ("evals", "train_losses", "train_metrics", "train_summaries")  # Any name is a new entry.
_TEXT = ("workdir", "warm_start", "tracker")
SAMPLERS = "samplers"  # No field: it stands for `--sampler`, with one or a list of them.


def apply(cfg: konfig.ConfigDict, field: str, text: str) -> None:
    """Unlike konfig, it refuses an unknown field, and keeps a text field's value as text."""
    parent_path, _, key = field.rpartition(".")
    current, takes_an_object = None, False
    if field == SAMPLERS:
        listed = parse_value(text) if text.startswith("[") else [text]
        return shorthand.set_samplers(cfg, listed)
    try:
        if parent_path in _OPEN and not cfg.get(parent_path):
            cfg[parent_path] = {}
        if "*" not in field:
            parent = kontext.get_by_path(cfg, parent_path) if parent_path else cfg
            if isinstance(parent, konfig.ConfigDict) and "[" not in key:
                _check_known(parent, key, field)
                current, takes_an_object = parent.get(key), _takes_an_object(parent, key)
        is_text = isinstance(current, str) or field in _TEXT
        is_object = isinstance(current, konfig.ConfigDict) and "__qualname__" in current
        is_object |= takes_an_object
        short = is_object and not is_text and shorthand.names_an_object(text)
        value = shorthand.spelt_out(text) if short else text if is_text else parse_value(text)
        _set_all(cfg, {field: value})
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


def _parameters(node: konfig.ConfigDict) -> Mapping[str, inspect.Parameter]:
    target: Any = configdict_proxy.import_qualname(node["__qualname__"])
    return inspect.signature(target.__init__ if inspect.isclass(target) else target).parameters


def _takes_an_object(parent: konfig.ConfigDict, key: str) -> bool:
    """Of a field that is unset: whether its type is a class that no flag's literal could be."""
    if parent.get(key) is not None or "__qualname__" not in parent:
        return False
    kind = getattr(_parameters(parent).get(key), "annotation", None)
    return any(
        inspect.isclass(each) and each.__module__.startswith(("diffcanvas.", "kauldron."))
        for each in typing.get_args(kind) or [kind]
    ) and str not in typing.get_args(kind)


def _check_known(parent: konfig.ConfigDict, key: str, field: str) -> None:
    if key in parent or field.rpartition(".")[0] in _OPEN:
        return
    known = [name for name in parent if not name.startswith("_")]
    if "__qualname__" in parent:
        parameters = _parameters(parent)
        if key in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values()):
            return
        known = [name for name in parameters if name[0] != "_" and name != "self"]
    raise UserError(f"Unknown config field cfg.{field}. The fields here are: {', '.join(known)}.")
