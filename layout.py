"""Describes a task's structure to a model. It is the one type that `data` and `model` share."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """The structure of a task whose answer fills one canvas and lines up with part of the prompt.

    Attributes:
      coordinates: for each axis, the coordinate of every canvas position. Sudoku's axes are row,
        column and box. Positions with the same coordinate form a group, and information flows only
        within groups. All groups of an axis have the same size.
      prompt_start: canvas position `i` corresponds to prompt position `prompt_start + i`.
      answer_tokens: the tokens that an answer can contain. Where the prompt has one of them, such
        as a Sudoku clue, the corresponding canvas position is known in advance.
    """

    coordinates: tuple[tuple[int, ...], ...]
    prompt_start: int
    answer_tokens: tuple[int, ...]

    @property
    def size(self) -> int:
        return len(self.coordinates[0])
