"""What an export records of how its weights are used: the prompt, the task and the samplers.

An export may come from anyone. So its settings are plain data, which can name only the classes
listed here, and never other code.
"""

import contextlib
import dataclasses
from collections.abc import Iterable
from typing import Any

from .. import evaluation, model
from ..common.errors import CheckpointError
from ..common.trees import Json
from ..data import Task, registry
from ..data.tokenizing.built_in import BUILT_IN
from .parts import Parts

_OF_EVALUATOR = (
    *("answer_tokens_only", "cache_opening", "dtype", "fuse_lora", "max_tokens", "samples"),
    *("quantize", "seed", "temperature", "top_p", "approximate_cache"),
)
OF_LIKELIHOOD = ("window", "draws", "max_bytes", "dtype")


def record(parts: Parts) -> Json:
    """A task, scorer or sampler of the user's own is left out."""
    ds, backbone, tokenizer = parts.train_ds, parts.model.backbone, parts.train_ds.loaded_tokenizer
    settings: Json = {
        "prompt": dataclasses.asdict(ds.prompt),
        **{name: getattr(ds, name) for name in ("prompt_len", "num_canvases", "canvas_size")},
        "slots": (parts.eval_ds or ds).batch_size,
        "special_tokens": dataclasses.asdict(tokenizer.special_ids),
        "dtype": backbone.dtype,
        "self_conditioning": isinstance(backbone, model.Gemma) and backbone.self_conditioning,
        "evaluators": dict(_evaluators(parts)),
        "seed": parts.seed,
    }
    if type(tokenizer) in BUILT_IN.values():
        settings["tokenizer"] = getattr(tokenizer, "name")  # noqa: B009
    if isinstance(backbone, model.Gemma) and backbone.draft_mlp:
        settings["draft_mlp"] = backbone.draft_mlp
    if lora := parts.model.lora:
        settings["base_dtype"] = lora.base_dtype
    for name, part in (("task", ds.task), ("noise", parts.model.objective.noise)):
        with contextlib.suppress(_NotOursError):
            settings[name] = _as_data(part)
    return settings


def as_config(value: Any, source: str) -> Any:
    """Turns recorded settings into the nodes of a config."""
    if isinstance(value, list):
        return [as_config(each, source) for each in value]
    if not isinstance(value, dict):
        return value
    node = {key: as_config(each, source) for key, each in value.items()}
    kind = _classes().get(str(name := node.pop("class", None)))
    if (name and not kind) or any(key.startswith("__") for key in node):
        raise CheckpointError(
            f"The settings in {source} name {name or min(node)!r:.60}, which this version of "
            "diffcanvas does not have."
        )
    return {"__qualname__": f"{kind.__module__}:{name}", **node} if kind else node


class _NotOursError(Exception):
    pass


def _classes() -> dict[str, type]:
    tasks = [Task, *(type(registry.find(name)) for name in registry.TASKS)]
    scorers = (getattr(evaluation, name) for name in evaluation.__all__ if name.endswith("Scorer"))
    samplers = (getattr(model.samplers, name) for name in model.samplers.__all__)
    kinds: list[Any] = [*tasks, *scorers, *samplers, model.MaskingNoise, model.UniformNoise]
    kinds.remove(evaluation.RewardScorer)  # It imports the module that its field names.
    return {kind.__name__: kind for kind in kinds if hasattr(kind, "__dataclass_fields__")}


def _as_data(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return list(map(_as_data, value))
    if isinstance(value, str | int | float | None):
        return value
    if type(value) not in _classes().values():
        raise _NotOursError
    fields = {f.name: _as_data(getattr(value, f.name)) for f in dataclasses.fields(value) if f.repr}
    return {"class": type(value).__name__, **fields}


def _evaluators(parts: Parts) -> Iterable[tuple[str, Json]]:
    for each in parts.evals.values():
        settings = {name: getattr(each, name) for name in _OF_EVALUATOR}
        if each.seed == parts.seed:  # It then follows `--cfg.seed`.
            del settings["seed"]
        with contextlib.suppress(_NotOursError):
            settings["scorer"] = _as_data(each.scorer)
        with contextlib.suppress(_NotOursError):
            yield each.name, settings | {"sampler": _as_data(each.sampler)}


def evaluator_fields(settings: Json) -> Json:
    return {
        name: x for name, x in settings.items() if name in (*_OF_EVALUATOR, "sampler", "scorer")
    }
