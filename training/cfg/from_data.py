"""Fills in the settings that a config leaves to its data or its chip. The record keeps them."""

import dataclasses
import math
from collections.abc import Collection
from fnmatch import fnmatch

from kauldron import konfig

from ...common.errors import UserError
from ...common.limits import DERIVED_ANSWER_TOKENS
from ...common.ranges import Positive, check_value
from ...common.trees import Json
from ...data.batching.pipeline import CanvasDataset
from ...model.chips import fastest_dtype
from ...workdir.record import Record
from ..data_checks import batched_datasets, overlap
from ..recipe import Recipe
from ..threshold_search import ThresholdSearch
from .overrides import SAMPLERS

# Samplers stop at this size too, so it leaves room for an answer longer than any in training.
_MARGIN, _FEWEST_TOKENS = 1.25, 256


def keep_recorded(cfg: konfig.ConfigDict, run: Record) -> None:
    """A config that leaves these settings unset asks for no change to its run."""
    trained: Json = run.config["train_ds"]
    if (
        trained.get("bagz_path")
        and "data" in cfg.get("aux", {})
        and not cfg.train_ds.get("bagz_path")
    ):
        cfg.aux.data = trained["bagz_path"]
    if cfg.train_ds.get("num_canvases", 1) is None:
        set_canvases(cfg, trained["num_canvases"])
    if cfg.model.backbone.get("dtype") == "auto":
        cfg.model.backbone.dtype = run.config["model"]["backbone"].get("dtype", "float32")
    if trained.get("split_files"):
        _set_split_files(cfg, trained["split_files"])


def choose_dtype(cfg: konfig.ConfigDict, device_kind: str) -> None:
    """Replaces "auto", so that the record says what the run is trained in."""
    if cfg.model.backbone.get("dtype") == "auto":
        cfg.model.backbone.dtype = fastest_dtype(device_kind)


def choose_length(cfg: konfig.ConfigDict, flags: Collection[str]) -> None:
    """A flag for the number of steps replaces the epochs of a config or a record."""
    if "num_train_steps" in flags and cfg.get("aux", {}).get("epochs") is not None:
        if "aux.epochs" in flags:
            raise UserError("Give either --cfg.aux.epochs or --cfg.num_train_steps.")
        with cfg.aux.ignore_type():
            cfg.aux.epochs = None


def choose_threshold(cfg: konfig.ConfigDict, flags: Collection[str]) -> None:
    """A flag for the threshold, or for the whole sampler, replaces the search for one."""
    if search := cfg.get("threshold_search"):
        field = f"evals.{search.get('evaluator', ThresholdSearch.evaluator)}.sampler.threshold"
        if SAMPLERS in flags or any(fnmatch(f"{field}.", f"{flag}.*") for flag in flags):
            with cfg.ignore_type():
                cfg.threshold_search = None


def fill_next(cfg: konfig.ConfigDict, recipe: Recipe, *, is_new: bool) -> bool:
    """Fills in one setting, and returns whether there was any. `recipe` is built from `cfg`."""
    ds = recipe.train_ds
    if _keep_apart(cfg, ds, recipe.eval_ds, is_new):
        return True
    if ds.num_canvases is None:
        set_canvases(cfg, canvases_for(recipe))
        return True
    if (epochs := cfg.get("aux", {}).get("epochs")) is not None:
        check_value("cfg.aux.epochs", epochs, Positive)
        with cfg.aux.ignore_type():
            cfg.aux.epochs = float(epochs)  # So that a later flag may give a fraction.
        steps = math.ceil(round(epochs * ds.epoch_size / ds.batch_size, 6))
        cfg.num_train_steps = steps
        return steps != recipe.num_train_steps
    return False


def canvases_for(recipe: Recipe) -> int:
    longest = 0
    for ds in batched_datasets(recipe).values():
        answers = ds.lengths.answers
        longest = max(longest, int(answers[answers <= DERIVED_ANSWER_TOKENS].max(initial=0)))
    tokens = min(max(_MARGIN * (longest + 1), _FEWEST_TOKENS), DERIVED_ANSWER_TOKENS)
    return math.ceil(tokens / recipe.train_ds.canvas_size)


def _keep_apart(cfg: konfig.ConfigDict, train: CanvasDataset, scored: object, is_new: bool) -> bool:
    """Keeps training and evaluation apart, if both name the same file and it has no splits."""
    if not (isinstance(scored, CanvasDataset) and train.bagz_path) or scored.training:
        return False
    if scored.bagz_path != train.bagz_path:
        return False
    bare = [source for source in train.source.sources if not source.is_split]
    if all(train.split_files and source.fingerprint in train.split_files for source in bare):
        return False
    if overlap(train, dataclasses.replace(scored, random_slice=False)):
        if is_new:
            _set_split_files(cfg, [source.fingerprint for source in bare])
        return is_new
    if scored.random_slice:  # The slices keep them apart, which a random sample would not.
        cfg.eval_ds.random_slice = False
    return bool(scored.random_slice)


def set_canvases(cfg: konfig.ConfigDict, count: int | None) -> None:
    """Sets every `num_canvases` that is None. A `count` of None gives that for short answers."""
    count = count or math.ceil(_FEWEST_TOKENS / cfg.train_ds.canvas_size)
    if cfg.get("aux", {}).get("num_canvases", 1) is None:
        cfg.aux.num_canvases = count
    for node in (cfg.train_ds, cfg.get("eval_ds") or {}, cfg.model.objective):
        if node.get("num_canvases", 1) is None:
            node["num_canvases"] = count


def _set_split_files(cfg: konfig.ConfigDict, fingerprints: list[str]) -> None:
    for name in ("train_ds", "eval_ds"):
        if cfg.get(name):
            cfg[name].split_files = tuple(fingerprints)
