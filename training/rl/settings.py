"""The trainer's `reinforcement` field."""

import dataclasses
from typing import Any

from ...common.errors import UserError
from ...common.ranges import Count, Rate, Whole, check_fields
from ...model.samplers import Autoregressive, Sampler, Speculative


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reinforcement:
    """Trains on a reward. Each step answers a batch of prompts, and replays those attempts.

    The model's own objective still gives a supervised loss, on each prompt's best attempt.

    Attributes:
      sampler: draws the attempts, at a temperature of 1. `Autoregressive` trains the encoder, and
        a diffusion sampler trains the denoiser.
      reward: "checker", "final_answer", "none" or `MODULE:FUNCTION`.
      group: the attempts at each prompt.
      pass_cost: each forward pass of an attempt takes this off its reward.
      entropy_floor, entropy_bonus: in a step whose attempts have less entropy than the floor, in
        nats a draw, each nat of a finished attempt's surprisal earns the bonus, so that the model
        keeps exploring.
      replayed_passes: the denoiser replays so many of an attempt's passes, chosen at random.
      max_tokens: the longest attempt. The default is as many tokens as the dataset's canvases hold.
      slots: how many attempts are drawn at once.
      fuse_lora: draw from a second copy of the weights, with the LoRA added in. This is faster.
      demonstrations, start: the steps before `start` draw no attempts. They are supervised, on the
        references of the first `demonstrations` training records. No other reference is trained on.
    """

    sampler: Sampler | Autoregressive
    reward: str | None = "checker"
    group: Count = 8
    pass_cost: Rate = 0.0
    entropy_floor: Rate = 0.0
    entropy_bonus: Rate = 0.1
    replayed_passes: Count = 4
    max_tokens: Count | None = None
    slots: Count = 32
    fuse_lora: bool = False
    demonstrations: Whole = 0
    start: Whole = 0

    def __post_init__(self) -> None:
        check_fields(self)
        given: Any = self.reward
        if not isinstance(given, str | None):
            raise UserError(f"The reward must be a name, such as MODULE:FUNCTION, not {given!r}.")
        if self.group < 2:
            raise UserError("Reinforcement.group must be at least 2, since attempts are compared.")
        if bool(self.start) != bool(self.demonstrations):
            raise UserError(
                "Reinforcement trains on its demonstrations until its start. Set both or neither."
            )
        if self.pass_cost and isinstance(self.sampler, Speculative):
            raise UserError(
                "Reinforcement learning cannot replay the drafts of Speculative, so it cannot "
                "charge for its passes. Set --cfg.reinforcement.sampler=Confidence."
            )

    @property
    def trains_encoder(self) -> bool:
        return isinstance(self.sampler, Autoregressive)
