"""From admitted tokens to the arrays of a batch."""

from collections.abc import Sequence

import numpy as np

from .tokenizing.admission import Admitted
from .tokenizing.tokenizers import PAD

type Batch = dict[str, np.ndarray]


def pad(rows: Sequence[np.ndarray], width: int) -> tuple[np.ndarray, np.ndarray]:
    """Right-padded rows, and where they are real."""
    real = np.arange(width) < np.array([len(row) for row in rows], np.int32)[:, None]
    padded = np.full(real.shape, PAD, np.int32)
    padded[real] = np.concatenate([np.zeros(0, np.int32), *rows])
    return padded, real


def length_bucket(length: int, limit: int) -> int:
    """The power of two from 64 that holds a prompt, or `limit` if that is less."""
    return min(limit, max(64, 1 << (length - 1).bit_length()))


def canvases_used(lengths: np.ndarray, num_canvases: int, canvas_size: int) -> np.ndarray:
    """An answer that ends with its canvas takes one more for its EOS, if there is one."""
    return np.minimum(lengths // canvas_size + 1, num_canvases)


def make_batch(
    admitted: Admitted, *, prompt_len: int, num_canvases: int, canvas_size: int, eos: int
) -> Batch:
    prompt, in_prompt = pad(admitted.prompts, prompt_len)
    canvas, in_answer = pad(admitted.answers, num_canvases * canvas_size)
    canvas_id = np.arange(num_canvases, dtype=np.int32).repeat(canvas_size)
    canvas_mask = canvas_id < canvases_used(in_answer.sum(1), num_canvases, canvas_size)[:, None]
    canvas[canvas_mask & ~in_answer] = eos

    tokens, real = np.hstack([prompt, canvas]), np.hstack([in_prompt, canvas_mask])
    target, counted = np.zeros_like(tokens), np.zeros_like(real)
    target[:, :-1], counted[:, :-1] = tokens[:, 1:], real[:, :-1] & real[:, 1:]
    return {
        "prompt": prompt,
        "canvas": canvas[..., None],
        "canvas_id": np.tile(canvas_id, (len(prompt), 1)),
        "canvas_mask": canvas_mask,
        "encoder_target": target,
        "encoder_target_mask": counted,
    }


def batch_shapes(
    batch_size: int, *, prompt_len: int, num_canvases: int, canvas_size: int
) -> dict[str, tuple[tuple[int, ...], type]]:
    """The shapes and dtypes of `make_batch`, known without data or a tokenizer."""
    answer = num_canvases * canvas_size
    return {
        "prompt": ((batch_size, prompt_len), np.int32),
        "canvas": ((batch_size, answer, 1), np.int32),
        "canvas_id": ((batch_size, answer), np.int32),
        "canvas_mask": ((batch_size, answer), np.bool_),
        "encoder_target": ((batch_size, prompt_len + answer), np.int32),
        "encoder_target_mask": ((batch_size, prompt_len + answer), np.bool_),
    }
