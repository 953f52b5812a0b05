"""Turns attempts and their rewards into the arrays of a `Replay`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...common.shapes import Float, Int
from ...data.batching.canvases import pad
from ...model.objectives.policy_gradient import Replay
from .attempts import Attempt


class Sizes(NamedTuple):
    """The shape of a replay.

    Attributes:
      prompt, answer: the tokens that it has room for. `answer` is a multiple of `canvas`.
      passes: the denoiser's, of each attempt. It is None if the encoder drew the attempts.
    """

    prompts: int
    group: int
    prompt: int
    answer: int
    canvas: int
    passes: int | None

    def blank(self) -> Replay:
        def zeros(dtype: Any, *shape: int) -> Any:
            return np.zeros((self.prompts, self.group, *shape), dtype)

        # The denoiser never reads the last canvas as clean text.
        passes, width = (self.passes, self.canvas) if self.passes else (1, self.answer)
        return Replay(
            prompt=np.zeros((self.prompts, self.prompt), np.int32),
            prompt_length=np.zeros(self.prompts, np.int32),
            text=zeros(np.int32, self.answer - self.canvas if self.passes else self.answer),
            token=zeros(np.int32, passes, width),
            scored=zeros(bool, passes, width),
            log_prob=zeros(np.float32, passes, width),
            weight=zeros(np.float32, passes),
            canvas=zeros(np.int32, passes, width) if self.passes else None,
            start=zeros(np.int32, passes) if self.passes else None,
        )


def replay_of(
    prompts: Sequence[Int[np.ndarray, "length"]],
    attempts: Sequence[Attempt],
    weights: Float[np.ndarray, "prompts group"],
    sizes: Sizes,
    rng: np.random.Generator,
) -> Replay:
    """The gradient is that of `sum(weight * log p(attempt))`, on average over `rng`'s passes."""
    replay: Any = sizes.blank()
    replay.prompt[:], real = pad(prompts, sizes.prompt, 0)
    replay.prompt_length[:] = real.sum(1)
    for row, attempt, weight in zip(np.ndindex(weights.shape), attempts, weights.flat, strict=True):
        draws, total = attempt.draws, len(attempt.starts)
        chosen = rng.permutation(total)[: sizes.passes]
        passes = np.s_[*row, : len(chosen)]
        tokens = np.s_[*passes, : draws.token.shape[1]]
        text = attempt.completion.tokens[: replay.text.shape[-1]]
        replay.text[*row, : len(text)] = text
        replay.token[tokens], replay.scored[tokens] = draws.token[chosen], draws.decisive[chosen]
        replay.log_prob[tokens] = np.log(np.where(draws.decisive, draws.prob, 1))[chosen]
        replay.weight[passes] = weight * total / len(chosen)
        if sizes.passes:
            replay.canvas[passes] = draws.canvas[chosen]
            replay.start[passes] = attempt.starts[chosen]
    return replay
