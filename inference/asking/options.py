"""What a caller may ask of an answer."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ...common.errors import UserError
from ...common.ranges import Count, Integer, Rate, Share, check_value


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """None leaves a setting to the evaluator. docs/asking.md explains each one."""

    max_tokens: Count | None = None
    temperature: Rate | None = None
    top_p: Share | None = None
    seed: Integer | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    skeleton: Sequence[str | int] | None = None
    json_schema: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            check_value(field.name, getattr(self, field.name), field.type)
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or ()
        if not isinstance(stop, Sequence) or not all(x and isinstance(x, str) for x in stop):
            raise UserError("stop must be a text or a list of texts, and none may be empty.")
        object.__setattr__(self, "stop", tuple(stop))
        if self.skeleton is not None and self.json_schema is not None:
            raise UserError("Give either a skeleton or a JSON schema.")
        if self.is_guided and (self.stop or self.ignore_eos):
            raise UserError(
                "A skeleton or a JSON schema decides where the answer ends, so it goes with "
                "neither stop nor ignore_eos."
            )

    @property
    def is_guided(self) -> bool:
        return self.skeleton is not None or self.json_schema is not None

    def of_evaluator(self) -> dict[str, Any]:
        """Returns those that replace the evaluator's fields."""
        names = ("max_tokens", "temperature", "top_p", "seed")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}
