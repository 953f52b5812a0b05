"""The Kauldron data pipeline that every task uses."""

import dataclasses
import functools
import sys
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import grain
import jax
import numpy as np
from etils import enp, epath
from kauldron import kd

from ...common.errors import UserError
from ...common.host_arrays import fixed_sample
from ...common.limits import MAX_INPUT_TOKENS, TooLongError
from ...common.ranges import Count, Integer, Seed, Whole, check_fields, check_value
from ..examples import Examples
from ..store import mixture
from ..store.mixture import MixedSource
from ..store.source import BagzSource, Rows, read_examples, scan
from ..task import Task
from ..tokenizing import chat
from ..tokenizing.admission import Admission, Admitted
from ..tokenizing.loading import load_tokenizer
from ..tokenizing.template import Prompt, Template
from ..tokenizing.tokenizer import Tokenizer
from . import shapes, survey
from . import transforms as transforms_lib
from .batcher import TrainingBatcher, follow_parent
from .canvases import Batch, Collator, pad
from .selection import Selection

_MIN_SHARED_PREFIX = 16
_SAMPLE_SHAPES = 2  # A few batches are not worth more compilations.


@dataclasses.dataclass(frozen=True, kw_only=True)
class CanvasDataset(kd.data.Pipeline):
    """Reads Bagz records and yields batches of padded prompts and canvases. Files open lazily.

    Training batch `i` depends only on the seed and `i`, and each process takes its own rows of it.
    A run therefore sees the same global batches with any number of workers or processes.

    Attributes:
      bagz_path: a path that `BagzSource` accepts, or a mixture, `PATH:WEIGHT,PATH:WEIGHT`. For a
        folder, `training` selects the `train` or the `eval` split.
      training: if True, shuffle and repeat. If False, make one ordered pass and pad the last batch.
      batch_size: the global batch size. When sampling, it is the engine's number of slots.
      prompt_len: the longest prompt, in tokens. Prompts over 1,024 are refused in any case, so a
        larger value only adds padding.
      num_canvases, canvas_size: a batch holds answers of up to `num_canvases * canvas_size` tokens.
        If `num_canvases` is None, it comes from the data.
      slice_start, slice_stop: use only `records[start:stop]`. A mixture slices each dataset.
      random_slice: in evaluation, a `slice_stop` without a `slice_start` takes a fixed random
        sample of that size. By default it does so in a split, but not in a bare Bagz file.
      split_files: the fingerprints of bare Bagz files of which a tenth is held out for evaluation.
        A job sets this if it would otherwise score records that it trains on.
      prompt_template: the prompt, with `{text}` where a record's input goes. If it is None, the
        input is the user's turn in the tokenizer's chat template.
      system_prompt: the chat template's system turn, if any.
      template_variables: for the chat template, as in `{"enable_thinking": False}`.
      num_workers: the number of processes that build training batches. With 0, this process does.
      tokenizer: anything that `load_tokenizer` accepts.
      special_tokens: overrides the tokenizer's own, as in `{"bos": None, "mask": "<unused0>"}`.
      task: the `Task` that names the records' features, and checks and augments the examples.
      transforms: `kd.data` or Grain map transforms, applied to each example after padding.
      skip_long: leave out the records that are too long. By default they raise an error.
      augment: apply the task's augmentation in training.
      bucket_prompts: pad a batch's prompts to a length bucket, not to `prompt_len`.
      batch_by_length: in training, batch examples of similar length together, in at most eight
        shapes that are chosen for the data.
      default_data: used when there is no `bagz_path`. Its `make()` returns a dataset folder.
    """

    bagz_path: epath.PathLike | None
    training: bool
    batch_size: Count
    prompt_len: Count
    num_canvases: Count | None
    canvas_size: Count
    slice_start: Integer | None = None
    slice_stop: Integer | None = None
    prompt_template: str | Prompt | None = "{text}"
    system_prompt: str = ""
    num_workers: Whole = 0
    tokenizer: Any = "bytes"
    special_tokens: Mapping[str, Any] | None = None
    task: Task = dataclasses.field(default_factory=Task)
    transforms: transforms_lib.Transforms = ()
    skip_long: bool = False
    augment: bool = False
    bucket_prompts: bool = False
    default_data: Any = None
    batch_by_length: bool = False
    random_slice: bool | None = None
    split_files: Sequence[str] = ()
    template_variables: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        if isinstance(self.seed, int | float | str):  # It may also be a reference to the trainer's.
            check_value("CanvasDataset.seed", self.seed, Seed)
        for name in ("special_tokens", "template_variables"):
            if not isinstance(getattr(self, name) or {}, Mapping):
                raise UserError(f"{name} must be a dict, not {getattr(self, name)!r}.")
        if self.template_variables and self.prompt_template:
            raise UserError("template_variables are for a chat template, not a prompt_template.")
        for name, kind in (("prompt_template", str | Prompt | None), ("system_prompt", str)):
            if not isinstance(getattr(self, name), kind):
                raise UserError(f"{name} must be text, not {getattr(self, name)!r}.")
        transforms_lib.check(self.transforms)

    def __hash__(self) -> int:
        """Lets equal datasets share tokenized examples. It omits fields that may be unhashable."""
        return hash((self.training, self.batch_size))

    @functools.cached_property
    def loaded_tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.tokenizer, self.special_tokens)

    @functools.cached_property
    def prompt(self) -> Prompt:
        if isinstance(self.prompt_template, Prompt):
            return self.prompt_template
        if self.prompt_template:
            prompt = chat.written(self.loaded_tokenizer, self.prompt_template)
        else:
            given = self.system_prompt, self.template_variables
            prompt = chat.prompt_for(self.loaded_tokenizer, *given)
        has_own_eos = "eos" in (self.special_tokens or {})
        return dataclasses.replace(prompt, end="") if has_own_eos else prompt

    @functools.cached_property
    def admission(self) -> Admission:
        return Admission(
            self.loaded_tokenizer,
            self.prompt,
            prompt_len=self.prompt_len,
            answer_len=self.num_canvases and self.num_canvases * self.canvas_size,
        )

    @property
    def shared_prefix(self) -> tuple[int, ...]:
        """The template's tokens before the input, or () if they are too few to encode only once."""
        tokens = self.admission.prompt_template.shared_prefix
        return tokens if len(tokens) >= _MIN_SHARED_PREFIX else ()

    @functools.cached_property
    def source(self) -> BagzSource | MixedSource:
        if not self.bagz_path and not self.default_data:
            raise UserError(
                "This config has no data of its own. Run `diffcanvas convert FILE --out=DIR` and "
                "pass --cfg.aux.data=DIR."
            )
        path = self.bagz_path or self.default_data.make()
        split = "train" if self.training else "eval"
        if parts := mixture.parse(path):
            return MixedSource(parts, split, self.selection)
        return BagzSource(path, split)

    @property
    def selection(self) -> Selection:
        return Selection(**{f.name: getattr(self, f.name) for f in dataclasses.fields(Selection)})

    @functools.cached_property
    def sliced(self) -> Rows:
        """The records that it selects from `source`, whatever their lengths."""
        source = self.source
        return range(len(source)) if isinstance(source, MixedSource) else self.selection(source)

    @functools.cached_property
    def lengths(self) -> survey.Lengths:
        """The lengths of the records in `sliced`."""
        return survey.lengths(self.source, self.sliced, self.task, self.admission)

    @functools.cached_property
    def fits(self) -> np.ndarray:
        """Whether a batch can hold each record in `sliced`."""
        return ~self.admission.too_long(self.lengths.prompts, self.lengths.answers)

    @functools.cached_property
    def rows(self) -> Rows:
        """The records that go into batches. One that is too long is refused, or skipped."""
        if self.fits.all():
            return self.sliced
        first = self.refusal(int(self.fits.argmin()))
        if not self.skip_long:
            raise first
        _report_skipped(len(self.sliced), int(self.fits.sum()), first)
        return np.asarray(self.sliced)[self.fits]

    def refusal(self, index: int) -> TooLongError:
        """Says why the record at `sliced[index]` is too long."""
        lengths = self.lengths.prompts[index], self.lengths.answers[index]
        return self.admission.refusal(self.source.where(int(self.sliced[index])), *lengths)

    def scan(self) -> Iterator[Examples]:
        """Yields every record of the slice in order, as chunks of examples."""
        return scan(self.source, self.task, self.sliced)

    def request(self, examples: Examples | Iterable[Examples] | None = None) -> Admitted:
        """Admits all of `examples` for a sampler, by their prompts. The default is this dataset."""
        if examples is None:
            return self._admitted
        skipped: list[str] = []
        on_skip = skipped.append if self.skip_long else self._refuse_prompt
        admitted = self.admission.admit(examples, on_skip, answers=False)
        if skipped:
            _report_skipped(
                len(admitted.examples) + len(skipped), len(admitted.examples), skipped[0]
            )
        return admitted

    def answer_tokens(self) -> tuple[int, ...]:
        """Returns the tokens that an answer can contain, with stop tokens, or () if unknown."""
        replies = self.admission.replies
        tokens = {int(x) for sample in replies.encode(self.task.answer_samples()) for x in sample}
        return tuple(sorted(tokens | set(replies.stop_tokens))) if tokens else ()

    @functools.cached_property
    def element_spec(self) -> Any:
        """A batch's shapes and dtypes. In training, a dummy example avoids loading any data."""
        if not self.training:
            return super().element_spec
        sizes = {"prompt_len": self.prompt_len, "canvas_size": self.canvas_size}
        collator = Collator(**sizes, num_canvases=self.num_canvases or 1, eos=0, pad=0)  # type: ignore[arg-type]
        batch = self._transformed(collator([np.zeros(1, np.int32)], [np.zeros(0, np.int32)]), [0])
        return jax.tree.map(
            lambda x: enp.ArraySpec((self.host_batch_size, *x.shape[1:]), x.dtype), batch
        )

    def __iter__(self) -> Any:
        self._assert_root_cfg_resolved()
        return self.training_batches(0) if self.training else self._evaluation_batches()

    def __len__(self) -> int:
        if self.training:
            raise TypeError("A training dataset has no end.")
        return -(-len(self.rows) // self.batch_size)

    def training_batch(self, step: int) -> Batch:
        """Builds the batch of one step in this process, without workers."""
        return self._host_shard(self.batcher(step))

    def widest_batch(self) -> Batch:
        """Returns a batch in the largest of the shapes that `batch_by_length` chose."""
        collator = self.batcher.collator
        collator = dataclasses.replace(collator, shapes=collator.shapes[-1:])
        return self._host_shard(dataclasses.replace(self.batcher, collator=collator)(0))

    def batches_from(self, other: "CanvasDataset", examples: int, size: int) -> list[Batch]:
        """Batches a fixed random sample of `other`'s records like this training data.

        The sample leaves out the records that such a batch cannot hold.
        """
        lengths = survey.lengths(other.source, other.sliced, self.task, self.admission)
        fitting = np.flatnonzero(~self.admission.too_long(lengths.prompts, lengths.answers))
        if not len(fitting):
            raise UserError(f"All records of {other.source.name} are too long.")
        sample = fitting[fixed_sample(len(fitting), -(-examples // size) * size)]
        batcher = self._batcher_of(
            other.source, np.asarray(other.sliced)[sample], lengths.take(sample), _SAMPLE_SHAPES
        )
        batcher = dataclasses.replace(batcher, batch_size=size, seed=0, augment=False)
        return [self._host_shard(batcher(i)) for i in range(-(-len(sample) // size))]

    def training_batches(self, first_step: int) -> Generator[Batch]:
        batches = grain.MapDataset.range(first_step, 2**62).map(self.batcher)
        stream = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
        if self.num_workers:
            options = grain.multiprocessing.MultiprocessingOptions(num_workers=self.num_workers)
            stream = stream.mp_prefetch(options, worker_init_fn=follow_parent)
            # Tokens are small enough for a pipe, and Grain leaks shared memory at every exit.
            by_pipe = grain.experimental.DatasetOptions(min_shm_size=2**62)
            stream = grain.experimental.WithOptionsIterDataset(stream, by_pipe)
        iterator = iter(stream)
        try:
            yield from map(self._host_shard, iterator)
        finally:
            iterator.close()

    @functools.cached_property
    def _admitted(self) -> Admitted:
        return self.request(self.scan())

    @functools.cached_property
    def batcher(self) -> TrainingBatcher:
        source, rows, lengths = self.source, self.rows, self.lengths.take(self.fits)
        # An augmented example may outgrow every chosen shape, and then needs one of its own.
        most = shapes.MAX_SHAPES - 1 if self.augment else shapes.MAX_SHAPES
        batcher = self._batcher_of(source, rows, lengths, most)
        if isinstance(source, MixedSource):
            return dataclasses.replace(batcher, parts=source.split(rows), weights=source.weights)
        return batcher

    def _batcher_of(
        self, source: BagzSource | MixedSource, rows: Rows, lengths: survey.Lengths, most: int
    ) -> TrainingBatcher:
        """`most` limits the number of shapes."""
        collator, shape_of = self._collator(lengths), None
        if self.batch_by_length:
            # A transform or an augmentation may change the prompts.
            shares = lengths.shared.all() and not (self.transforms or self.augment)
            shared = len(self.shared_prefix) if shares else 0
            needs = shapes.Shape.of(*lengths[:2], self.canvas_size, collator.num_canvases)
            shape_of = np.zeros(len(source), np.uint8)
            chosen, shape_of[rows] = shapes.choose(needs, self.canvas_size, shared, most)
            collator = dataclasses.replace(
                collator, shapes=chosen, packs=not self.transforms, shared_prefix=shared
            )
        transform = functools.partial(transforms_lib.apply, self.transforms)
        return TrainingBatcher(
            source=source,
            parts=[rows],
            weights=(),
            task=self.task,
            admission=self.admission,
            collator=collator,
            shape_of=shape_of,
            batch_size=self.batch_size,
            seed=self.seed,
            augment=self.augment,
            transform=transform if self.transforms else None,
        )

    def _collator(self, lengths: survey.Lengths) -> Collator:
        longest = int(lengths.answers.max())
        return Collator(
            prompt_len=self.prompt_len,
            num_canvases=self.num_canvases or shapes.canvases_for(longest, self.canvas_size),
            canvas_size=self.canvas_size,
            eos=self.admission.replies.end,
            pad=self.loaded_tokenizer.pad,
            bucket_prompts=self.bucket_prompts,
        )

    def _refuse_prompt(self, message: str) -> None:
        longer = f"--cfg.eval_ds.prompt_len={MAX_INPUT_TOKENS} admits up to that many tokens. "
        raise TooLongError(
            f"{message}\n{longer if self.prompt_len < MAX_INPUT_TOKENS else ''}"
            "--cfg.eval_ds.skip_long=True leaves such prompts out, and counts them."
        )

    def _transformed(self, batch: Batch, seed: Sequence[int]) -> Batch:
        return transforms_lib.apply(self.transforms, batch, seed) if self.transforms else batch

    def _host_shard(self, batch: Batch | UserError) -> Batch:
        if isinstance(batch, UserError):
            raise batch
        size = len(jax.tree.leaves(batch)[0]) // jax.process_count()
        start = jax.process_index() * size
        return jax.tree.map(lambda rows: rows[start : start + size], batch)

    def _evaluation_batches(self) -> Iterator[Batch]:
        collator = self._collator(self.lengths.take(self.fits))
        plain = Template(self.loaded_tokenizer, Prompt("{text}", bos=False))
        for start in range(0, len(self.rows), self.batch_size):
            indices = self.rows[start : start + self.batch_size]
            part = self.admission.admit(read_examples(self.source, self.task, indices))
            batch = collator(part.prompts, part.answers)
            bare = (plain.encode_all(part.examples.inputs), part.answers)
            widths = (self.prompt_len, collator.num_canvases * self.canvas_size)
            for name, rows, width in zip(self.task.features, bare, widths, strict=True):
                batch[f"{name}_tokens"], real = pad(rows, width, collator.pad)
                batch[f"{name}_tokens_length"] = real.sum(1, dtype=np.int32)
            batch["example_mask"] = np.ones(len(part.examples), bool)
            batch = self._transformed(batch, [self.seed, start])
            yield self._host_shard(jax.tree.map(self._pad_to_batch_size, batch))

    def _pad_to_batch_size(self, rows: np.ndarray) -> np.ndarray:
        """Appends rows of zeros. Their zero masks and lengths mark them as empty."""
        return np.pad(rows, [(0, self.batch_size - len(rows))] + [(0, 0)] * (rows.ndim - 1))


def _report_skipped(total: int, kept: int, first: object) -> None:
    example = str(first).partition(" Input is refused")[0]
    if not kept:
        raise UserError(f"All {total:,} records are too long. The first is {example}")
    print(
        f"Skipped {total - kept:,} of {total:,} records as too long. The first is {example}",
        file=sys.stderr,
    )
