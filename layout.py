"""What a task may tell a model about its structure: the one type that data and model share."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """The structure of a task whose answer is one full canvas that mirrors part of the prompt.

    Attributes:
      coordinates: for each axis, the coordinate of every canvas position. Positions with the same
        coordinate form a group, all groups of an axis have one size, and information flows only
        within groups.
      prompt_start: canvas position `i` mirrors prompt position `prompt_start + i`.
      answer_tokens: the tokens that an answer can contain. Where the prompt has one of them, the
        position that mirrors it is known in advance.
    """

    coordinates: tuple[tuple[int, ...], ...]
    prompt_start: int
    answer_tokens: tuple[int, ...]

    @property
    def size(self) -> int:
        return len(self.coordinates[0])
