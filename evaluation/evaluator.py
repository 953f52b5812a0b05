"""The one evaluator: it samples a request through the engine, and has the task score it."""

import dataclasses
import html
import itertools
import re
import sys
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import tqdm
from kauldron import kd
from kauldron.evals import run_strategies
from kauldron.utils import config_util

from ..common.errors import UserError
from ..common.ranges import Count, Integer, check_value
from ..common.shapes import Int
from ..data.batching.canvases import length_bucket, tight_width
from ..data.batching.pipeline import CanvasDataset
from ..data.tokenizing.admission import Admitted
from ..data.tokenizing.thoughts import read_reply
from ..model.backbone import Params
from ..model.engine.causal_slots import CausalDecoder
from ..model.engine.engine import Completion, Engine, begins_with
from ..model.engine.slots import Decoder
from ..model.lora import fuse_all
from ..model.placement import for_sampling
from ..model.samplers import Autoregressive, Confidence, Sampler
from . import provenance, sampling, throughput, tracing
from .publishing import Outcome, publish
from .scorers.scores import Scorer, Scores

_SAMPLES = 4
_ALL_ALIKE = (
    "drew the same answer every time. Either the model is sure, or the sampler leaves nothing to "
    "chance; docs/evaluation.md lists those that do."
)


@dataclasses.dataclass(frozen=True)
class AtEnd(run_strategies.RunStrategy):
    """Runs after the last checkpoint is safe, not inside Kauldron's loop."""

    def should_eval_in_train(self, step: int) -> bool:
        return False


class Evaluator(kd.evals.EvaluatorBase):
    """Scores every record once. The dataset's batch size is the engine's number of slots.

    Attributes:
      sampler, scorer: how answers are made, and judged.
      ds: by default the trainer's `eval_ds`.
      run: `kd.evals.EveryNSteps(n)` also evaluates during training.
      answer_tokens_only: compute logits just for the tokens that the task lists.
      fuse_lora: sample from a second copy of the weights, with the LoRA added in. It is faster.
      dtype: of the arithmetic, in place of the backbone's.
      cache_opening: encode a template's system turn once, and not for each prompt.
      seed: of the sampler; by default the trainer's.
      samples: how many answers to draw for each example. More than one adds pass@k and the
        majority's accuracy to the figures of the first.
      optional: it gives way to overrides that were written without it. It is left out if its
        sampler does not suit the model's noise, and is no default if they set up only the next one.
    """

    sampler: Sampler | Autoregressive
    scorer: Scorer
    ds: CanvasDataset = config_util.ROOT_CFG_REF.eval_ds
    run: run_strategies.RunStrategy = AtEnd()
    answer_tokens_only: bool = False
    seed: int = config_util.ROOT_CFG_REF.seed
    fuse_lora: bool = False
    dtype: str | None = None
    cache_opening: bool = False
    samples: int = 1
    optional: bool = False

    def evaluate(self, state: kd.train.TrainState, step: int) -> Outcome:
        """Scores the dataset, and writes the result and the report into the workdir."""
        with jax.transfer_guard("allow"):
            params = self.base_cfg.model.weights(state.params, state.collections)
            outcome = self.measure(params, self.ds.request(), step)
            publish([outcome], params, step, self.base_cfg.workdir)
        return outcome

    def measure(
        self,
        params: Params,
        request: Admitted,
        step: int,
        dataset: str | None = None,
        *,
        trace: bool = True,
        file: str | None = None,
    ) -> Outcome:
        """Samples, scores and logs.

        Args:
          dataset, file: for examples that are not from `ds`, their TensorBoard tag and source.
        """
        engine = self.engine(params, request)
        scores = self.score(engine, request)
        if jax.process_index() == 0:
            self.log(step, scores, dataset)
        traced = {}
        if trace:
            # A solved example that took more steps than most shows the most.
            effort = [(row["correct"], row["steps"]) for row in scores.rows]
            shown = sorted(range(len(effort)), key=effort.__getitem__)[len(effort) * 9 // 10]
            passes = self.passes(engine, request.prompts[shown])
            course = list(map(tracing.summary, passes))
            traced = {"row": shown, "steps": tracing.some_of(passes), "course": course}
        own = (self.name, self.sampler, self.scorer, self.seed, self.answer_tokens_only)
        settings = describe(
            (
                *own,
                self.ds.batch_size,
                *filter(None, (self.dtype, self.fuse_lora, self.cache_opening)),
                *[f"{self.samples} samples"] * (self.samples > 1),
            )
        )
        settings += repr([self.base_cfg.model.identity(), request.examples.answers]).encode()
        settings += b"".join(repr(others).encode() for others in request.examples.other_answers)
        return Outcome(
            name=self.name,
            metrics=scores.metrics,
            settings=settings + b"".join(prompt.tobytes() for prompt in request.prompts),
            sampler=repr(self.sampler),
            rows=scores.rows,
            examples=provenance.listed(request.examples),
            trace=traced,
            setup={
                "data": dataclasses.asdict(provenance.of(request.examples, self.ds, file)),
                "budget": int(getattr(self.sampler, "steps", 0)) or None,
                "settings": self._settings(),
            },
        )

    def _settings(self) -> dict[str, str]:
        """For a reader: what may set its figures apart from another evaluator's."""
        own = ("scorer", "seed", "samples", "answer_tokens_only", "fuse_lora", "dtype")
        fields = getattr(self.sampler, "__dict__", {})
        values = {name: x for name, x in fields.items() if not name.startswith("_")}
        values |= {name: getattr(self, name) for name in (*own, "cache_opening")}
        values |= {name: getattr(self.ds, name) for name in ("batch_size", "num_canvases")}
        return {"sampler": type(self.sampler).__name__} | {n: _brief(x) for n, x in values.items()}

    def decoder(self) -> Decoder:
        check_value(f"evals.{self.name}.seed", self.seed, Integer)
        check_value(f"evals.{self.name}.samples", self.samples, Count)
        if not isinstance(self.ds, CanvasDataset):
            raise UserError(f"{self.name} needs a CanvasDataset. Set cfg.eval_ds.")
        if not (isinstance(self.sampler, Autoregressive) or hasattr(self.sampler, "move")):
            raise UserError(f"The sampler of {self.name} is no sampler: {self.sampler!r:.80}.")
        if getattr(self.sampler, "verifier", None) and "verifier" not in self.name:
            raise UserError(f"{self.name} consults the task's rules: put 'verifier' in its name.")
        answer_tokens = self.ds.answer_tokens() if self.answer_tokens_only else None
        if answer_tokens == ():
            raise UserError(f"{self.name} asks for answer tokens, and this task lists none.")
        backbone = self.base_cfg.model.backbone
        kind: Any = CausalDecoder if isinstance(self.sampler, Autoregressive) else Decoder
        return kind(
            backbone=dataclasses.replace(backbone, dtype=self.dtype) if self.dtype else backbone,
            noise=self.base_cfg.model.objective.noise,
            sampler=self.sampler,
            canvas_size=self.ds.canvas_size,
            num_canvases=self.ds.num_canvases,
            stop_tokens=self.ds.loaded_tokenizer.stop_tokens,
            answer_tokens=answer_tokens,
        )

    def engine(self, params: Params, request: Admitted, slots: int = 0, **options: Any) -> Engine:
        decoder, mesh = self.decoder(), self.base_cfg.mesh
        params = fuse_all(params, decoder.backbone) if self.fuse_lora else params
        ways = for_sampling(decoder.backbone, params, mesh)[0].example_ways
        answers = len(request.prompts) * self.samples
        slots = slots or -(-min(self.ds.batch_size, answers) // ways) * ways
        limit, lengths = self.ds.admission.prompt_limit, set(map(len, request.prompts))
        sizes = {length_bucket(length, limit) for length in lengths}
        shared_prefix = self.ds.shared_prefix if self.cache_opening else ()
        if shared_prefix and all(begins_with(prompt, shared_prefix) for prompt in request.prompts):
            sizes = {tight_width(length, len(shared_prefix), limit) for length in lengths}
            options["shared_prefix"] = shared_prefix
        return Engine(decoder, params, slots=slots, buckets=sizes, mesh=mesh, **options)

    def judge(self, request: Admitted, done: Sequence[Completion]) -> Scores:
        replies = [read_reply(self.ds.loaded_tokenizer, answer.tokens) for answer in done]
        scores = self.scorer.score(request.examples, [reply.answer for reply in replies])
        rows = [
            row | ({} if thought is None else {"thought": thought}) | {"steps": answer.steps}
            for row, (_, thought), answer in zip(scores.rows, replies, done, strict=True)
        ]
        return Scores(scores.metrics, rows)

    def score(self, engine: Engine, request: Admitted) -> Scores:
        count, prompts = len(request.prompts), list(request.prompts) * self.samples
        draws = np.arange(self.samples).repeat(count).tolist()
        stream = engine.stream(prompts, seed=self.seed, draws=draws)
        quiet = jax.process_index() > 0
        bar = tqdm.tqdm(stream, self.name, len(prompts), leave=False, disable=quiet, delay=1)
        done = sorted(bar, key=lambda answer: answer.index)
        scores, *others = (self.judge(request, draw) for draw in itertools.batched(done, count))
        speed = throughput.measure(done)
        if others:
            scores = sampling.combine([scores, *others], self.scorer)
            speed["examples_per_second"] /= self.samples
            if scores.metrics["distinct_answers"] == 1 and not quiet:
                print(f"Warning: {self.name} {_ALL_ALIKE}", file=sys.stderr)
        layout = engine.decoder.backbone.layout
        settings = {
            "compile_seconds": engine.compile_seconds,
            "layout": int(layout is not None),
            "answer_tokens_only": int(self.answer_tokens_only or layout is not None),
        }
        if self.ds.skip_long:
            settings["too_long"] = request.too_long
        if isinstance(self.sampler, Confidence):
            settings["threshold"] = self.sampler.threshold
        return Scores(scores.metrics | speed | settings, scores.rows)

    def passes(self, engine: Engine, prompt: Int[np.ndarray, "length"]) -> list[tracing.Step]:
        """What each pass did on the way to a prompt's answer."""
        return tracing.as_data(engine.trace(prompt, seed=self.seed), self.ds.loaded_tokenizer)

    def trace(self, engine: Engine, prompt: Int[np.ndarray, "length"]) -> list[tracing.Step]:
        """A few of the `passes`, from the first to the last."""
        return tracing.some_of(self.passes(engine, prompt))

    def metric_names(self) -> set[str]:
        """Those of accuracy and speed, found with no model, by scoring empty answers."""
        request = self.ds.request()
        done = [Completion(i, 0.0, steps=1, end=1.0) for i in range(len(request.prompts))]
        scores = self.judge(request, done)
        if self.samples > 1:
            scores = sampling.combine([scores] * self.samples, self.scorer)
        return {*scores.metrics, *throughput.measure(done)}

    def log(self, step: int, scores: Scores, dataset: str | None) -> None:
        """To TensorBoard. A dataset other than the config's gets tags of its own."""
        prefix = f"{dataset}/" if dataset else ""
        samples = sorted(scores.rows, key=lambda row: row["correct"])[:_SAMPLES]
        self.writer.write_scalars(
            step, {f"{prefix}metrics/{k}": v for k, v in scores.metrics.items()}
        )
        shown = "\n".join(f"{row.get('prompt', '')}\n{self.scorer.show(row)}" for row in samples)
        self.writer.write_texts(step, {f"{prefix}samples": f"<pre>{html.escape(shown)}</pre>"})
        if (picture := self.scorer.picture(samples)) is not None:
            self.writer.write_images(step, {f"{prefix}grids": picture})
        self.writer.flush()


def _brief(value: Any) -> str:
    """A long one, such as a verifier with its layout, ends in a checksum of the whole."""
    text = describe(value).decode()
    return text if len(text) <= 60 else f"{text[:30]}… {zlib.crc32(text.encode()):08x}"


def describe(settings: Any) -> bytes:
    """The same in every process: objects' addresses are left out."""
    return re.sub(r" at 0x\w+", "", repr(settings)).encode()
