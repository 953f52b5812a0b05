"""Draws answers from the engine, with all that a replay needs to know of them."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...common.shapes import Float, Int
from ...model.engine.driver import Driver
from ...model.engine.requests import Completion, Request
from ...model.samplers.recorder import Draws


@dataclasses.dataclass(frozen=True)
class Attempt:
    """One drawn answer.

    Attributes:
      draws: all of its passes. Token by token, those count as one that is as wide as the answer.
      starts: for each pass, how many of the answer's tokens came before its canvas.
    """

    completion: Completion
    draws: Draws
    starts: Int[np.ndarray, "passes"]


def draw(driver: Driver, requests: Sequence[Request]) -> list[Attempt]:
    """Answers requests that are `recorded`. It then resets the engine.

    So the next call runs the very programs that a resumed job would, and the engine keeps no
    weights alive that the training step means to overwrite.
    """
    decoder, ended = driver.engine.decoder, collections.defaultdict[int, list[Any]](list)
    for update in driver.updates(requests):
        if update.record is not None:
            ended[update.completion.index].append((update.completion, update.record))
    driver.engine.reset()
    if decoder.token_by_token:
        return [of_tokens(*ended[i][-1]) for i in range(len(requests))]
    return [of_canvases(ended[i]) for i in range(len(requests))]


def of_canvases(canvases: Sequence[tuple[Completion, Draws]]) -> Attempt:
    """Takes the answer as it stood after each canvas, and that canvas's record."""
    passes = np.diff([0, *(done.steps for done, _ in canvases)])
    used = [[x[:count] for x in draws] for (_, draws), count in zip(canvases, passes, strict=True)]
    draws = Draws(*map(np.concatenate, zip(*used, strict=True)))
    starts = np.arange(len(canvases)).repeat(passes) * draws.canvas.shape[1]
    return Attempt(canvases[-1][0], draws, starts)


def of_tokens(done: Completion, probs: Float[np.ndarray, "answer 1"]) -> Attempt:
    stop = [] if done.stop_token is None else [done.stop_token]
    tokens = np.array([[*done.tokens, *stop]], np.int32)
    draws = Draws(tokens, tokens, probs[: tokens.size].T, np.ones(tokens.shape, bool))
    return Attempt(done, draws, np.zeros(1, np.int32))
