"""Pads tokenized examples into the arrays of a batch."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ...common.shapes import Bool, Int
from .shapes import Shape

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
      eos: the token that ends an answer, and fills the rest of its last canvas.
      shapes: if given, a batch takes the first of these that holds it.
      packs: add `packed_mask`, which tells the objective how wide a packed row must be.
      shared_prefix: how many tokens all prompts have in common. They are added as `shared_prompt`.
    """

    prompt_len: int
    num_canvases: int
    canvas_size: int
    eos: int
    pad: int
    bucket_prompts: bool = False
    shapes: Sequence[Shape] = ()
    packs: bool = False
    shared_prefix: int = 0

    def shape(self, needs: Shape) -> Shape:
        """`needs` has arrays, with an entry for each example of a batch."""
        if fitting := [shape for shape in self.shapes if shape.holds(needs).all()]:
            return fitting[0]
        width = self.prompt_len
        if self.bucket_prompts:
            width = length_bucket(int(np.max(needs.prompt)), width)
        return Shape(width, self.num_canvases, width + 2 * self.num_canvases * self.canvas_size)

    def __call__(
        self,
        prompts: Sequence[Int[np.ndarray, "length"]],
        answers: Sequence[Int[np.ndarray, "length"]],
    ) -> Batch:
        lengths = np.array([len(prompt) for prompt in prompts], np.int32)
        sizes = np.array([len(answer) for answer in answers], np.int32)
        needs = Shape.of(lengths, sizes, self.canvas_size, self.num_canvases)
        width, num_canvases, packed = self.shape(needs)
        prompt, in_prompt = pad(prompts, width, self.pad)
        canvas, in_answer = pad(answers, num_canvases * self.canvas_size, self.pad)

        # An answer that exactly fills a canvas puts its EOS in the next canvas, if there is one.
        canvas_id = np.arange(num_canvases, dtype=np.int32).repeat(self.canvas_size)
        canvas_mask = canvas_id <= sizes[:, None] // self.canvas_size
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
            "answer_length": sizes,
            "canvas_id": np.tile(canvas_id, (len(prompt), 1)),
            "canvas_mask": canvas_mask,
            "encoder_target": target,
            "encoder_target_mask": counted,
        }
        if self.packs:
            batch["packed_mask"] = np.arange(packed) < np.c_[needs.packed]
        if self.shared_prefix:
            batch["shared_prompt"] = prompt[:, : self.shared_prefix]
        return batch
