"""Which records a dataset has, and how they become tokens. A sampler needs no more than this."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from etils import epath

from ...common.errors import UserError
from ...common.limits import MAX_INPUT_TOKENS, TooLongError, TooManyTokensError
from ...common.phases import say
from ...common.ranges import Count, Integer, check_fields
from ..examples import Examples
from ..store import mixture, prompt_files
from ..store.mixture import MixedSource
from ..store.source import BagzSource, Rows, scan
from ..task import Task
from ..tokenizing import chat
from ..tokenizing.admission import Admission, Admitted
from ..tokenizing.loading import load_tokenizer
from ..tokenizing.template import Prompt
from ..tokenizing.tokenizer import Tokenizer
from . import survey
from .selection import Selection

_MIN_SHARED_PREFIX = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenizedDataset:
    """Bagz records with their tokenizer, prompt and limits. Files open lazily.

    Configs name `CanvasDataset`, which adds the batches.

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
      tokenizer: anything that `load_tokenizer` accepts.
      special_tokens: overrides the tokenizer's own, as in `{"bos": None, "mask": "<unused0>"}`.
      task: the `Task` that names the records' features, and checks and augments the examples.
      skip_long: leave out the records that are too long. By default they raise an error.
      default_data: used when there is no `bagz_path`. Its `make()` returns a dataset folder.
      file_columns: if it is set, `bagz_path` may also be a file of prompts, which is converted into
        the cache. It has that file's `prompt_column` and `response_column`, which may be empty.
      prompts_only: no batch holds the answers, so their lengths do not count. A trainer sets this.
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
    tokenizer: Any = "bytes"
    special_tokens: Mapping[str, Any] | None = None
    task: Task = dataclasses.field(default_factory=Task)
    skip_long: bool = False
    default_data: Any = None
    random_slice: bool | None = None
    split_files: Sequence[str] = ()
    template_variables: Mapping[str, Any] | None = None
    file_columns: Mapping[str, str] | None = None
    prompts_only: bool = False

    def __post_init__(self) -> None:
        check_fields(self)
        for name in ("special_tokens", "template_variables"):
            if not isinstance(getattr(self, name) or {}, Mapping):
                raise UserError(f"{name} must be a dict, not {getattr(self, name)!r}.")
        if self.template_variables and self.prompt_template:
            raise UserError("template_variables are for a chat template, not a prompt_template.")
        for name, kind in (("prompt_template", str | Prompt | None), ("system_prompt", str)):
            if not isinstance(getattr(self, name), kind):
                raise UserError(f"{name} must be text, not {getattr(self, name)!r}.")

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
        if self.file_columns:
            path = prompt_files.as_dataset(str(path), self.task, self.file_columns)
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
        found = survey.lengths(self.source, self.sliced, self.task, self.admission)
        return found._replace(answers=0 * found.answers) if self.prompts_only else found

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

    def whole(self, path: epath.PathLike | None) -> Self:
        """Returns the same dataset with all the records at `path`, and no slice."""
        return dataclasses.replace(self, bagz_path=path, slice_start=None, slice_stop=None)

    def scan(self) -> Iterator[Examples]:
        """Yields every record of the slice in order, as chunks of examples."""
        return scan(self.source, self.task, self.sliced)

    def request(self, examples: Examples | Iterable[Examples] | None = None) -> Admitted:
        """Admits all of `examples` for a sampler, by their prompts. The default is this dataset."""
        if examples is None and self.task.is_raw_text:
            raise UserError("Raw text has no prompts to sample. Give some with --examples=FILE.")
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
    def _admitted(self) -> Admitted:
        return self.request(self.scan())

    def _refuse_prompt(self, message: str) -> None:
        name, longer = "train_ds" if self.training else "eval_ds", ""
        if self.prompt_len < MAX_INPUT_TOKENS and not self.training:
            longer = f"--cfg.eval_ds.prompt_len={MAX_INPUT_TOKENS} admits up to that many tokens. "
        raise TooManyTokensError(
            f"{message}\n{longer}--cfg.{name}.skip_long=True leaves such prompts out, and "
            "counts them."
        )


def _report_skipped(total: int, kept: int, first: object) -> None:
    example = str(first).partition(" Input is refused")[0]
    if not kept:
        raise UserError(f"All {total:,} records are too long. The first is {example}")
    say(f"Skipped {total - kept:,} of {total:,} records as too long. The first is {example}")
