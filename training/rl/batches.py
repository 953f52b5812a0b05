"""Makes a step's batch: it draws attempts at the step's prompts, rewards them, and pads them.

All of that depends only on the weights, the seed and the step, so a resumed job does the same.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...common.errors import UserError
from ...data.batching.batcher import Texts, TrainingBatcher
from ...data.batching.canvases import Batch, Collator, length_bucket, rounded_up
from ...data.batching.shapes import canvases_for
from ...data.conversations import transcript
from ...data.store.source import read_examples
from ...evaluation.predictor import Predictor
from ...evaluation.scorers.reward import Reward
from ...evaluation.scorers.text import TextScorer
from ...model.backbone import Params
from ...model.engine.driver import Driver
from ...model.engine.engine import Engine
from ...model.engine.slots import Decoder
from ...model.objectives.policy_gradient import REPLAY, check_replayable
from ...model.samplers.recorder import Recorder
from ...workdir.logs import Row
from ..recipe import Recipe
from . import attempts as attempts_lib
from .groups import Groups
from .replays import Sizes, replay_of
from .settings import Reinforcement


class Drawn(NamedTuple):
    """A step's batch, the figures of its attempts, and one prompt's best and worst attempt."""

    batch: Batch
    figures: dict[str, float]
    sample: Row | None


class Batches:
    """Creating it refuses a job that cannot be replayed. It needs no data or weights for that."""

    def __init__(self, recipe: Recipe, settings: Reinforcement) -> None:
        self.settings, self._recipe, self._ds = settings, recipe, recipe.train_ds
        if self._ds.task.is_raw_text:
            raise UserError("Reinforcement learning needs prompts, and this data is raw text.")
        check_replayable(recipe.model.backbone, settings.sampler)
        self._reward = Reward(settings.reward, self._ds.task)
        self.predictor = Predictor(
            name="reinforcement",
            sampler=settings.sampler,
            scorer=TextScorer(),  # It scores nothing.
            ds=dataclasses.replace(self._ds, batch_size=settings.slots),
            seed=recipe.seed,
            max_tokens=settings.max_tokens,
            temperature=1.0,
            cache_opening=True,
            fuse_lora=settings.fuse_lora,
            base_cfg=recipe,
        )
        if (held := self._ds.admission.answer_limit) and (settings.max_tokens or 0) > held:
            raise UserError(f"Reinforcement.max_tokens is over the {held:,} that train_ds holds.")
        self.decoder: Decoder = self.predictor.decoder()
        if not settings.trains_encoder:
            recorder = Recorder(self.decoder.sampler, self._ds.canvas_size)
            self.decoder = dataclasses.replace(self.decoder, sampler=recorder)
        self._engine: Engine | None = None

    def check_data(self) -> None:
        """Refuses a reward, or demonstrations, that the training data cannot serve."""
        ds, shown = self._ds, self.settings.demonstrations
        if ds.num_workers:
            raise UserError("Reinforcement learning uses no workers. Set train_ds.num_workers=0.")
        self._reward.check(ds.batcher.examples(0))
        if shown and not all(read_examples(ds.source, ds.task, ds.rows[: min(shown, 64)]).answers):
            raise UserError(
                f"{ds.bagz_path} has no answers to take as demonstrations. For a file, name their "
                "column with --cfg.aux.response_column."
            )

    def describe(self, steps: int) -> str:
        own, prompts = self.settings, len(self._ds.rows)
        part = "encoder" if own.trains_encoder else "denoiser"
        first = ""
        if own.start:
            shown = min(own.demonstrations, prompts)
            first = f"{min(own.start, steps):,} steps will train on {shown:,} demonstrations. Then "
        return (
            f"{first}{max(0, steps - own.start):,} steps will each draw {own.group} attempts at "
            f"{self._ds.batch_size:,} of {prompts:,} prompts, with {type(own.sampler).__name__}. "
            f"The reward {own.reward} trains the {part}, beside a supervised loss on each prompt's "
            "best attempt."
        )

    def slots(self, weights: Params) -> int:
        return self.predictor.slots_for(weights, self._ds.batch_size * self.settings.group)

    def sizes(self, prompt: int | None = None, answer: int | None = None) -> Sizes:
        """Returns the shape for a longest prompt and answer. By default it is the largest."""
        ds, own, canvases = self._ds, self.settings, self.decoder.num_canvases
        width = ds.prompt_len
        if prompt and ds.batch_by_length:
            width = length_bucket(prompt, self._longest_prompt)
        elif prompt and ds.bucket_prompts:
            width = length_bucket(prompt, width)
        if answer is not None:
            canvases = min(canvases, rounded_up(canvases_for(answer, ds.canvas_size)))
        passes = None
        if not own.trains_encoder:
            passes = min(own.replayed_passes, canvases * self.decoder.sampler.steps)
        length = canvases * ds.canvas_size
        return Sizes(ds.batch_size, own.group, width, length, ds.canvas_size, passes)

    def widest(self) -> Batch:
        """Returns an empty batch in the largest shape that a step can have."""
        sizes = self.sizes(self._longest_prompt)
        prompts = [np.zeros(sizes.prompt, np.int32)] * sizes.prompts
        supervised: Any = self._imitations(prompts, [None] * sizes.prompts, sizes, 0)
        return self._ds.host_shard(supervised | {REPLAY: sizes.blank()})

    def at(self, step: int, weights: Params) -> Drawn:
        """Returns this process's rows of the batch. Every process draws all of the attempts."""
        ds, own = self._ds, self.settings
        if step < own.start:
            return Drawn(ds.host_shard(self._demonstrator(step)), {}, None)
        asked = ds.admission.admit(ds.batcher.examples(step), answers=False)
        prompts = [prompt for prompt in asked.prompts for _ in range(own.group)]
        requests = [
            self.predictor.request(prompt, draw=step * len(prompts) + i, recorded=True)
            for i, prompt in enumerate(prompts)
        ]
        attempts = attempts_lib.draw(self._driver(self.predictor.weights(weights)), requests)
        done = [each.completion for each in attempts]
        texts = [reply.answer for reply in map(self.predictor.reply, prompts, done)]
        groups = Groups.of(attempts, self._reward(asked.examples, texts, own.group), own)

        sizes = self.sizes(max(map(len, prompts)), int(groups.tokens.max()))
        rng = np.random.default_rng([self._recipe.seed, step, 3])
        replay = replay_of(asked.prompts, attempts, groups.advantages / len(done), sizes, rng)
        answers = [None if i is None else done[i].tokens for i in groups.best]
        supervised: Any = self._imitations(asked.prompts, answers, sizes, step)
        row, extremes = groups.extremes(texts)
        sample = {"prompt": transcript(asked.examples.turns(row)), "attempts": extremes}
        return Drawn(ds.host_shard(supervised | {REPLAY: replay}), groups.figures, sample)

    def _driver(self, weights: Params) -> Driver:
        """Its batch has one width, so that an answer never depends on what has been compiled."""
        if not self._engine:
            ds, lengths = self._ds, self._ds.lengths.take(self._ds.fits)
            self._engine = Engine(
                self.decoder,
                weights,
                slots=self.slots(weights),
                widths=(),
                longest=self._longest_prompt if ds.augment else None,
                reuses_prompt=True,
                mesh=self._recipe.mesh,
                **self.predictor.prefill(lengths.prompts.tolist(), bool(lengths.shared.all())),
            )
        return Driver(self._engine, weights)

    @functools.cached_property
    def _longest_prompt(self) -> int:
        """An augmentation may make a prompt longer than any record's."""
        ds = self._ds
        return ds.admission.prompt_limit if ds.augment else int(ds.lengths.prompts[ds.fits].max())

    @functools.cached_property
    def _demonstrator(self) -> TrainingBatcher:
        rows = self._ds.rows[: self.settings.demonstrations]
        return dataclasses.replace(self._ds.batcher, parts=[rows], weights=())

    def _imitations(
        self, prompts: Texts, answers: Sequence[list[int] | None], sizes: Sizes, step: int
    ) -> Batch:
        """Returns a supervised batch. A row that has no answer scores nothing."""
        ds = self._ds
        collator = Collator(
            prompt_len=sizes.prompt,
            num_canvases=sizes.answer // sizes.canvas,
            canvas_size=sizes.canvas,
            eos=ds.admission.replies.end,
            pad=ds.loaded_tokenizer.pad,
            shared_prefix=ds.batcher.collator.shared_prefix,
        )
        if not ds.batch_by_length:  # The objective may need all of its canvases.
            collator = dataclasses.replace(collator, num_canvases=ds.batcher.collator.num_canvases)
        tokens = [np.array(each or [], np.int32) for each in answers]
        batch = dataclasses.replace(ds.batcher, collator=collator).collate(prompts, tokens, step)
        is_used = np.array([[each is not None] for each in answers])
        return batch | {x: batch[x] & is_used for x in ("canvas_mask", "encoder_target_mask")}
