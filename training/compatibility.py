"""Checks that a config's model, objective, losses and datasets fit together."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, cast

import jax

from ..common.errors import UserError
from ..common.special_tokens import BUILT_IN_MASK
from ..data.batching.tokenized import TokenizedDataset
from ..data.tokenizing.tokenizer import Tokenizer
from ..layout import Layout
from ..model.backbone import abilities_of
from ..model.checkpoints.pretrained import Pretrained
from ..model.networks.transformer import parameters
from ..model.networks.transformer.masked import MaskedTransformer
from ..model.networks.transformer.positions import LearnedPositions
from ..model.noise import MaskingNoise
from ..model.objectives.masked import MaskedAnswer
from ..model.objectives.objective import Objective
from .module import DiffusionModel

if TYPE_CHECKING:
    from ..data.batching.pipeline import CanvasDataset

_CPU_WEIGHTS = 5e9


def with_special_tokens(model: DiffusionModel, ds: TokenizedDataset) -> DiffusionModel:
    """Gives masking noise its token, and an objective its fill, unless the config chose them."""
    objective: Any = model.objective
    if isinstance(objective, MaskedAnswer) and objective.fill_token is None:
        objective = dataclasses.replace(objective, fill_token=ds.loaded_tokenizer.eos)
        model = model.clone(objective=objective)
    if not hasattr(getattr(objective, "noise", None), "visible"):
        raise UserError("cfg.model.objective must be an objective, and its noise a kind of noise.")
    is_unset = getattr(objective.noise, "mask_token", ...) is None
    if not is_unset or "noise" not in getattr(objective, "__dataclass_fields__", ()):
        return model
    noise = dataclasses.replace(objective.noise, mask_token=_mask_token(model, ds))
    return model.clone(objective=dataclasses.replace(objective, noise=noise))


def _mask_token(model: DiffusionModel, ds: TokenizedDataset) -> int | None:
    """Returns the backbone's mask, the tokenizer's, or else the first row that no text uses."""
    if (own := abilities_of(model.backbone).mask_token) is not None:
        return own
    tokenizer = ds.loaded_tokenizer
    if tokenizer.mask is not None:
        return tokenizer.mask
    return len(tokenizer.pieces) if len(tokenizer.pieces) < model.backbone.vocab_size else None


def datasets_of(evaluators: Iterable[Any]) -> list[TokenizedDataset]:
    """Lists each dataset once, however many evaluators share it."""
    found = (getattr(evaluator, "ds", None) for evaluator in evaluators)
    return list(dict.fromkeys(ds for ds in found if isinstance(ds, TokenizedDataset)))


def check(model: DiffusionModel, ds: TokenizedDataset, evaluators: Iterable[Any]) -> None:
    """`ds` is the training data."""
    others = datasets_of(evaluators)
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
    if positions := abilities_of(backbone).positions:
        reads_answers = getattr(model.objective, "encoder_weight", 0) > 0
        for each in (ds, *others):
            _check_positions(positions, each, reads_answers=reads_answers)
    if layout := backbone.layout:
        for each in (ds, *others):
            _check_layout(layout, each)


def check_training(model: DiffusionModel, losses: Mapping[str, Any], ds: "CanvasDataset") -> None:
    objective, name = model.objective, type(model.objective).__name__
    if getattr(objective, "reads_documents", False) != hasattr(ds, "sequence_len"):
        raise UserError(
            f"{name} cannot train on a {type(ds).__name__}. Raw text needs a PackedDataset and "
            "Elbo, as in configs/pretrain.py. Pairs need a CanvasDataset and another objective."
        )
    takes_any = hasattr(objective, "canvas_size") or getattr(objective, "num_canvases", 1) == 1
    if ds.batch_by_length and not takes_any:
        raise UserError(f"{name} needs all of its canvases. Turn train_ds.batch_by_length off.")
    if getattr(objective, "renaming", 0) and ds.batch_size == 1:
        raise UserError("renaming takes tokens from other examples. Raise train_ds.batch_size.")
    _check_recurrence(model, losses)


def check_devices(pretrained: Pretrained | None, allow_cpu: bool) -> None:
    """A driver that JAX cannot load leaves it on the CPU, where such a job would take months."""
    if allow_cpu or not pretrained or jax.default_backend() != "cpu":
        return
    shapes = parameters.shapes(pretrained.stated_config)
    if (size := sum(map(math.prod, shapes.values()))) > _CPU_WEIGHTS:
        raise UserError(
            f"{pretrained.source} has {size / 1e9:.0f} billion weights, and JAX sees no GPU or "
            'TPU. Install the extra (pip install ".[cuda]" or ".[tpu]"), see what `diffcanvas '
            "doctor` says, or pass --cfg.allow_cpu=True to run on the CPU all the same."
        )


def _check_layout(layout: Layout, ds: TokenizedDataset) -> None:
    empty = len(ds.admission.prompt_template.encode(""))
    answer_tokens = set(ds.answer_tokens()) - set(ds.loaded_tokenizer.stop_tokens)
    fits = (ds.num_canvases, ds.canvas_size, empty) == (1, layout.size, layout.prompt_start)
    if not fits or not answer_tokens <= set(layout.answer_tokens):
        raise UserError(
            f"The model's layout needs one canvas of {layout.size} tokens, the tokenizer that it "
            "was made for, and no text in the prompt template. Undo the change, or set "
            "--cfg.model.backbone.layout=None."
        )
    if (needed := layout.prompt_start + layout.size) > ds.prompt_len:
        raise UserError(
            f"In the model's layout the prompt has {needed} tokens, and the dataset's prompt_len "
            f"is {ds.prompt_len}."
        )


def _check_recurrence(model: DiffusionModel, losses: Mapping[str, Any]) -> None:
    """A sampler must not be given a carried state or a doubt that nothing has trained."""
    recurrence, name = abilities_of(model.backbone).recurrence, type(model.objective).__name__
    trains = getattr(model.objective, "trains_recurrence", False)
    if recurrence and (recurrence.carry or recurrence.doubt) and not trains:
        raise UserError(
            f"{name} trains neither the Recurrence's carried state nor its doubt. To keep only its "
            "loop, pass --cfg.model.backbone.recurrence.carry=False and "
            "--cfg.model.backbone.recurrence.doubt=False."
        )
    has_doubt = recurrence.doubt if recurrence else False
    if has_doubt and "doubt" in model.objective.loss_names and "preds.doubt" not in repr(losses):
        raise UserError(
            "No loss in cfg.train_losses reads preds.doubt, so the Recurrence's doubt would stay "
            f"untrained. Pass --cfg.train_losses={{}} to minimise all of {name}'s losses."
        )


def _unused_controls(ds: TokenizedDataset) -> set[int]:
    """Returns the control tokens that a model may lack, as Gemma 3 1B lacks its image token."""
    special, template = ds.loaded_tokenizer.special_ids, ds.admission.prompt_template.encode("")
    used = {special.bos, special.pad, special.mask, *special.stop_tokens, *template.tolist()}
    return set(ds.loaded_tokenizer.controls.values()) - used


def _check_canvases(objective: Objective, ds: TokenizedDataset) -> None:
    """An objective with a `canvas_size` takes any number of canvases."""
    name = type(objective).__name__
    field = "canvas_size" if hasattr(objective, "canvas_size") else "num_canvases"
    if (own := getattr(objective, field, 1)) != getattr(ds, field):
        raise UserError(
            f"The objective and the dataset disagree on {field}: {name} has {own}, and the "
            f"dataset {getattr(ds, field)}."
        )


def _check_positions(
    positions: LearnedPositions, ds: TokenizedDataset, *, reads_answers: bool
) -> None:
    context = ds.prompt_len + ((ds.num_canvases or 1) - (not reads_answers)) * ds.canvas_size
    if positions.context < context or positions.canvas_size != ds.canvas_size:
        raise UserError(
            f"The model has learned positions for a context of {positions.context} and a canvas of "
            f"{positions.canvas_size} tokens, and the data needs {context} and {ds.canvas_size}. "
            "Train with those as --cfg.model.backbone.positions.context and .canvas_size."
        )


def _check_mask(model: DiffusionModel, ds: TokenizedDataset) -> None:
    token, rows = getattr(model.objective.noise, "mask_token", None), model.backbone.vocab_size
    is_unset = getattr(model.objective.noise, "mask_token", ...) is None
    if is_unset and _mask_token(model, ds) != BUILT_IN_MASK:
        raise UserError(
            "Masking noise has no mask token from this tokenizer. Set the noise's mask_token, name "
            "one in the datasets' special_tokens, or give the model a row more than the "
            f"tokenizer's {len(ds.loaded_tokenizer.pieces)}."
        )
    own = abilities_of(model.backbone)
    if not own.is_causal:
        _check_masked_model(model, ds.loaded_tokenizer)
    if token not in (None, own.mask_token) and token >= rows:
        raise UserError(f"mask_token is {token}, and the model has only {rows} tokens.")


def _check_masked_model(model: DiffusionModel, tokenizer: Tokenizer) -> None:
    """Its mask is a token of the vocabulary, whose id the user may have had to look up."""
    mask, objective = cast(MaskedTransformer, model.backbone).mask, model.objective
    if isinstance(objective.noise, MaskingNoise) and objective.noise.mask_token != mask:
        raise UserError(
            f"The noise masks with token {objective.noise.mask_token}, and the model with {mask}. "
            "Set only --cfg.model.backbone.mask_token."
        )
    stated = model.pretrained and model.pretrained.stated_backbone.abilities.mask_token
    is_text = mask < len(tokenizer.pieces) and mask not in tokenizer.controls.values()
    if mask in tokenizer.stop_tokens or (is_text and mask not in (stated, tokenizer.mask)):
        raise UserError(
            f"mask_token is {mask}, which the tokenizer uses for {tokenizer.pieces[mask]!r}. Give "
            "the id of the model's mask as --cfg.model.backbone.mask_token."
        )
    fill = objective.fill_token if isinstance(objective, MaskedAnswer) else None
    if fill is not None and (fill == mask or fill >= model.backbone.vocab_size):
        raise UserError(f"fill_token is {fill}, which is the mask or lies beyond the vocabulary.")
