"""Generated text, for trying pretraining without data."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from ...common.ranges import Count, Seed, check_fields
from ..examples import Examples
from ..store.generated import cached
from .parts import FIRST
from .task import Documents

_WORDS = {
    "animal": "badger crow donkey fox goat heron lizard mole otter rabbit seal wolf",
    "mood": "brave careful curious grumpy hungry lazy patient proud shy sleepy",
    "thing": "basket bell candle drum feather kettle key ladder map mirror rope spoon",
    "place": "barn bridge cave garden harbour hill market meadow mill orchard river tower",
    "time": "morning evening night spring summer autumn winter",
}
_OPENING = "One {time}, a {mood} {animal} lost a {thing} near the {place}."
_MIDDLES = (
    "The {animal} looked for the {thing} all over the {other_place}.",
    "At the {other_place}, the {animal} asked a {other_mood} {other_animal} for help.",
    "A {other_animal} had found a {other_thing}, but no {thing}.",
    "The {mood} {animal} waited until {other_time}.",
    '"Have you seen my {thing}?" the {animal} asked the {other_animal}.',
)
_ENDING = "In the end the {thing} was still near the {place}, and the {animal} took it home."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stories:
    """A `default_data` source of short tales. Each one's end repeats facts from its beginning."""

    count: Count = 8000
    seed: Seed = 0

    def __post_init__(self) -> None:
        check_fields(self)

    def make(self) -> str:
        return cached(f"stories-1-{self.count}-{self.seed}", Documents(), self._chunks)

    def _chunks(self) -> Iterator[Examples]:
        rng = np.random.default_rng(self.seed)
        texts = [_story(rng) for _ in range(self.count)]
        yield Examples(texts, [FIRST] * len(texts), lambda i: f"generated story {i + 1}")


def _story(rng: np.random.Generator) -> str:
    def words(prefix: str) -> dict[str, str]:
        return {prefix + kind: rng.choice(each.split()) for kind, each in _WORDS.items()}

    facts = words("")
    middles = rng.permutation(_MIDDLES)[: rng.integers(1, 4)]
    return " ".join(x.format(**facts, **words("other_")) for x in (_OPENING, *middles, _ENDING))
