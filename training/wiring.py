"""What a config's parts take from each other, and the combinations that are refused."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kauldron import kd

from ..common.errors import UserError
from ..data.batching.pipeline import CanvasDataset
from ..model.networks.transformer.positions import LearnedPositions
from ..model.noise import DefaultToken, Noise
from ..model.objectives.denoising import Denoising
from ..model.objectives.rollout import Rollout
from .module import DiffusionModel


def with_mask_token(model: DiffusionModel, ds: CanvasDataset) -> DiffusionModel:
    """Gives masking noise its token, unless the config chose one."""
    objective: Any = model.objective
    if not hasattr(getattr(objective, "noise", None), "visible"):
        raise UserError("cfg.model.objective must be an objective, and its noise a kind of noise.")
    if not isinstance(current := getattr(objective.noise, "mask_token", None), DefaultToken):
        return model
    token = _mask_token(model, ds)
    if (
        token is None
        or token == current
        or "noise" not in getattr(objective, "__dataclass_fields__", ())
    ):
        return model  # `check_fit` refuses it, if it is wrong.
    noise = dataclasses.replace(objective.noise, mask_token=DefaultToken(token))
    return model.clone(objective=dataclasses.replace(objective, noise=noise))


def _mask_token(model: DiffusionModel, ds: CanvasDataset) -> int | None:
    """The backbone's own, the tokenizer's, or else the model's first row that no text uses."""
    if (own := getattr(model.backbone, "mask_token", None)) is not None:
        return own
    tokenizer = ds.loaded_tokenizer
    if tokenizer.mask is not None:
        return tokenizer.mask
    return len(tokenizer.pieces) if len(tokenizer.pieces) < model.backbone.vocab_size else None


def with_trained_parts(model: DiffusionModel) -> DiffusionModel:
    """A sampler must not get a carried state or a doubt that the objective does not train."""
    backbone: Any = model.backbone
    trained = getattr(model.objective, "trains_recurrence", False)
    if trained or not getattr(backbone, "recurrence", None):
        return model
    recurrence = dataclasses.replace(backbone.recurrence, carry=False, doubt=False)
    return model.clone(backbone=dataclasses.replace(backbone, recurrence=recurrence))


def evaluators_for(noise: Noise, evals: Mapping[str, Any]) -> Mapping[str, Any]:
    """Without the optional ones whose samplers need the other kind of noise."""
    return {
        name: each
        for name, each in evals.items()
        if not getattr(each, "optional", False)
        or getattr(each.sampler, "masking", None) in (None, noise.visible)
    }


def datasets_of(evaluators: Iterable[Any]) -> list[CanvasDataset]:
    """Each once, however many evaluators share it."""
    found = (getattr(evaluator, "ds", None) for evaluator in evaluators)
    return list(dict.fromkeys(ds for ds in found if isinstance(ds, CanvasDataset)))


def losses_for(objective: Any, given: Mapping[str, Any]) -> Mapping[str, Any]:
    """A config's losses follow its objective, as long as they only pass on a built-in one's."""

    def plain(names: Iterable[str]) -> dict[str, Any]:
        return {name: kd.losses.Value(values=f"preds.{name}") for name in names}

    if not (names := getattr(objective, "loss_names", None)):
        return given
    given, built_in = dict(given or {}), plain(Rollout.loss_names)
    standard = [(), Denoising.loss_names, Rollout.loss_names, {*Denoising.loss_names, *built_in}]
    if given in map(plain, standard):
        return plain(names)
    # A user's own loss beside the standard ones must not bring a doubt that the objective lacks.
    idle = "doubt" not in names and given.get("doubt") == built_in["doubt"]
    return {name: loss for name, loss in given.items() if not (idle and name == "doubt")}


def with_noise_in_evaluation(streams: kd.train.RngStreams) -> kd.train.RngStreams:
    """An objective always draws noise, and Kauldron gives evaluators no random numbers by default.

    Theirs follow from the batch's number alone, so the losses of two steps compare.
    """
    default = dataclasses.replace(streams.streams["default"], eval=True)
    others = [stream for stream in streams.stream_overwrites if stream.name != "default"]
    return dataclasses.replace(streams, stream_overwrites=(*others, default))


def check_fit(model: DiffusionModel, ds: CanvasDataset, others: Sequence[CanvasDataset]) -> None:
    """Refuses parts that would run together but give nonsense."""
    backbone, tokenizer = model.backbone, ds.loaded_tokenizer
    beyond = range(backbone.vocab_size, len(tokenizer.pieces))
    if beyond and not _unused_controls(ds).issuperset(beyond):
        raise UserError(
            f"The tokenizer has {len(tokenizer.pieces)} tokens and the model only "
            f"{backbone.vocab_size}."
        )
    for other in (each.loaded_tokenizer for each in others):
        if (other.special_ids, other.fingerprint) != (tokenizer.special_ids, tokenizer.fingerprint):
            raise UserError(
                "Training and evaluation differ in their tokenizer or special_tokens. Give "
                "cfg.train_ds and cfg.eval_ds the same."
            )
    _check_canvases(model.objective, ds)
    _check_mask(model, ds)
    if isinstance(positions := getattr(backbone, "positions", None), LearnedPositions):
        reads_answers = getattr(model.objective, "encoder_weight", 0) > 0
        for each in (ds, *others):
            _check_positions(positions, each, reads_answers=reads_answers)
    if layout := backbone.layout:
        empty = len(ds.admission.prompt_template.encode(""))
        answer_tokens = set(ds.answer_tokens()) - set(tokenizer.stop_tokens)
        fits = (ds.num_canvases, ds.canvas_size, empty) == (1, layout.size, layout.prompt_start)
        if not fits or not answer_tokens <= set(layout.answer_tokens):
            raise UserError(
                f"The model's layout needs one canvas of {layout.size} tokens, the tokenizer "
                "that it was made for, and no text in the prompt template. Undo the change, or "
                "set --cfg.model.backbone.layout=None."
            )
        if (needed := layout.prompt_start + layout.size) > ds.prompt_len:
            raise UserError(
                f"In the model's layout the prompt has {needed} tokens, and train_ds.prompt_len "
                f"is {ds.prompt_len}."
            )


def _unused_controls(ds: CanvasDataset) -> set[int]:
    """No user's text gives one, so a model may lack them, as Gemma 3 1B lacks its image token."""
    special, template = ds.loaded_tokenizer.special_ids, ds.admission.prompt_template.encode("")
    used = {special.bos, special.pad, special.mask, *special.stop_tokens, *template.tolist()}
    return set(ds.loaded_tokenizer.controls.values()) - used


def _check_canvases(objective: Any, ds: CanvasDataset) -> None:
    """An objective with a `canvas_size` takes any number of canvases."""
    name = type(objective).__name__
    field = "canvas_size" if hasattr(objective, "canvas_size") else "num_canvases"
    if (own := getattr(objective, field, 1)) != getattr(ds, field):
        raise UserError(
            f"The objective and the dataset disagree on {field}: {name} has {own}, and the "
            f"dataset {getattr(ds, field)}."
        )
    if ds.batch_by_length and field == "num_canvases" and own > 1:
        raise UserError(f"{name} needs all of its canvases. Turn train_ds.batch_by_length off.")


def _check_positions(
    positions: LearnedPositions, ds: CanvasDataset, *, reads_answers: bool
) -> None:
    context = ds.prompt_len + (ds.num_canvases - (not reads_answers)) * ds.canvas_size
    if positions.context < context or positions.canvas_size != ds.canvas_size:
        raise UserError(
            f"The model has learned positions for a context of {positions.context} and a canvas of "
            f"{positions.canvas_size} tokens, and the data needs {context} and {ds.canvas_size}. "
            "Train with those as --cfg.model.backbone.positions.context and .canvas_size."
        )


def _check_mask(model: DiffusionModel, ds: CanvasDataset) -> None:
    token, rows = getattr(model.objective.noise, "mask_token", None), model.backbone.vocab_size
    if isinstance(token, DefaultToken) and token != _mask_token(model, ds):
        raise UserError(
            "Masking noise has no mask token from this tokenizer. Set the noise's mask_token, name "
            "one in the datasets' special_tokens, or give the model a row more than the "
            f"tokenizer's {len(ds.loaded_tokenizer.pieces)}."
        )
    if token not in (None, getattr(model.backbone, "mask_token", None)) and token >= rows:
        raise UserError(f"mask_token is {token}, and the model has only {rows} tokens.")
