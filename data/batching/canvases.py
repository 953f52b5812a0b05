"""Pads tokenized examples into the arrays of a batch."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ...common.shapes import Bool, Int

type Batch = dict[str, np.ndarray]


def pad(
    rows: Sequence[Int[np.ndarray, "length"]], width: int, token: int
) -> tuple[Int[np.ndarray, "rows width"], Bool[np.ndarray, "rows width"]]:
    """Returns the right-padded rows, and a mask that is True at their real tokens."""
    real = np.arange(width) < np.array([len(row) for row in rows], np.int32)[:, None]
    padded = np.full(real.shape, token, np.int32)
    padded[real] = np.concatenate([np.zeros(0, np.int32), *rows])
    return padded, real


def length_bucket(length: int, limit: int) -> int:
    """Rounds a length up to a power of two, which is at least 64, and caps it at `limit`."""
    return min(limit, max(64, 1 << (length - 1).bit_length()))


def rounded_up(count: int) -> int:
    """Rounds up to 1, 2, 3, 4, 6, 8, 12, 16, …. Sizes are few because each needs a compilation."""
    step = 1 << max(0, count.bit_length() - 2)
    return max(1, -(-count // step) * step)


def tight_width(length: int, shared: int, limit: int) -> int:
    """Rounds up like `length_bucket`, but in finer steps that start after the `shared` tokens."""
    return min(limit, shared + 8 * rounded_up(max(2, -(-(length - shared) // 8))))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Collator:
    """Pads examples into a batch. The sizes are those of `CanvasDataset`.

    Attributes:
      tight: pad prompts and answers only a little beyond the batch's longest.
      shared_prefix: the tokens that prompts are expected to start with. If every prompt of a batch
        does, the batch also holds them as `shared_prompt`.
    """

    prompt_len: int
    num_canvases: int
    canvas_size: int
    eos: int
    pad: int
    bucket_prompts: bool = False
    tight: bool = False
    shared_prefix: tuple[int, ...] = ()

    def sizes(self, prompt: int, answer: int) -> tuple[int, int]:
        """Returns (number of canvases, prompt width) for the longest prompt and answer given."""
        if not self.tight:
            bucket = length_bucket(prompt, self.prompt_len)
            return self.num_canvases, bucket if self.bucket_prompts else self.prompt_len
        width = tight_width(prompt, len(self.shared_prefix), self.prompt_len)
        canvases = rounded_up(answer // self.canvas_size + 1)
        return min(canvases, self.num_canvases), width

    def __call__(
        self,
        prompts: Sequence[Int[np.ndarray, "length"]],
        answers: Sequence[Int[np.ndarray, "length"]],
    ) -> Batch:
        lengths = np.array([len(prompt) for prompt in prompts], np.int32)
        num_canvases, width = self.sizes(int(lengths.max()), max(map(len, answers)))
        prompt, in_prompt = pad(prompts, width, self.pad)
        canvas, in_answer = pad(answers, num_canvases * self.canvas_size, self.pad)

        # An answer that exactly fills a canvas puts its EOS in the next canvas, if there is one.
        canvas_id = np.arange(num_canvases, dtype=np.int32).repeat(self.canvas_size)
        canvas_mask = canvas_id <= in_answer.sum(1, keepdims=True) // self.canvas_size
        canvas[canvas_mask & ~in_answer] = self.eos

        tokens, real = np.hstack([prompt, canvas]), np.hstack([in_prompt, canvas_mask])
        target, counted = np.full_like(tokens, self.pad), np.zeros_like(real)
        target[:, :-1], counted[:, :-1] = tokens[:, 1:], real[:, :-1] & real[:, 1:]
        # The encoder reads the answer straight after the prompt, whatever padding lies between.
        rows = np.flatnonzero(lengths)
        target[rows, lengths[rows] - 1], counted[rows, lengths[rows] - 1] = canvas[rows, 0], True
        batch = {
            "prompt": prompt,
            "prompt_length": lengths,
            "canvas": canvas[..., None],
            "answer_length": in_answer.sum(1, dtype=np.int32),
            "canvas_id": np.tile(canvas_id, (len(prompt), 1)),
            "canvas_mask": canvas_mask,
            "encoder_target": target,
            "encoder_target_mask": counted,
        }
        head = prompt[:, : len(self.shared_prefix)]
        if 0 < len(self.shared_prefix) < lengths.min() and (head == self.shared_prefix).all():
            batch["shared_prompt"] = head
        return batch
