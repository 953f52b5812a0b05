"""Short ways to name an object in a flag, as in `--sampler='Margin(steps=8)'`."""

import importlib
import re
from collections.abc import Iterable
from typing import Any

from kauldron import konfig
from kauldron.konfig.py_flag_utils import maybe_parse_py_flag_value as parse_object

from ...common.errors import UserError
from ...common.plugins import look_in_current_folder
from ...common.trees import Json, by_name, callable_name
from . import references

_PACKAGES = ("diffcanvas.model", "diffcanvas.evaluation", "diffcanvas.training")
_OBJECT = re.compile(r"\s*(?!(None|True|False)\b)[A-Za-z_][\w.:]*\s*(\(.*\))?\s*", re.DOTALL)
_BARE_CALL = re.compile(r"""("[^"]*"|'[^']*')|(?<![\w.:])([A-Za-z_]\w*)(?=\s*\()""")


def names_an_object(text: str) -> bool:
    return not text.startswith("py::") and bool(_OBJECT.fullmatch(text))


def spelt_out(text: str) -> str:
    """Returns Kauldron's `py::` syntax. A name with no module is one of ours, in any case."""
    look_in_current_folder()
    call = text.strip().removeprefix("py::")
    call = call if call.endswith(")") else f"{call}()"
    return "py::" + _BARE_CALL.sub(lambda found: found[1] or _ours(found[2]), call)


def set_samplers(cfg: konfig.ConfigDict, texts: list[str]) -> None:
    """Replaces the evaluators that sample by copies of the first, each named for its sampler."""
    evals = dict((cfg.get("evals") or {}).items())
    sampling = [name for name, each in evals.items() if "sampler" in each]
    if not sampling:
        raise UserError("--sampler takes its scorer from an evaluator, and this config has none.")
    first = {k: v for k, v in evals[sampling[0]].items() if k != "sampler"}
    made: dict[str, Any] = {}
    for text in texts:
        try:
            sampler = parse_object(spelt_out(text))
        except ValueError as error:
            cause = error if isinstance(error, UserError) else "Write it as in Margin(steps=8)."
            raise UserError(f"Cannot read --sampler={text}. {cause}") from None
        made[evaluator_name(text)] = konfig.ConfigDict(first | {"sampler": sampler})
    del cfg["evals"]
    cfg.evals = made | {name: each for name, each in evals.items() if name not in sampling}


def set_thresholds(cfg: konfig.ConfigDict, thresholds: Iterable[float]) -> None:
    """Copies the first evaluator whose sampler has a threshold, for each threshold.

    The copies replace any others that differ from that evaluator only in their threshold.
    """
    evals = dict((cfg.get("evals") or {}).items())
    kinds = {name: callable_name(dict(each.get("sampler", {}))) for name, each in evals.items()}
    names = [name for name, kind in kinds.items() if kind in ("Confidence", "MostConfident")]
    if not names:
        raise UserError("--thresholds needs a Confidence sampler. Add --sampler=Confidence.")

    def at(evaluator: konfig.ConfigDict, threshold: float) -> konfig.ConfigDict:
        sampler = konfig.ConfigDict({**evaluator.sampler, "threshold": threshold})
        return konfig.ConfigDict({**evaluator, "sampler": sampler})

    def rest(name: str) -> Json:
        return by_name(references.to_json(at(evals[name], 1.0)))

    first = evals[names[0]]
    for name in [name for name in names[1:] if rest(name) == rest(names[0])]:
        del evals[name]
    for each in thresholds:
        evals[f"{names[0]}_threshold{100 * each:g}".replace(".", "_")] = at(first, each)
    del cfg["evals"]
    cfg.evals = evals


def evaluator_name(sampler: str) -> str:
    """`my.LeftToRight(steps=8)` gives `left_to_right_steps8`."""
    call = re.sub(r"[\w.:]*[.:](?=[A-Za-z_]\w*\s*(\(|$))", "", sampler.strip())
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", re.sub(r"\s*=\s*(?=[0-9])", "", call))
    return "_".join(re.findall("[a-z0-9]+", words.lower()))


def _ours(name: str) -> str:
    known = {
        each.lower(): f"{package}.{each}"
        for package in _PACKAGES
        for each in importlib.import_module(package).__all__
    }
    if found := known.get(name.lower()) or known.get(name.lower().replace("_", "")):
        return found
    raise UserError(
        f"diffcanvas has no {name}; docs/ablations.md lists the choices. Name any other object "
        f"with its module, as in my_module.{name}()."
    )
