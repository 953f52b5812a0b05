"""The reinforcement-learning loss. It replays a sampler's passes, and scores what they drew.

An answer's probability is the product of the probabilities of the draws that decided it, each given
the canvas that its pass saw. So the gradient of the expected reward is the expectation of

    advantage * sum(gradient of log p(draw | canvas))

with no approximation. docs/rl.md has the conditions. `Rollout` is another objective, for search.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...common.errors import UserError
from ...common.shapes import Bool, Float, Int
from ..backbone import Backbone, Cache, Params, abilities_of, widened
from ..ops.readout import cross_entropy
from ..samplers import Autoregressive, Confidence
from ..samplers.recorder import can_record
from .objective import Part

REPLAY = "replay"  # The batch's field.
LOSS, KL = "policy", "replay_kl"


class Replay(NamedTuple):
    """Some passes of each of a prompt's answers. The encoder has one pass, as wide as an answer.

    Attributes:
      text: each answer's clean tokens, as far as any pass reads them.
      log_prob: the sampler's, of each `token`.
      weight: what the log-probabilities of a pass are multiplied by.
      canvas, start: a denoiser pass's input, and how many tokens of `text` come before it.
    """

    prompt: Int[Any, "batch prompt"]
    prompt_length: Int[Any, "batch"]
    text: Int[Any, "batch group text"]
    token: Int[Any, "batch group passes width"]
    scored: Bool[Any, "batch group passes width"]
    log_prob: Float[Any, "batch group passes width"]
    weight: Float[Any, "batch group passes"]
    canvas: Int[Any, "batch group passes width"] | None = None
    start: Int[Any, "batch group passes"] | None = None


def check_replayable(backbone: Backbone, sampler: Any) -> None:
    """Refuses a model or a sampler whose gradient a replay would get wrong."""
    abilities, name = abilities_of(backbone), type(sampler).__name__
    if not abilities.is_causal:
        raise UserError(
            f"Reinforcement learning cannot replay a {type(backbone).__name__} model, such as "
            "LLaDA, Dream, SDAR or LLaDA2. It needs a backbone with a causal encoder."
        )
    if isinstance(sampler, Autoregressive):
        return
    if jax.tree.leaves(jax.eval_shape(lambda: backbone.start(1, 1))):
        part = "Recurrence" if abilities.recurrence else "self-conditioning or other state"
        other = "Start from a model that has none"
        if not backbone.layout:
            other += ", or train its encoder with --cfg.reinforcement.sampler=Autoregressive"
        raise UserError(
            f"Reinforcement learning cannot replay {name} on this {type(backbone).__name__}, whose "
            f"{part} makes a pass depend on more than its canvas. {other}."
        )
    if not can_record(sampler):
        name = "Confidence with a trial" if type(sampler) is Confidence else name
        raise UserError(
            f"Reinforcement learning cannot replay {name}. Set --cfg.reinforcement.sampler to "
            "Margin, Confidence, MostConfident or Autoregressive."
        )


def losses(backbone: Backbone, params: Params, part: Part) -> dict[str, Float[Array, ""]]:
    """Returns the loss, and the KL from the sampler to the replay. Without a replay both are 0."""
    if REPLAY not in part.whole:
        return dict.fromkeys((LOSS, KL), jnp.float32(0))
    whole: Any = part.whole[REPLAY]
    replay: Replay = part.take(whole)
    replayed = log_probs(backbone, params, replay)
    log_ratio = jax.lax.stop_gradient(replayed) - replay.log_prob
    return {
        LOSS: -part.count * (replay.weight * replayed.sum(-1)).sum(),
        KL: part.mean(jnp.expm1(log_ratio) - log_ratio, whole.scored),
    }


def log_probs(
    backbone: Backbone, params: Params, replay: Replay
) -> Float[Array, "batch group passes width"]:
    """Returns the log-probability of each scored token, and 0 elsewhere."""
    batch, group, passes, width = replay.token.shape

    def by_answer(x: Any) -> Any:
        return x.reshape(batch * group, *x.shape[2:])

    # A prompt is encoded once for its whole group.
    encoded, cache = backbone.encode(params, replay.prompt, replay.prompt_length)
    last = encoded[jnp.arange(batch), replay.prompt_length - 1, None]
    last, cache = jax.tree.map(lambda x: jnp.repeat(x, group, 0), (last, cache))
    lengths, text = cache.length, by_answer(replay.text)
    if text.shape[1]:
        cache = widened(cache, replay.prompt.shape[1] + text.shape[1])
        encoded, cache = backbone.encode(params, text, jnp.zeros_like(lengths), cache)

    def denoised(one: tuple[Any, Any]) -> Float[Array, "answers width embed"]:
        canvas, before = one[0], Cache(lengths + one[1], cache.layers)
        return backbone.denoise(params, canvas, before, backbone.start(*canvas.shape)).hidden

    if replay.canvas is None:
        hidden = jnp.hstack([last, encoded[:, :-1]])
    else:  # One pass of every answer at a time, so that they can share the cache.
        each = tuple(by_answer(x).swapaxes(0, 1) for x in (replay.canvas, replay.start))
        hidden = jax.lax.map(denoised, each).swapaxes(0, 1)
    shape = (batch * group, passes * width)
    token, scored = replay.token.reshape(shape), replay.scored.reshape(shape)
    loss = cross_entropy(backbone.readout(params), hidden.reshape(*shape, -1), token, scored)
    return -loss.reshape(replay.token.shape)
