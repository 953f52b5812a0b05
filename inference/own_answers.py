"""Relabels prompts with a run's own answers, which is the training set of a distillation."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from ..common.errors import UserError
from ..common.host_arrays import digest, remixed
from ..common.phases import Phase
from ..common.ranges import Count, Whole, check_fields
from ..common.shapes import Int
from ..common.storage.files import reach
from ..common.trees import short_hash
from ..data.batching import survey
from ..data.examples import Examples, concatenate
from ..data.importing import user_input
from ..data.store import manifest, mixture
from ..data.store.generated import write_once
from ..data.store.source import EmptySplitError
from ..data.task import Task
from ..data.tokenizing.admission import Admitted
from ..evaluation.predictor import Predictor
from ..evaluation.scorers.scores import Unfinished
from ..model.engine.requests import Completion
from ..training.logs.messages import say
from .run import Run
from .source import Source

_FOLDER = "own_answers"


@dataclasses.dataclass(frozen=True, kw_only=True)
class OwnAnswers:
    """A `default_data` source. Its dataset is kept in the answering run's workdir, and made once.

    Attributes:
      workdir, step, ema: the weights that answer.
      checkpoint: where that run's base checkpoint is now, if it has one.
      data: has the prompts: a dataset, whose training split is read, or any file that `predict`
        takes. Its answers are not read. The default is the run's own training data.
      scored: the evaluation data, if it is not the run's. None of its prompts is taken.
      count: the most prompts to train on. They are a fixed random sample, without repeats.
      held_out: so many more, and at most a tenth of all, become the dataset's `eval` split.
      skip_long: leave out the prompts that are too long. By default they raise an error.
      sampler: replaces that of the run's first evaluator.
      slots: how many prompts are answered at once.
    """

    workdir: str
    step: Whole
    ema: bool = False
    checkpoint: str | None = None
    data: str | None = None
    scored: str | None = None
    count: Count = 10_000
    held_out: Whole = 200
    skip_long: bool = False
    sampler: Any = None
    slots: Count = 64

    def __post_init__(self) -> None:
        check_fields(self)

    def make(self) -> str:
        return self._folder

    @functools.cached_property
    def _folder(self) -> str:
        moved = {"aux.checkpoint": self.checkpoint} if self.checkpoint else {}
        run = Run(Source(None, {"workdir": self.workdir} | moved), self.step, ema=self.ema)
        teacher, task = self._teacher(run), run.parts.train_ds.task
        with Phase("choosing the prompts"):
            wanted, scored = self.count + self.held_out, self._scored_keys(run)
            request = teacher.ds.request(_sample(self._prompts(run), task, wanted, scored))
        weights = [run.source.workdir.run_id, self.step, self.ema]
        settings = [repr(teacher.sampler), teacher.answer_limit, self.held_out]
        key = short_hash([weights, settings, digest(request.prompts)])
        if not ((folder := run.workdir / _FOLDER / key) / manifest.NAME).exists():
            is_writer = jax.process_index() == 0
            progress = run.source.workdir.progress(self.step, key, is_writer=is_writer)
            with Phase("answering the prompts"):
                done = teacher.completions(teacher.driver(run.weights, request), request, progress)
            examples = self._labelled(teacher, request, done)
            if is_writer:
                write_once(folder, task, lambda: [examples], eval_fraction=0)
            progress.delete()
            multihost_utils.sync_global_devices("relabelled")
        return str(folder)

    def _teacher(self, run: Run) -> Predictor:
        first = run.sampling()
        ds = dataclasses.replace(
            run.parts.train_ds, batch_size=self.slots, skip_long=self.skip_long
        )
        greedy: Any = {"samples": 1, "temperature": None, "top_p": None}
        # The arithmetic is that of training, which is the chip's fastest.
        return first.replace(ds=ds, sampler=self.sampler or first.sampler, dtype=None, **greedy)

    def _prompts(self, run: Run) -> Iterable[Examples]:
        ds = run.parts.train_ds
        if not self.data:
            return ds.scan()
        if mixture.parse(self.data) or user_input.is_dataset(self.data):
            return ds.whole(self.data).scan()
        return user_input.read(self.data, ds.task, need_answers=False)

    def _scored_keys(self, run: Run) -> Int[np.ndarray, "prompts"]:
        """Covers the whole of an evaluation split, and not only the sample that a job scores."""
        if ds := run.parts.eval_ds:
            with contextlib.suppress(EmptySplitError):
                is_other = self.scored not in (None, ds.bagz_path)
                if is_other or all(source.is_split for source in ds.source.sources):
                    ds = ds.whole(self.scored or ds.bagz_path)
                return survey.prompt_keys(ds.source, ds.sliced, ds.task)
        return np.zeros(0, np.uint64)

    def _labelled(self, teacher: Predictor, request: Admitted, done: list[Completion]) -> Examples:
        """Leaves out the answers that could be no record of the task."""
        ds, replies = teacher.ds, list(map(teacher.reply, request.prompts, done))
        examples = dataclasses.replace(
            request.examples,
            answers=[reply.answer for reply in replies],
            thoughts=[reply.thought or "" for reply in replies],
            other_answers=(),
        )
        encoded = ds.admission.replies.encode(examples.answers, examples.thoughts)
        kept = [
            i
            for i, text in enumerate(examples.answers)
            if not isinstance(text, Unfinished)
            and not ds.admission.too_long(0, len(encoded[i]))
            and text.strip()
            and _is_valid(ds.task, examples.take([i]))
        ]
        fault = "unfinished, empty or not a valid record of the task"
        if not kept:
            raise UserError(
                f"Every answer of {self.workdir} is {fault}. Train it for longer first."
            )
        left_out = f" The others are {fault}." if len(kept) < len(done) else ""
        say(f"{self.workdir} has answered {len(kept):,} of {len(done):,} prompts.{left_out}")
        held_out = np.arange(len(kept)) < min(self.held_out, len(kept) // 10)
        return dataclasses.replace(examples.take(kept), held_out=held_out.tolist())


def split_of(data: str | None, otherwise: str | None) -> str | None:
    """Returns `data` if it is a dataset with an evaluation split. A file of prompts has none."""
    if not data or str(data).startswith("hf://"):
        return otherwise
    paths = [part.path for part in mixture.parse(data)] or [data]
    listings = (manifest.locate(reach(path), manifest.NAME) for path in paths)
    has_splits = all(path.exists() and manifest.read(path).count("eval") for path in listings)
    return data if has_splits else otherwise


def _sample(
    chunks: Iterable[Examples], task: Task, count: int, excluded: Int[np.ndarray, "prompts"]
) -> Examples:
    """Takes the prompts with the smallest hashes. It never holds many more than `count`."""

    def smallest(examples: Examples) -> Examples:
        keys = task.prompt_keys(examples)
        first = np.unique(remixed(keys), return_index=True)[1]  # `convert` has split by the keys.
        taken = examples.take(first[~np.isin(keys[first], excluded)][:count].tolist())
        places = list(map(taken.where, range(len(taken))))  # Its `where` holds all of `examples`.
        return dataclasses.replace(taken, where=places.__getitem__)

    held: list[Examples] = []
    for chunk in chunks:
        held.append(chunk)
        if sum(map(len, held)) > 4 * count:
            held = [smallest(concatenate(held))]
    if not held or not len(sample := smallest(concatenate(held))):
        raise UserError("There is no prompt to train on, apart from those of the evaluation data.")
    return sample


def _is_valid(task: Task, example: Examples) -> bool:
    with contextlib.suppress(UserError):
        task.check(example)
        return True
    return False
