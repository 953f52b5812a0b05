"""Samples a request through the engine, and has the task score it. It needs no trainer."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from kauldron.utils import config_util

from ..common.errors import UserError
from ..common.host_arrays import continues
from ..common.limits import MAX_ANSWER_TOKENS
from ..common.phases import Phase, say
from ..common.ranges import Count, Integer, Rate, Share, check_value
from ..common.shapes import Int
from ..common.trees import describe
from ..data.batching.canvases import length_bucket, tight_width
from ..data.batching.tokenized import TokenizedDataset
from ..data.thoughts import Reply
from ..data.tokenizing.admission import Admitted
from ..model.backbone import Backbone, Params, abilities_of
from ..model.engine.driver import Driver, decoder_for
from ..model.engine.requests import Completion, Request
from ..model.engine.slots import Decoder
from ..model.likelihood import Likelihoods
from ..model.ops.quantized import FORMATS
from ..model.placement import for_sampling
from ..model.samplers import Autoregressive, Confidence, MostConfident, Sampler
from ..model.samplers.sampler import hides_prompt
from ..model.sampling_weights import fuse_all, quantize
from ..workdir.progress import Progress
from . import sampling, throughput, tracing
from .scorers.scores import Scorer, Scores, Unfinished

_TIMES = ("arrival", "first_canvas", "end")
_DEFAULT_TOKENS = 512  # For an untuned model, if its config leaves the sizes to the training data.
_RANGES = {
    "max_tokens": Count | None,
    "seed": Integer,
    "samples": Count,
    "temperature": Rate | None,
    "top_p": Share | None,
}
_ALL_ALIKE = (
    "drew the same answer every time. Either the model is sure, or the sampler leaves nothing to "
    "chance. Give it a temperature."
)


class Predictor(config_util.BaseConfig, config_util.UpdateFromRootCfg):
    """Answers prompts. Configs name `Evaluator`, which adds what a trainer needs.

    The dataset's batch size is the number of requests that the engine runs together.

    Attributes:
      sampler, scorer: how answers are made, and how they are judged.
      ds: the default is the trainer's `eval_ds`.
      answer_tokens_only: compute logits only for the tokens that the task lists.
      seed: the sampler's. The default is the trainer's.
      fuse_lora: sample from a second copy of the weights, with the LoRA added in. This is faster.
      quantize: "int8" or "fp8" samples from such a copy in 8 bits. On a CPU, int8 is the fastest.
      dtype: the type of the arithmetic, in place of the backbone's.
      cache_opening: encode the prefix that all prompts share, such as a system turn, only once.
      approximate_cache: a `Bidirectional` model reads the whole sequence once for each canvas, and
        not in every pass. That is much faster, and changes some answers.
      samples: how many answers to draw for each example. More than one adds pass@k and the
        accuracy of a majority vote to the figures of the first answer.
      max_tokens: the longest answer. The default is as many tokens as the dataset's canvases hold.
      temperature, top_p: how tokens are drawn. By default that is left to the sampler, and most
        take the likeliest. A `top_p` below 1 without a temperature means a temperature of 1.
      name, base_cfg: its key in `cfg.evals`, and the built config, which has the model.
    """

    sampler: Sampler | Autoregressive
    scorer: Scorer
    ds: TokenizedDataset = config_util.ROOT_CFG_REF.eval_ds
    answer_tokens_only: bool = False
    seed: int = config_util.ROOT_CFG_REF.seed
    fuse_lora: bool = False
    quantize: str | None = None
    dtype: str | None = None
    cache_opening: bool = False
    approximate_cache: bool = False
    samples: int = 1
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    name: str = "eval"
    base_cfg: Any = dataclasses.field(default=config_util.ROOT_CFG_REF, repr=False)

    @property
    def answer_limit(self) -> int:
        held = self.ds.num_canvases and self.ds.num_canvases * self.ds.canvas_size
        return self.max_tokens or held or _DEFAULT_TOKENS

    @property
    def draws(self) -> bool:
        """Whether it has a temperature above 0, in place of what the sampler would do."""
        return bool(self._temperature)

    @property
    def most_tokens(self) -> int:
        """The longest answer that the model has positions for, and that the sampler can write."""
        backbone = self.base_cfg.model.backbone
        if backbone.layout or abilities_of(backbone).positions or hides_prompt(self.sampler):
            return (self.ds.num_canvases or 1) * self.ds.canvas_size
        return MAX_ANSWER_TOKENS

    def sampler_settings(self) -> dict[str, str]:
        """Returns the sampler's class and its fields, as text."""
        fields = getattr(self.sampler, "__dict__", {}).items()
        described = {name: describe(value) for name, value in fields if name[0] != "_"}
        return {"sampler": type(self.sampler).__name__} | described

    def decoder(self) -> Decoder:
        for field, allowed in _RANGES.items():
            check_value(f"evals.{self.name}.{field}", getattr(self, field), allowed)
        if self.quantize not in (None, *FORMATS):
            raise UserError(f"quantize must be {' or '.join(FORMATS)}, not {self.quantize!r}.")
        if not isinstance(self.ds, TokenizedDataset):
            raise UserError(f"{self.name} needs a CanvasDataset. Set cfg.eval_ds.")
        if not (isinstance(self.sampler, Autoregressive) or hasattr(self.sampler, "move")):
            raise UserError(f"The sampler of {self.name} is no sampler: {self.sampler!r:.80}.")
        if getattr(self.sampler, "verifier", None) and "verifier" not in self.name:
            raise UserError(f"{self.name} consults the task's rules: put 'verifier' in its name.")
        answer_tokens = self.ds.answer_tokens() if self.answer_tokens_only else None
        if answer_tokens == ():
            raise UserError(f"{self.name} asks for answer tokens, and this task lists none.")
        if (self.max_tokens or 0) > self.most_tokens:
            raise UserError(f"max_tokens can be at most {self.most_tokens:,} for this model.")
        can_steer = getattr(self.sampler, "steerable", False)
        if self.draws and not can_steer:
            raise UserError(
                f"The {type(self.sampler).__name__} sampler takes no temperature or top_p. "
                "Choose another evaluator with --eval_name."
            )
        objective = self.base_cfg.model.objective
        if hides_prompt(self.sampler) and not getattr(objective, "prompt_dropout", 0):
            raise UserError(
                f"{self.name} hides the prompt, and the model never trains without one. Set its "
                "sampler's hides_prompt to False, or train with Denoising(prompt_dropout=0.3)."
            )
        backbone = self.base_cfg.model.backbone
        if self.cache_opening and abilities_of(backbone).clean_attention == "full":
            raise UserError("cache_opening saves nothing where the prompt attends to the answer.")
        return decoder_for(
            backbone=dataclasses.replace(backbone, dtype=self.dtype) if self.dtype else backbone,
            noise=objective.noise,
            sampler=self.sampler,
            canvas_size=self.ds.canvas_size,
            approximate_cache=self.approximate_cache,
            max_tokens=self.answer_limit,
            stop_tokens=self.ds.admission.replies.stop_tokens,
            answer_tokens=answer_tokens,
            steerable=can_steer and self._temperature is not None,
        )

    def request(self, prompt: Int[np.ndarray, "length"], **changes: Any) -> Request:
        """Returns the engine's request for a prompt, with this evaluator's settings."""
        own: dict[str, Any] = {
            "max_tokens": self.answer_limit,
            "temperature": self._temperature,
            "top_p": 1.0 if self.top_p is None else self.top_p,
            "seed": self.seed,
        }
        return Request(prompt, **own | changes)

    def weights(self, params: Params) -> Params:
        """Returns the weights that it samples from."""
        if self.quantize:
            with Phase("rounding the weights"):
                return quantize(params, self.decoder().backbone.input_axes, self.quantize)
        if not self.fuse_lora:
            return params
        with Phase("merging the LoRA"):
            return fuse_all(params, self.decoder().backbone)

    def slots_for(self, weights: Params, answers: int) -> int:
        """Returns the batch size for so many answers. It must divide over the devices."""
        ways = for_sampling(self.decoder().backbone, weights, self.base_cfg.mesh)[0].example_ways
        return -(-min(self.ds.batch_size, answers) // ways) * ways

    def shared_prefix(self) -> tuple[int, ...]:
        return self.ds.shared_prefix if self.cache_opening else ()

    def prefill(self, lengths: Iterable[int], share_prefix: bool) -> dict[str, Any]:
        """Returns the engine's arguments for prompts of these lengths."""
        limit, prefix = self.ds.admission.prompt_limit, self.shared_prefix()
        if prefix and share_prefix:
            sizes = {tight_width(n, len(prefix), limit) - len(prefix) for n in set(lengths)}
            return {"buckets": sizes, "shared_prefix": prefix}
        return {"buckets": {length_bucket(n, limit) for n in set(lengths)}}

    def driver(self, params: Params, request: Admitted, **options: Any) -> Driver:
        """Returns an engine for just these prompts. `options` replace its arguments."""
        weights, prefix = self.weights(params), self.shared_prefix()
        shares = bool(prefix) and all(continues(prompt, prefix) for prompt in request.prompts)
        slots = self.slots_for(weights, len(request.prompts) * self.samples)
        options = {"slots": slots} | self.prefill(map(len, request.prompts), shares) | options
        with Phase("preparing the sampler"):
            return Driver.ready(self.decoder(), weights, mesh=self.base_cfg.mesh, **options)

    def reply(self, prompt: Int[np.ndarray, "length"], done: Completion) -> Reply:
        """Decodes an answer. It is `Unfinished` if the limit on its length has cut it."""
        replies, task = self.ds.admission.replies, self.ds.task
        if task.is_raw_text:
            text, thought = replies.spell(done.tokens, after=prompt.tolist()), None
        else:
            text, thought = replies.decode(done.tokens)
        return Reply(text if done.stopped or task.is_complete(text) else Unfinished(text), thought)

    def judge(self, request: Admitted, done: Sequence[Completion]) -> Scores:
        replies = list(map(self.reply, request.prompts, done))
        texts = [text for text, _ in replies]
        scores = self.scorer.score(request.examples, texts)
        rows = [
            row
            | ({} if thought is None else {"thought": thought})
            | {"finish_reason": "length" if isinstance(text, Unfinished) else "stop"}
            | {"steps": answer.steps}
            for row, text, (_, thought), answer in zip(
                scores.rows, texts, replies, done, strict=True
            )
        ]
        return Scores(scores.metrics, rows)

    def score(self, driver: Driver, request: Admitted, progress: Progress | None = None) -> Scores:
        count, quiet = len(request.prompts), jax.process_index() > 0
        done = self.completions(driver, request, progress)
        scores, *others = (self.judge(request, draw) for draw in itertools.batched(done, count))
        speed = throughput.measure(done)
        if others:
            scores = sampling.combine([scores, *others], self.scorer)
            speed["examples_per_second"] /= self.samples
            if scores.metrics["distinct_answers"] == 1 and not quiet:
                say(f"Warning: {self.name} {_ALL_ALIKE}")
        layout = driver.engine.decoder.backbone.layout
        settings = {
            "unfinished": sum(row["finish_reason"] == "length" for row in scores.rows),
            "compile_seconds": driver.engine.compile_seconds,
            "layout": int(layout is not None),
            "answer_tokens_only": int(self.answer_tokens_only or layout is not None),
        }
        if self.ds.skip_long:
            settings["too_long"] = request.too_long
        if isinstance(self.sampler, Confidence | MostConfident):
            settings["threshold"] = self.sampler.threshold
        return Scores(scores.metrics | speed | settings, scores.rows)

    def completions(
        self, driver: Driver, request: Admitted, progress: Progress | None
    ) -> list[Completion]:
        """Samples every draw of every prompt, apart from those that `progress` has."""
        count, quiet = len(request.prompts), jax.process_index() > 0
        done = {row["index"]: row for row in progress.read()} if progress else {}
        if len(set(multihost_utils.process_allgather(np.array([len(done)])).ravel())) > 1:
            done = {}  # The processes share no folder, and must all sample the same requests.
        if done and not quiet:
            say(f"{self.name} goes on after {len(done):,} saved answers.")
        left = [index for index in range(count * self.samples) if index not in done]
        earlier = max((row["end"] for row in done.values()), default=0.0)

        def rows() -> Generator[dict[str, Any]]:
            asked = [self.request(request.prompts[i % count], draw=i // count) for i in left]
            for each in driver.stream(asked):
                # The clock goes on from where the interrupted call's stopped.
                times = {name: getattr(each, name) + earlier for name in _TIMES}
                yield vars(each) | times | {"index": left[each.index]}

        stream = progress.saving(rows()) if progress else rows()
        phase = Phase("sampling", count * self.samples, "answers", done=len(done))
        with phase, contextlib.closing(stream):
            done |= {row["index"]: row for row in phase.each(stream)}
        return [Completion(**done[index]) for index in sorted(done)]

    def passes(self, driver: Driver, prompt: Int[np.ndarray, "length"]) -> list[tracing.Step]:
        """Returns what each pass did on the way to a prompt's answer."""
        return tracing.as_data(driver.trace(self.request(prompt)), self.ds)

    @property
    def _temperature(self) -> float | None:
        if self.temperature is None and self.top_p is not None and self.top_p < 1:
            return 1.0
        return self.temperature


def likelihoods_of(
    built: Any, backbone: Backbone, weights: Callable[[], Params], canvas_size: int
) -> Likelihoods:
    """Returns the likelihoods of a built config's model. `backbone` may have another dtype."""
    model = built.model
    return Likelihoods(
        backbone,
        weights,
        noise=model.objective.noise,
        canvas_size=canvas_size,
        trained_encoder=bool(model.pretrained or getattr(model.objective, "encoder_weight", 0)),
        mesh=built.mesh,
    )
