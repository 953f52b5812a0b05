"""Which settings may change once a run has a checkpoint. Nothing here writes.

A setting either defines the run, steers its training, or is free. One that is not listed below
defines the run, so a new field is safe by default.
"""

import dataclasses
import inspect
import pkgutil
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ...common.errors import UserError
from ...common.storage.files import reach
from ...common.storage.hub import is_hub_id
from ...common.trees import Json, by_name, differing, is_under, map_nodes
from ...data.batching.tokenized import TokenizedDataset
from ...data.tokenizing import vocab_and_merges
from ...data.tokenizing.tokenizer_json import find_chat_template
from ...model.backbone import abilities_of
from ...workdir.folder import Workdir
from ...workdir.record import Record
from ..module import DiffusionModel
from . import stand_ins

_STEERING = (
    "num_train_steps",
    "schedules",
    "optimizer",  # Its numbers. The functions that it is made of define the run.
    "ema_decay",
    *(f"reinforcement.{name}" for name in ("reward", "group", "pass_cost", "replayed_passes")),
    *(f"reinforcement.{name}" for name in ("entropy_floor", "entropy_bonus", "max_tokens")),
    "model.backbone.dtype",
    "model.objective.num_canvases",
    *(f"train_ds.{name}" for name in ("batch_size", "batch_by_length", "bucket_prompts")),
    *(f"train_ds.{name}" for name in ("prompt_len", "num_canvases", "skip_long")),
)
_FREE = (
    *("evals", "eval_ds", "evaluate_at_end", "validate_every", "validation_examples"),
    *("log_metrics_every", "log_summaries_every", "train_metrics", "train_summaries"),
    *("writer", "tracker", "profiler", "checkify_error_categories", "checkpointer", "exporter"),
    *("mesh", "sharding", "microbatches", "allow_cpu", "train_ds.num_workers"),
    *("reinforcement.slots", "reinforcement.fuse_lora"),
    *("model.backbone.remat", "model.backbone.remat_matmuls"),
    *("workdir", "stop_after_steps", "threshold_search", "setup", "xm_job"),
    "aux",  # Its fields are compared where they are used.
    "warm_start",  # It matters only to the first job.
)
# These name files, which may move. What the files hold is compared instead.
_PLACES = (
    *("train_ds.bagz_path", "train_ds.default_data", "train_ds.tokenizer"),
    *("model.backbone.config.source", "model.backbone.config.commit", "model.pretrained.commit"),
    *("model.backbone.source", "model.backbone.commit"),
    "init_transform.tokenizer",
)
_BASE = "model.pretrained.source"
_PROMPT = tuple(
    f"train_ds.{name}"
    for name in ("prompt_template", "system_prompt", "template_variables", "canvas_size")
)
# What gives the weights their meaning. They keep it under another objective.
_NETWORK = ("model.backbone", "model.lora", "model.pretrained", "tokenizer", "base")
_TRAINED_PARTS = ("model.backbone.recurrence.carry", "model.backbone.recurrence.doubt")
_DRAFT_MLP = "model.backbone.draft_mlp"  # A warm start may add one.


class Change(NamedTuple):
    field: str
    old: Any
    new: Any

    def __str__(self) -> str:
        old, new = ("unset" if x is None else x for x in (self.old, self.new))
        return f"  {self.field}: {old!s:.120} -> {new!s:.120}"


@dataclasses.dataclass(frozen=True)
class Changes:
    """How a trainer differs from a run's record. Free settings are left out."""

    defining: list[Change]
    steering: list[Change]

    def of_network(self) -> list[Change]:
        """Returns the changes that a warm start cannot bridge."""
        kept = (x for x in self._under(_NETWORK) if (x.field, x.old) != (_DRAFT_MLP, None))
        return [change for change in kept if change.field not in _TRAINED_PARTS]

    def of_answers(self) -> list[Change]:
        """Returns the changes under which the saved weights would not answer as they should."""
        found = self._under((*_NETWORK, *_PROMPT, "prompt", "model.objective.noise"))
        return [change for change in found if change.field != _BASE]

    def _under(self, fields: Sequence[str]) -> list[Change]:
        return [change for change in self.defining if is_under(change.field, fields)]


def compare(
    workdir: Workdir, run: Record, config: Json, model: DiffusionModel, ds: TokenizedDataset
) -> Changes:
    """Compares a config, and the tokenizer and base checkpoint that it names, with a run's."""
    old, new = _canonical(run.config), _canonical(config)
    # A LoRA's base is known by its fingerprint, and a fully trained model's by its place.
    ignored = (*_FREE, *_PLACES, _BASE) if model.lora else (*_FREE, *_PLACES)
    found = [change for change in _between(old, new) if not is_under(change.field, ignored)]

    def steers(change: Change) -> bool:
        if change.field == "ema_decay":  # The average is a part of the optimizer's state.
            return None not in (change.old, change.new)
        is_part = change.field.startswith("optimizer") and change.field.endswith("()")
        return is_under(change.field, _STEERING) and not is_part

    defining = [change for change in found if not steers(change)]
    return Changes([*defining, *_contents(workdir, run, model, ds)], list(filter(steers, found)))


def check_usable(
    workdir: Workdir, config: Json, model: DiffusionModel, ds: TokenizedDataset
) -> None:
    """Refuses to use a run's weights with another model, tokenizer or prompt than its own."""

    def for_answers(whole: Json) -> Json:
        """To compare the other fields would import the trainer, and none of them matters here."""
        return stand_ins.replace({name: whole[name] for name in ("model", "train_ds")})

    if run := workdir.run:
        run = dataclasses.replace(run, config=for_answers(run.config))
        if found := compare(workdir, run, for_answers(config), model, ds).of_answers():
            raise refusal(workdir, found)


def refusal(
    workdir: Workdir, changes: Iterable[Change | str], *, offer_resume: bool = False
) -> UserError:
    listed = "\n".join(map(str, changes))
    resume = f"\nTo continue it as it is: diffcanvas train --cfg.workdir={workdir}"
    return UserError(
        f"{workdir} holds a run with other settings, which cannot change:\n{listed}\n"
        f"Choose a new --cfg.workdir. To start there from this run's weights, add "
        f"--cfg.warm_start={workdir} too.{resume if offer_resume else ''}"
    )


def base_config(model: DiffusionModel) -> dict[str, str]:
    pretrained = model.pretrained
    fields = by_name(dataclasses.asdict(pretrained.config)) if pretrained else {}
    if pretrained and not (own := abilities_of(model.backbone)).is_causal:
        fields |= {"mask_token": own.mask_token, "block_length": own.block_length}
    return {name: repr(value) for name, value in fields.items()}


def _contents(
    workdir: Workdir, run: Record, model: DiffusionModel, ds: TokenizedDataset
) -> list[Change]:
    """Compares what may change under an unchanged config, when its files are edited."""
    tokenizer, base = ds.loaded_tokenizer, model.pretrained
    old: Json = {"tokenizer": run.fingerprints["tokenizer"]}
    new: Json = {"tokenizer": tokenizer.fingerprint[:16]}
    if old == new:
        old["tokenizer.special_tokens"] = tokenizer.with_special(run.special_tokens).special_ids
        new["tokenizer.special_tokens"] = tokenizer.special_ids
    if run.prompt:
        old["prompt"], new["prompt"] = repr(run.prompt["template"]), repr(ds.prompt.template)
    if base:
        now = base_config(model)
        old |= {f"base.config.{name}": value for name, value in run.base_config.items()}
        new |= {f"base.config.{name}": now.get(name) for name in run.base_config}
    from_base = run.config["train_ds"].get("tokenizer") == run.base_source
    # A commit on the Hub cannot be edited.
    folder = reach(base.source) if base and from_base and not is_hub_id(base.source) else None
    if folder and ((folder / "tokenizer.json").exists() or vocab_and_merges.is_in(folder)):
        path = folder / "tokenizer.json"
        old["base.chat_template"] = repr(find_chat_template(workdir.path / path.name))
        new["base.chat_template"] = repr(find_chat_template(path))
    return _between(old, new)


def _between(old: Json, new: Json) -> list[Change]:
    return [Change(name, old.get(name), new.get(name)) for name in sorted(differing(old, new))]


def _canonical(config: Json) -> Json:
    """Flattens a config, so that two ways to write one setting compare equal.

    Arguments go by their names, and those that have their default value are left out. The function
    that a field calls stands under the field's name followed by `()`.
    """
    config = map_nodes(_with_named_arguments, {k: x for k, x in config.items() if k not in _FREE})
    # The optimizer's copies of these are compared at their originals.
    originals = {"model.backbone": config["model"].get("backbone")}
    originals |= {f"schedules.{name}": x for name, x in (config.get("schedules") or {}).items()}

    def as_reference(node: Json) -> Any:
        return next((f"cfg.{name}" for name, x in originals.items() if x == node), node)

    config["optimizer"] = map_nodes(as_reference, config.get("optimizer", {}))
    flat = by_name(config | {"seed": config.get("seed", 0)})
    return {
        name.replace(".__qualname__", "()"): x for name, x in flat.items() if x not in (None, "")
    }


def _with_named_arguments(node: Json) -> Json:
    node = {key: value for key, value in node.items() if key != "__id__"}
    try:
        target = pkgutil.resolve_name(node["__qualname__"])
        parameters = list(inspect.signature(target).parameters.values())
    except (KeyError, ImportError, AttributeError, ValueError, TypeError):
        return node  # It is no call, or its function is gone.
    node["__qualname__"] = getattr(target, "__name__", node["__qualname__"])
    for index, each in enumerate(parameters):
        if each.kind == each.POSITIONAL_OR_KEYWORD and str(index) in node:
            node[each.name] = node.pop(str(index))
        default = list(each.default) if isinstance(each.default, tuple) else each.default
        if isinstance(default, int | float | str | list) and node.get(each.name) == default:
            del node[each.name]
    return node
