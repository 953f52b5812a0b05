"""What a job finds out about its data before the first step."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..common.errors import UserError
from ..common.limits import MAX_INPUT_TOKENS
from ..common.shapes import Int
from ..data.batching import survey
from ..data.batching.pipeline import CanvasDataset
from ..data.batching.shapes import canvases_for
from ..evaluation.evaluator import Evaluator
from ..evaluation.session import AnyEvaluator
from .compatibility import datasets_of
from .recipe import Recipe

type Links = Mapping[str, Sequence[str]]  # As in `Settings`.


def batched_datasets(recipe: Recipe) -> dict[str, CanvasDataset]:
    """The datasets whose answers must fit a batch, by their fields. A sampler reads no answers."""
    readers = [each for each in recipe.evals.values() if not isinstance(each, Evaluator)]
    return {"train_ds": recipe.train_ds} | _named(recipe, readers)


def admit(recipe: Recipe, links: Links, evaluators: Sequence[AnyEvaluator]) -> None:
    """Refuses a job that has records over its limits, with the flags under which it would run."""
    batched, faults = batched_datasets(recipe), []
    prompt, answer, skips = 0, 0, []
    for name, ds in (datasets := _named(recipe, evaluators) | batched).items():
        prompts, answers = ds.lengths.prompts, ds.lengths.answers
        if name not in batched:
            answers = np.zeros_like(answers)
        if ds.skip_long or not (long := ds.admission.too_long(prompts, answers)).any():
            continue
        faults.append(
            f"{long.sum():,} of the {len(long):,} records of {ds.source.name} are too long. The "
            f"first is {ds.refusal(int(long.argmax()))}"
        )
        possible = prompts <= MAX_INPUT_TOKENS
        prompt = max(prompt, prompts[possible].max(initial=0))
        answer = max(answer, answers[possible].max(initial=0))
        skips.append((f"--cfg.{name}.skip_long=True", possible.all()))
    if not faults:
        return
    sizes, ds = [], recipe.train_ds
    if prompt > min(each.prompt_len for each in datasets.values()):
        sizes += _flags(recipe, links, datasets, "prompt_len", max(prompt, ds.prompt_len))
    if answer > min(each.admission.answer_limit or answer for each in batched.values()):
        canvases = canvases_for(answer, ds.canvas_size)
        sizes += _flags(recipe, links, datasets, "num_canvases", canvases)
    advice = [f"To leave them out, add: {' '.join(flag for flag, _ in skips)}"]
    if sizes and not recipe.model.backbone.layout:
        still = [flag for flag, all_possible in skips if not all_possible]
        which = f"those whose prompts are within {MAX_INPUT_TOKENS:,} tokens" if still else "them"
        advice.insert(0, f"To keep {which}, add: {' '.join(sizes + still)}")
    raise UserError("\n".join([*faults, *advice]))


def describe(recipe: Recipe) -> str:
    """Says how much data the run will see."""
    ds = recipe.train_ds
    text, lengths = ds.describe(recipe.num_train_steps), ds.lengths.take(ds.fits)
    if ds.split_files:
        text += "\nA bare file has no splits, so about a tenth of it is held out to score."
    if ds.batch_by_length:
        shapes = len(ds.batcher.collator.shapes)
        text += f"\nBatches have {shapes} {'shapes' if shapes > 1 else 'shape'} to compile."
    if lengths.thoughts.any() and not ds.prompt.reply_with_thought:
        text += (
            f"\nThe prompt has no place for the thoughts of {lengths.thoughts.sum():,} records, so "
            "the model learns only their answers."
        )
    return text


def overlap(train: CanvasDataset, scored: CanvasDataset) -> bool:
    """Whether two datasets read some of the same records of one file."""

    def rows_by_file(ds: CanvasDataset) -> dict[str, np.ndarray]:
        return {str(source.paths): np.asarray(ds.selection(source)) for source in ds.source.sources}

    others = rows_by_file(scored)
    return any(
        np.isin(rows, others.get(file, ())).any() for file, rows in rows_by_file(train).items()
    )


def prompt_keys(ds: CanvasDataset, *others: np.ndarray | None) -> Int[np.ndarray, "prompts"]:
    """The sorted keys of the prompts that a run trains on, together with `others`."""
    own = survey.prompt_keys(ds.source, ds.sliced, ds.task)
    own = own[ds.fits] if ds.skip_long else own
    return np.unique(np.concatenate([own, *(keys for keys in others if keys is not None)]))


def warnings(train: CanvasDataset, evaluators: Sequence[AnyEvaluator]) -> Iterator[str]:
    if train.prompt_template and train.system_prompt:
        yield "system_prompt has no effect, since a prompt_template is the whole prompt."
    for ds in datasets_of(evaluators):
        readers = [e for e in evaluators if getattr(e, "ds", None) is ds]
        idle = [] if ds.training else ["augment", "num_workers"]
        if all(isinstance(reader, Evaluator) for reader in readers):  # They read no batches.
            idle += ["transforms"]
        for field in (field for field in idle if getattr(ds, field)):
            yield f"{field} has no effect on the dataset of {readers[0].name}."


def _named(recipe: Recipe, evaluators: Sequence[AnyEvaluator]) -> dict[str, CanvasDataset]:
    return {
        "eval_ds" if each.ds == recipe.eval_ds else f"evals.{each.name}.ds": each.ds
        for each in evaluators
        if isinstance(getattr(each, "ds", None), CanvasDataset)
    }


def _flags(
    recipe: Recipe, links: Links, datasets: Mapping[str, CanvasDataset], field: str, value: int
) -> list[str]:
    """Returns the flags that give a size to every part that has it."""
    fields = [f"{name}.{field}" for name in datasets]
    if hasattr(recipe.model.objective, field):
        fields.append(f"model.objective.{field}")
    if linked := links.get(f"aux.{field}"):
        fields = [f"aux.{field}", *(name for name in fields if name not in linked)]
    return [f"--cfg.{name}={value}" for name in fields]
